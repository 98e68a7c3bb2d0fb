"""Training. It knows a work directory and nothing of storage or Kubernetes."""
