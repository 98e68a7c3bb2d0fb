apiVersion: tunelet.dev/v1alpha1
kind: FineTuneJob
metadata: {name: format-1}
spec:
  model: {uri: model}
  lora: {rank: 2, targets: [q_proj, down_proj]}
  data: {train: [train.csv]}
  training: {maxSteps: 5, globalBatchSize: 2, learningRate: 0.01}
  checkpoint: {everySteps: 2, export: final}
  output: {uri: out}
