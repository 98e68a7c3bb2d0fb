{{- $why := "is required. No image is published: the README has the commands that build and push your own" }}
{{- $trainer := .Values.trainer }}
{{- $config := dict "trainerImage" (required (print "trainer.image " $why) $trainer.image) "trainerPullPolicy" $trainer.imagePullPolicy "trainerPullSecrets" $trainer.imagePullSecrets }}
{{- /* `helm upgrade --reuse-values` brings no default for a value that is new, so each of those may be absent. */}}
{{- $_ := set $config "namespaces" (.Values.namespaces | default list) }}
{{- $_ := set $config "setFsGroup" (dig "setFsGroup" true $trainer) }}
{{- $_ := set $config "jobDefaults" (include "tunelet.jobDefaults" . | fromJson) }}
{{- $_ := set $config "logFormat" (.Values.operator.logFormat | default "json") }}
{{- $_ := set $config "ownNamespace" .Release.Namespace }}
{{- $_ := set $config "ownName" (print .Release.Name "-operator") }}
{{- if (.Values.networkPolicy).enabled }}
{{- $here := dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace) }}
{{- $operator := dict "namespaceSelector" $here "podSelector" (dict "matchLabels" (include "tunelet.selector" . | fromYaml)) }}
{{- $_ := set $config "statusReaders" (prepend (.Values.networkPolicy.scrapers | default list) $operator) }}
{{- $_ := set $config "egress" (.Values.networkPolicy.egress | default list) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tunelet.labels" . | nindent 4 }}
spec:
  replicas: {{ dig "replicas" 1 .Values.operator }}
  # So that two releases never reconcile the same job in turn. Running jobs do not need the operator while it is replaced.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tunelet.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tunelet.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.operator.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tunelet.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ required (print "operator.image " $why) .Values.operator.image | quote }}
          imagePullPolicy: {{ .Values.operator.imagePullPolicy }}
          env:
            - name: TUNELET_CONFIG
              value: {{ toJson $config | quote }}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 20
            timeoutSeconds: 5
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
