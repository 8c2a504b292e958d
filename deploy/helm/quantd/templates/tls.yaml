{{- if ne (empty .Values.tls.serverSecret) (empty .Values.tls.clientSecret) }}
{{- fail "set both tls.serverSecret and tls.clientSecret, or neither" }}
{{- end }}
{{- if not .Values.tls.serverSecret }}
{{- $name := include "quantd.name" . }}
{{- $host := include "quantd.host" . }}
{{- $data := dict }}
{{- range $side := list "server" "client" }}
{{- with lookup "v1" "Secret" $.Release.Namespace (print $name "-" $side "-tls") }}
{{- $_ := set $data $side .data }}
{{- end }}
{{- end }}
{{- /* The authority's key is thrown away, so one certificate cannot be replaced alone. */}}
{{- if lt (len $data) 2 }}
{{- $ca := genCA (print $name "-ca") 3650 }}
{{- $server := genSignedCert $name nil (list $host (print $name "-local." .Release.Namespace ".svc")) 3650 $ca }}
{{- $client := genSignedCert (print $name "-client") nil nil 3650 $ca }}
{{- range $side, $pair := dict "server" $server "client" $client }}
{{- $_ := set $data $side (dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key)) }}
{{- end }}
{{- end }}
{{- range $side, $files := $data }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}-{{ $side }}-tls
  labels: {{- include "quantd.labels" (list $ "tls") | nindent 4 }}
data: {{- toYaml $files | nindent 2 }}
{{- end }}
{{- end }}
