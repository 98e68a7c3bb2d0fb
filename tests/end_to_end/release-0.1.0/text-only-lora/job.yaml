apiVersion: tunelet.dev/v1alpha1
kind: FineTuneJob
metadata: {name: text-only-lora}
spec:
  model: {uri: ../qwen3.5}
  lora: {rank: 2, rankPattern: {model.layers.1.mlp.down_proj: 4}, modulesToSave: [model.norm]}
  data: {train: [../data/train.jsonl]}
  training: {maxSteps: 4, globalBatchSize: 4, learningRate: 0.01}
  checkpoint: {everySteps: 2, export: final}
  output: {uri: out}
