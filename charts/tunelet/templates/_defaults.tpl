{{- /* The values of jobDefaults that are set, as JSON. */}}
{{- define "tunelet.jobDefaults" -}}
{{- $set := dict }}
{{- range $name, $value := .Values.jobDefaults }}
{{- if $value }}{{ $_ := set $set $name $value }}{{ end }}
{{- end }}
{{- toJson $set }}
{{- end }}
