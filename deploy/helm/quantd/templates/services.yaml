# Resolves to every daemon. Those that are not ready are listed too, so that a sweep reports them.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "quantd.name" . }}
  labels: {{- include "quantd.labels" (list . "daemon") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "quantd.labels" (list . "daemon") | nindent 4 }}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
    - {name: metrics, port: 7471, targetPort: metrics}
---
# Leads to the daemon on the caller's own node.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "quantd.name" . }}-local
  labels: {{- include "quantd.labels" (list . "local") | nindent 4 }}
spec:
  internalTrafficPolicy: Local
  selector: {{- include "quantd.labels" (list . "daemon") | nindent 4 }}
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
