{{- if .Values.sweep.enabled }}
{{- $sweep := .Values.sweep }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "quantd.name" . }}-sweep
  labels: {{- include "quantd.labels" (list . "sweep") | nindent 4 }}
spec:
  schedule: {{ quote $sweep.schedule }}
  concurrencyPolicy: Forbid
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      # A failure is a finding: a bad card or a dead host.
      backoffLimit: 0
      activeDeadlineSeconds: {{ int64 $sweep.deadlineSeconds }}
      template:
        metadata:
          labels: {{- include "quantd.labels" (list . "sweep") | nindent 12 }}
        spec:
          restartPolicy: Never
          {{- include "quantd.pod" (list . "client") | nindent 10 }}
          containers:
            - name: sweep
              command: [quantctl, bench]
              args:
                - --server={{ include "quantd.host" . }}:7470
                {{- include "quantd.clientTls" . | nindent 16 }}
                {{- if .Values.storage.claim }}
                - --history=/data/sweeps
                - --export-csv
                - --output-dir=/data/sweeps
                - --html=/data/sweeps/$(POD_NAME).html
                {{- end }}
                - --fail-on={{ $sweep.failOn | default (list "slow" "missing" "inconclusive" "unswept") | join "," }}
                {{- with $sweep.baseline }}
                - {{ print "--baseline=" . | quote }}
                {{- end }}
                {{- range $sweep.extraArgs }}
                - {{ quote . }}
                {{- end }}
              env:
                - name: POD_NAME
                  valueFrom: {fieldRef: {fieldPath: metadata.name}}
              resources: {{ toJson $sweep.resources }}
              {{- include "quantd.container" . | nindent 14 }}
{{- end }}
