apiVersion: tunelet.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: text-only-full
spec:
  model:
    uri: ../qwen3.5
    revision: main
    dtype: auto
    attention: auto
  method: full
  lora:
    rank: 8
    alpha: 32
    dropout: 0.0
    targets:
    - all-linear
    experts: false
    rslora: false
    dora: false
    rankPattern: {}
    alphaPattern: {}
    modulesToSave: []
    bias: none
  data:
    train:
    - ../data/train.jsonl
    validation: []
    format: auto
    columns: {}
    chatTemplate: auto
    lossOn: assistant
    maxLength: 2048
    overlong: truncate
    packing: true
    shuffle: true
  training:
    epochs: 1.0
    maxSteps: 4
    globalBatchSize: 4
    learningRate: 0.01
    schedule: cosine
    warmupRatio: 0.03
    weightDecay: 0.0
    maxGradNorm: 1.0
    gradientCheckpointing: false
    seed: 0
    reportTo: []
  evaluation:
    keepBest: false
    exactMatch: false
  checkpoint:
    everySteps: 2
    keep: 3
    export: final
  parallel:
    nodes: 1
    strategy: ddp
    expertParallel: 1
    expertsOnCpu: false
  output:
    uri: out
    merged: false
    overwrite: false
  storage: {}
  resources:
    requests: {}
    limits: {}
  run:
    backoffLimit: 3
    gracePeriodSeconds: 110
