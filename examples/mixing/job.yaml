# Mixes two datasets: `tunelet run examples/mixing/job.yaml`. docs/mixing.md explains it.
# teams.csv was made up for this project, and is model-labelled.
apiVersion: tunelet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: mixed
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    sources:
      - name: alerts
        uri: ../alerts.jsonl
        systemPrompt: Route the alert.
        repeat: 0.5
      - name: teams
        uri: teams.csv
        columns: {prompt: question, completion: answer}
        repeat: 3
    validationFraction: 0.1
  training:
    epochs: 2
    globalBatchSize: 8
    learningRate: 1.0e-3
  output:
    uri: ../../out/mixed
    overwrite: true
