apiVersion: tunelet.dev/v1alpha1
kind: FineTuneJob
metadata: {name: text-only-full}
spec:
  model: {uri: ../qwen3.5}
  method: full
  data: {train: [../data/train.jsonl]}
  training: {maxSteps: 4, globalBatchSize: 4, learningRate: 0.01}
  checkpoint: {everySteps: 2, export: final}
  output: {uri: out}
