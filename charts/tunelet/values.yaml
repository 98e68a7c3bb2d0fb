# The namespaces whose jobs are run. Empty means all. With a list, the operator has permissions only in those.
namespaces: []

operator:
  # Required: the Dockerfile's `operator` target, such as REGISTRY/tunelet-operator:0.1.0.
  image: ""
  imagePullPolicy: IfNotPresent
  # Secrets in the release's namespace, as [{name: ...}].
  imagePullSecrets: []
  # Leader election picks one to reconcile, and the others stand by.
  replicas: 2
  # json or text.
  logFormat: json
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []

trainer:
  # Required: the Dockerfile's `trainer` target. A job that has started keeps the image that it started with.
  image: ""
  imagePullPolicy: IfNotPresent
  # Secrets in each job's namespace, as [{name: ...}].
  imagePullSecrets: []
  # Give a pod that writes to a PVC the fsGroup 65532. Set it to false on OpenShift, which assigns its own.
  setFsGroup: true

# What a job gets where its manifest says nothing. A job keeps the defaults that it began with.
jobDefaults:
  # Such as s3://models/tunelet. A job without output.uri writes to NAMESPACE/NAME-ID under it.
  outputPrefix: ""
  # A job's storage.endpoint, secretName, region, pathStyle, caBundle and azureAccount. The Secret must be in each job's
  # namespace. A job that names another endpoint gets none of these.
  storage: {}
  # A job's model.cache, such as pvc://models/cache. The claim must be in each job's namespace.
  modelCache: ""
  # For the pods of a job whose podTemplate has no tolerations.
  tolerations: []
  # The Kueue LocalQueue of a job without the queue-name label.
  queue: ""

networkPolicy:
  # Give each job a NetworkPolicy: its pods accept connections from each other, and from the operator at /status.
  enabled: true
  # Who else may reach a job's /status and /metrics, as the peers of a NetworkPolicy.
  scrapers:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}
  # For namespaces that deny egress: the egress rules for DNS and the object store. With any, the policy allows those
  # and the traffic among the job's pods. Empty leaves egress unrestricted.
  egress: []

serviceMonitor:
  # Have the Prometheus operator scrape the operator and every job.
  enabled: false
  # The labels that your Prometheus selects ServiceMonitors by.
  labels: {}

crd:
  # Install and upgrade the CRD with the release. `helm uninstall` leaves it, and so the jobs, in place.
  install: true

rbac:
  # Let the built-in view role read FineTuneJobs, and edit and admin change them.
  aggregate: true
