operator:
  # Required: the Dockerfile's `operator` target, such as REGISTRY/tunelet-operator:0.1.0.
  image: ""
  imagePullPolicy: IfNotPresent
  # Secrets in the release's namespace, as [{name: ...}].
  imagePullSecrets: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []

trainer:
  # Required: the Dockerfile's `trainer` target. A job that has started keeps the image that it started with.
  image: ""
  imagePullPolicy: IfNotPresent
  # Secrets in each job's own namespace, as [{name: ...}].
  imagePullSecrets: []

crd:
  # Install and upgrade the CRD with the release. `helm uninstall` leaves it, and so the jobs, in place.
  install: true

rbac:
  # Let the built-in view role read FineTuneJobs, and edit and admin change them.
  aggregate: true
