{{- if .Values.monitoring.enabled }}
{{- $labels := merge (include "quantd.labels" (list . "monitoring") | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "quantd.name" . }}
  labels: {{ toJson $labels }}
spec:
  # Gives job="quantd", which the rules expect, whatever the release is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "quantd.labels" (list . "daemon") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        # A pod's address changes with each restart, and says nothing of where the card is.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        # The old and the new pod's series would otherwise overlap, and break the rules' joins.
        - {action: labeldrop, regex: pod}
{{- with .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "quantd.name" $ }}
  labels: {{ toJson $labels }}
spec: {{- nindent 2 . }}
{{- end }}
{{- end }}
