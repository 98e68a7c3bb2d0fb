apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tunelet.labels" . | nindent 4 }}
{{- $subject := dict "kind" "ServiceAccount" "name" (print .Release.Name "-operator") "namespace" .Release.Namespace }}
{{- range $namespace := .Values.namespaces | default (list "") }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $subject.name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "tunelet.labels" $ | nindent 4 }}
rules:
  # Deleting is for run.ttlSecondsAfterFinished.
  - {apiGroups: [tunelet.dev], resources: [finetunejobs], verbs: [get, list, watch, delete]}
  - {apiGroups: [tunelet.dev], resources: [finetunejobs/status], verbs: [update]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch, create, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, create]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch, create]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # These save the log of a job that is suspended.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  {{- if ($.Values.networkPolicy).enabled }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $subject.name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "tunelet.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $subject.name }}}
subjects: [{{ toJson $subject }}]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-election
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tunelet.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $subject.name }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-election
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tunelet.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-election}
subjects: [{{ toJson $subject }}]
{{- if .Values.rbac.aggregate }}
{{- range $role, $verbs := dict "view" (list "get" "list" "watch") "edit" (list "create" "update" "patch" "delete" "deletecollection") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels:
    {{- include "tunelet.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [tunelet.dev], resources: [finetunejobs], verbs: {{ toJson $verbs }}}
{{- end }}
{{- end }}
