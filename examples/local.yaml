# Teaches a small model to route incident reports: `tunelet run examples/local.yaml`, or `make demo`.
# The alerts were made up for this project, and are model-labelled.
apiVersion: tunelet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: alerts
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: [alerts.jsonl]
    test: [alerts-test.jsonl]
    systemPrompt: Route the alert.
  training:
    epochs: 2
    globalBatchSize: 8
    learningRate: 1.0e-3
  evaluation:
    maxNewTokens: 20
    gate: [{metric: exact, overBase: 0.25}]
  output:
    uri: ../out/alerts
    overwrite: true
