# Continues the SFT job of examples/local.yaml with DPO. Run that first, then `tunelet run examples/preference/dpo.yaml`.
# In pairs.jsonl, each rejected answer has the wrong urgency. It was made up for this project, and is model-labelled.
apiVersion: tunelet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: alerts-dpo
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  objective:
    type: dpo
  lora:
    initFrom: ../../out/alerts
  data:
    train: [pairs.jsonl]
    systemPrompt: Route the alert.
    validationFraction: 0.25
  training:
    globalBatchSize: 8
    learningRate: 1.0e-4
  output:
    uri: ../../out/alerts-dpo
    overwrite: true
