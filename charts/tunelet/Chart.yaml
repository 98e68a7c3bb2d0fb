apiVersion: v2
name: tunelet
description: A Kubernetes operator that fine-tunes language models
type: application
version: 0.1.0
appVersion: "0.1.0"
# Native sidecars and podReplacementPolicy are on by default from here.
kubeVersion: ">=1.29.0-0"
