# LoRA on rows of up to 128k tokens. Eight GPUs share each row, and shard the weights.
apiVersion: tunelet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: long-context
spec:
  model:
    uri: hf://meta-llama/Llama-3.1-8B-Instruct
    tokenSecret: {name: hugging-face, key: token}
  data:
    train: [s3://my-data/contracts/]
    maxLength: 131072
  training:
    gradientCheckpointing: true
  parallel:
    processesPerNode: 8
    strategy: fsdp
    contextParallel: 8
  output:
    uri: s3://my-models/long-context
  storage:
    secretName: s3
  resources:
    requests: {cpu: 32, memory: 128Gi, ephemeral-storage: 60Gi}
    limits: {nvidia.com/gpu: 8}
