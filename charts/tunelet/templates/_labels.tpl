{{- define "tunelet.selector" -}}
app.kubernetes.io/name: tunelet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tunelet.labels" -}}
{{ include "tunelet.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
