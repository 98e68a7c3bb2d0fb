# The service account of workflow.yaml. Whoever may create a FineTuneJob can run any pod: see docs/security.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tunelet-workflow
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tunelet-workflow
rules:
  - {apiGroups: [tunelet.dev], resources: [finetunejobs], verbs: [create, patch, get]}
  # Argo's executor reports a step's outputs with these.
  - {apiGroups: [argoproj.io], resources: [workflowtaskresults], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tunelet-workflow
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tunelet-workflow}
subjects:
  - {kind: ServiceAccount, name: tunelet-workflow}
