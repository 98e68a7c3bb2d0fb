# Serves merged/, or the final/ of a full fine-tuning, from the job's bucket with KServe's vLLM backend.
# This manifest has not been run: see docs/serving.md#what-has-been-run.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: alerts-server
secrets:
  - name: s3 # With AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Keys that can only read are enough.
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: alerts
spec:
  predictor:
    serviceAccountName: alerts-server
    model:
      modelFormat: {name: huggingface}
      storageUri: s3://models/alerts/merged/ # Or an image: see docs/publishing.md#oci-registries.
      args: [--model_name=alerts]
      resources:
        requests: {cpu: 2, memory: 8Gi, nvidia.com/gpu: 1}
        limits: {cpu: 4, memory: 8Gi, nvidia.com/gpu: 1}
