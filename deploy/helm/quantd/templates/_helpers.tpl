{{/* Short enough for a CronJob's name, which has 52 characters, with a suffix. */}}
{{- define "quantd.name" -}}
{{- $name := contains "quantd" .Release.Name | ternary .Release.Name (print .Release.Name "-quantd") -}}
{{- $name | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/* The headless Service's name in DNS, and the name in the daemons' certificate. */}}
{{- define "quantd.host" -}}
{{ include "quantd.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "quantd.labels" -}}
app.kubernetes.io/name: quantd
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "quantd.image" -}}
{{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository -}}
{{- print $repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote -}}
{{- end }}

{{- define "quantd.placement" -}}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{/* What all pods share, ending in a list of volumes. Takes (list $ "server" or "client"). */}}
{{- define "quantd.pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ int64 $values.runAsUser }}
  runAsGroup: {{ int64 $values.runAsGroup }}
  seccompProfile: {type: RuntimeDefault}
volumes:
  - name: tls
    secret:
      secretName: {{ get $values.tls (print (last .) "Secret") | default (print (include "quantd.name" (first .)) "-" (last .) "-tls") }}
  {{- with $values.storage.claim }}
  - name: data
    persistentVolumeClaim: {claimName: {{ quote . }}}
  {{- end }}
{{- end }}

{{/* What all containers share, ending in a list of mounts. */}}
{{- define "quantd.container" -}}
image: {{ include "quantd.image" . }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: tls, mountPath: /etc/quantd/tls, readOnly: true}
  {{- if .Values.storage.claim }}
  - {name: data, mountPath: /data}
  {{- end }}
{{- end }}

{{- define "quantd.clientTls" -}}
- --tls-ca=/etc/quantd/tls/ca.crt
- --tls-cert=/etc/quantd/tls/tls.crt
- --tls-key=/etc/quantd/tls/tls.key
- --tls-server-name={{ include "quantd.host" . }}
{{- end }}
