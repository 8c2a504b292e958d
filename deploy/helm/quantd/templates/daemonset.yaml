{{- if not (has .Values.profile (list "dedicated" "shared")) }}
{{- fail "profile is dedicated or shared" }}
{{- end }}
{{- $shared := eq .Values.profile "shared" }}
{{- $daemon := .Values.daemon }}
{{- $resources := deepCopy ($daemon.resources | default dict) }}
{{- if not $shared }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" .Values.dedicated.gpus)) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "quantd.name" . }}
  labels: {{- include "quantd.labels" (list . "daemon") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "quantd.labels" (list . "daemon") | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- include "quantd.labels" (list . "daemon") | nindent 8 }}
    spec:
      {{- include "quantd.placement" . | nindent 6 }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      # The daemon ends itself 5 seconds after its grace time.
      terminationGracePeriodSeconds: {{ add $daemon.graceSeconds 10 }}
      {{- include "quantd.pod" (list . "server") | nindent 6 }}
      {{- if $shared }}
        - name: socket
          hostPath: {path: {{ quote .Values.shared.socketFolder }}, type: DirectoryOrCreate}
      hostPID: {{ .Values.shared.hostNamespaces }}
      hostIPC: {{ .Values.shared.hostNamespaces }}
      initContainers:
        # The kubelet makes the folder for root.
        - name: own-socket-folder
          image: {{ include "quantd.image" . }}
          command: [chown, "{{ int64 .Values.runAsUser }}:{{ int64 .Values.runAsGroup }}", /run/quantd]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/quantd}
      {{- end }}
      containers:
        - name: quantd
          command: [quantd]
          args:
            - --listen={{ $daemon.bindAddress }}:7470
            - --metrics-listen={{ $daemon.bindAddress }}:7471
            - --health-listen={{ $daemon.bindAddress }}:7472
            - --tls-cert=/etc/quantd/tls/tls.crt
            - --tls-key=/etc/quantd/tls/tls.key
            - --tls-client-ca=/etc/quantd/tls/ca.crt
            - --devices={{ $daemon.devices }}
            - --grace-seconds={{ $daemon.graceSeconds }}
            {{- if .Values.storage.claim }}
            - --data-root=/data
            {{- end }}
            {{- if $shared }}
            - --listen=unix:/run/quantd/quantd.sock
            - --socket-mode={{ .Values.shared.socketMode }}
            {{- end }}
            {{- range $daemon.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: metrics, containerPort: 7471}
            - {name: health, containerPort: 7472}
          # The kubelet's probes have no client certificate, so health has a port of its own.
          startupProbe: {grpc: {port: 7472}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 7472}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 7472}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson $resources }}
          {{- include "quantd.container" . | nindent 10 }}
          {{- if $shared }}
            - {name: socket, mountPath: /run/quantd}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          {{- end }}
