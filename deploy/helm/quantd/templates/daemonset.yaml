{{- if not (has .Values.profile (list "dedicated" "shared")) }}
{{- fail "profile is dedicated or shared" }}
{{- end }}
{{- $shared := eq .Values.profile "shared" }}
{{- $daemon := .Values.daemon }}
{{- $jobs := .Values.jobs | default dict }}
{{- $runsJobs := or $jobs.claim $jobs.hostPath }}
{{- if and $jobs.claim (or $jobs.hostPath (eq $jobs.claim .Values.storage.claim)) }}
{{- fail "jobs.claim can neither go with jobs.hostPath nor be storage.claim" }}
{{- end }}
{{- if and (not $runsJobs) (or $jobs.allowHub $jobs.allowBuckets $jobs.secret) }}
{{- fail "jobs need jobs.claim or jobs.hostPath for their state" }}
{{- end }}
{{- $onNode := dict }}
{{- if $shared }}
{{- $_ := set $onNode "socket" "/run/quantd" }}
{{- end }}
{{- if $jobs.hostPath }}
{{- $_ := set $onNode "state" "/var/lib/quantd" }}
{{- end }}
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
      {{- if $jobs.claim }}
        - name: state
          persistentVolumeClaim: {claimName: {{ quote $jobs.claim }}}
      {{- else if $jobs.hostPath }}
        - name: state
          hostPath: {path: {{ quote $jobs.hostPath }}, type: DirectoryOrCreate}
      {{- end }}
      {{- if $shared }}
        - name: socket
          hostPath: {path: {{ quote .Values.shared.socketFolder }}, type: DirectoryOrCreate}
      hostPID: {{ .Values.shared.hostNamespaces }}
      hostIPC: {{ .Values.shared.hostNamespaces }}
      {{- end }}
      {{- if $onNode }}
      initContainers:
      {{- end }}
      {{- range $volume, $path := $onNode }}
        # The kubelet makes the folder for root.
        - name: own-{{ $volume }}-folder
          image: {{ include "quantd.image" $ }}
          command: [chown, "{{ int64 $.Values.runAsUser }}:{{ int64 $.Values.runAsGroup }}", {{ $path }}]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: {{ $volume }}, mountPath: {{ $path }}}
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
            - --host-name=$(NODE_NAME)
            - --devices={{ $daemon.devices }}
            - --grace-seconds={{ $daemon.graceSeconds }}
            {{- if .Values.storage.claim }}
            - --data-root=/data
            {{- end }}
            {{- if $shared }}
            - --listen=unix:/run/quantd/quantd.sock
            - --socket-mode={{ .Values.shared.socketMode }}
            {{- end }}
            {{- if $runsJobs }}
            - --state-dir=/var/lib/quantd/$(NODE_NAME)
            - --max-jobs={{ $jobs.maxJobs | default 2 }}
            {{- if $jobs.allowHub }}
            - --allow-hub
            {{- end }}
            {{- range $jobs.allowBuckets }}
            - {{ print "--allow-bucket=" . | quote }}
            {{- end }}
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
          {{- if $runsJobs }}
            - {name: state, mountPath: /var/lib/quantd}
          {{- end }}
          {{- if $shared }}
            - {name: socket, mountPath: /run/quantd}
          {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          {{- if $shared }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          {{- end }}
          {{- if $runsJobs }}
            - {name: HF_HOME, value: /var/lib/quantd/$(NODE_NAME)/huggingface}
          {{- end }}
          {{- with $jobs.secret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
