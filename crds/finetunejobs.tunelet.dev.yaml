# Generated from api/tunelet_api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetunejobs.tunelet.dev
spec:
  group: tunelet.dev
  scope: Namespaced
  names:
    kind: FineTuneJob
    plural: finetunejobs
    singular: finetunejob
    shortNames:
    - ftj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Step
      type: integer
      jsonPath: .status.progress.step
    - name: Of
      type: integer
      jsonPath: .status.progress.totalSteps
    - name: Loss
      type: number
      jsonPath: .status.progress.loss
    - name: ETA
      type: string
      jsonPath: .status.eta
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
      priority: 1
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Running")].reason
      priority: 1
    - name: Output
      type: string
      jsonPath: .spec.output.uri
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: Fine-tunes a language model and publishes the adapter in object storage.
        required:
        - spec
        properties:
          spec:
            properties:
              model:
                properties:
                  uri:
                    description: 'A causal language model with safetensors weights: `hf://owner/name`, `s3://bucket/prefix` or a directory. Immutable.'
                    maxLength: 1024
                    minLength: 1
                    type: string
                  revision:
                    default: main
                    description: Branch, tag or commit of an `hf://` model. It is resolved once, then pinned for every restart. Immutable.
                    maxLength: 253
                    minLength: 1
                    type: string
                  dtype:
                    default: auto
                    description: Type of the frozen weights; the adapter is always float32. `auto` is bfloat16 on a GPU that has it, else float32. Immutable.
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    type: string
                  tokenSecret:
                    properties:
                      name:
                        description: Name of a Secret in the job's namespace.
                        maxLength: 253
                        minLength: 1
                        type: string
                      key:
                        description: Key within that Secret.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: Hugging Face token, for a gated or private repository. `tunelet run` uses your own login instead.
                required:
                - uri
                type: object
                description: The base model.
                x-kubernetes-validations:
                - rule: "!self.uri.contains('://') || self.uri.startsWith('hf://') || self.uri.startsWith('s3://')"
                  message: uri must be hf://, s3:// or a path
                - rule: self.revision == 'main' || self.uri.startsWith('hf://')
                  message: revision applies only to an hf:// model
                - rule: 'has(self.uri) ? has(oldSelf.uri) && self.uri == oldSelf.uri : !has(oldSelf.uri)'
                  message: 'model.uri is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.revision) ? has(oldSelf.revision) && self.revision == oldSelf.revision : !has(oldSelf.revision)'
                  message: 'model.revision is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.dtype) ? has(oldSelf.dtype) && self.dtype == oldSelf.dtype : !has(oldSelf.dtype)'
                  message: 'model.dtype is immutable: delete the job and apply it again, or apply one with another name'
              method:
                default: lora
                description: What is trained. Immutable.
                type: string
                enum:
                - lora
              lora:
                properties:
                  rank:
                    default: 8
                    description: Rank of the update matrices. Immutable.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  alpha:
                    default: 32
                    description: The update is scaled by alpha / rank. Immutable.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  dropout:
                    default: 0.0
                    description: Dropout on the adapter's input. Above 0, the result depends on the node count and on packing. Immutable.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  targets:
                    default:
                    - all-linear
                    description: Linear layers to adapt, by the end of their name, such as `q_proj`. `all-linear` is all but the output head, routers and routed experts. A name that matches nothing is a warning; no match at all fails the job. Immutable.
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                type: object
                default: {}
                description: Shape of the adapter.
                x-kubernetes-validations:
                - rule: 'has(self.rank) ? has(oldSelf.rank) && self.rank == oldSelf.rank : !has(oldSelf.rank)'
                  message: 'lora.rank is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.alpha) ? has(oldSelf.alpha) && self.alpha == oldSelf.alpha : !has(oldSelf.alpha)'
                  message: 'lora.alpha is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.dropout) ? has(oldSelf.dropout) && self.dropout == oldSelf.dropout : !has(oldSelf.dropout)'
                  message: 'lora.dropout is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.targets) ? has(oldSelf.targets) && self.targets == oldSelf.targets : !has(oldSelf.targets)'
                  message: 'lora.targets is immutable: delete the job and apply it again, or apply one with another name'
              data:
                properties:
                  train:
                    description: 'Files, or folders of files, in CSV, TSV, JSONL or JSON: `s3://bucket/key`, `hf://datasets/owner/name/path` or a path. Immutable.'
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                  format:
                    default: auto
                    description: Shape of a row. `auto` tells it from the row's columns. Immutable.
                    enum:
                    - auto
                    - messages
                    - promptCompletion
                    type: string
                  columns:
                    properties:
                      prompt:
                        x-kubernetes-int-or-string: true
                        description: "Column of the user's text. Default: `prompt`."
                      completion:
                        x-kubernetes-int-or-string: true
                        description: 'Column of the answer to learn. Default: `completion`.'
                      system:
                        x-kubernetes-int-or-string: true
                        description: "Column of a row's own system prompt. Default: `system`, where there is one."
                      messages:
                        x-kubernetes-int-or-string: true
                        description: 'Column of the conversation, a list of `role` and `content`. Default: `messages`.'
                    type: object
                    default: {}
                    description: 'Which column holds what: names or, for a table without a header, numbers from 0. Immutable.'
                    x-kubernetes-validations:
                    - rule: '!has(self.messages) || !(has(self.prompt) || has(self.completion))'
                      message: name either messages, or prompt and completion
                  systemPrompt:
                    maxLength: 32768
                    type: string
                    description: System message for the rows that have none. Immutable.
                  lossOn:
                    default: assistant
                    description: 'Which tokens are trained: every assistant turn, the last one, or the whole text. Immutable.'
                    enum:
                    - assistant
                    - lastAssistant
                    - all
                    type: string
                  maxLength:
                    default: 2048
                    description: Most tokens in one example. Immutable.
                    maximum: 2147483647
                    minimum: 2
                    type: integer
                  overlong:
                    default: truncate
                    description: What happens to a longer example. Truncated and dropped rows are counted in `status.data`. Immutable.
                    enum:
                    - truncate
                    - drop
                    - fail
                    type: string
                  packing:
                    default: true
                    description: Join examples into micro-batches without padding. It changes the speed, not the result.
                    type: boolean
                  shuffle:
                    default: true
                    description: Visit the examples in a new seeded order each epoch, instead of file order. Immutable.
                    type: boolean
                required:
                - train
                type: object
                description: The examples, and how they become tokens.
                x-kubernetes-validations:
                - rule: self.train.all(uri, !uri.contains('://') || uri.startsWith('hf://') || uri.startsWith('s3://'))
                  message: each of train must be hf://, s3:// or a path
                - rule: self.format != 'messages' || !(has(self.columns.prompt) || has(self.columns.completion))
                  message: format messages has no prompt or completion column
                - rule: self.format != 'promptCompletion' || !has(self.columns.messages)
                  message: format promptCompletion has no messages column
                - rule: 'has(self.train) ? has(oldSelf.train) && self.train == oldSelf.train : !has(oldSelf.train)'
                  message: 'data.train is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.format) ? has(oldSelf.format) && self.format == oldSelf.format : !has(oldSelf.format)'
                  message: 'data.format is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.columns) ? has(oldSelf.columns) && self.columns == oldSelf.columns : !has(oldSelf.columns)'
                  message: 'data.columns is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.systemPrompt) ? has(oldSelf.systemPrompt) && self.systemPrompt == oldSelf.systemPrompt : !has(oldSelf.systemPrompt)'
                  message: 'data.systemPrompt is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.lossOn) ? has(oldSelf.lossOn) && self.lossOn == oldSelf.lossOn : !has(oldSelf.lossOn)'
                  message: 'data.lossOn is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.maxLength) ? has(oldSelf.maxLength) && self.maxLength == oldSelf.maxLength : !has(oldSelf.maxLength)'
                  message: 'data.maxLength is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.overlong) ? has(oldSelf.overlong) && self.overlong == oldSelf.overlong : !has(oldSelf.overlong)'
                  message: 'data.overlong is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.shuffle) ? has(oldSelf.shuffle) && self.shuffle == oldSelf.shuffle : !has(oldSelf.shuffle)'
                  message: 'data.shuffle is immutable: delete the job and apply it again, or apply one with another name'
              training:
                properties:
                  epochs:
                    default: 1.0
                    description: Passes over the data; a fraction is allowed. Immutable.
                    exclusiveMinimum: true
                    maximum: 2147483647
                    type: number
                    minimum: 0
                  maxSteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Optimizer steps to train. It wins over `epochs`. Immutable.
                  globalBatchSize:
                    default: 32
                    description: Examples per optimizer step, over all processes. Immutable.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  microBatchTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Most tokens in one forward pass; a longer example goes alone. Lower it to save memory: the result stays the same. Default: 4096 on a GPU, 512 on a CPU.'
                  learningRate:
                    exclusiveMinimum: true
                    type: number
                    description: 'Peak learning rate of AdamW. Default: 0.0002. Immutable.'
                    minimum: 0
                  schedule:
                    default: cosine
                    description: How the learning rate falls after the warm-up. Immutable.
                    enum:
                    - cosine
                    - linear
                    - constant
                    type: string
                  warmupRatio:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: 'Share of the steps over which the learning rate rises. Default: 0.03. Immutable.'
                  warmupSteps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: The warm-up as a number of steps, instead of `warmupRatio`. Immutable.
                  weightDecay:
                    default: 0.0
                    description: Weight decay of AdamW. Immutable.
                    minimum: 0
                    type: number
                  maxGradNorm:
                    default: 1.0
                    description: The gradient is clipped to this global norm; 0 turns clipping off. Immutable.
                    minimum: 0
                    type: number
                  gradientCheckpointing:
                    default: false
                    description: 'Recompute activations in the backward pass: less memory, more time, the same result.'
                    type: boolean
                  seed:
                    default: 0
                    description: Decides the order of the examples and the adapter's first values. Immutable.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                type: object
                default: {}
                description: Length, batch size and optimizer.
                x-kubernetes-validations:
                - rule: '[has(self.warmupRatio), has(self.warmupSteps)].filter(set, set).size() <= 1'
                  message: set at most one of warmupRatio, warmupSteps
                - rule: 'has(self.epochs) ? has(oldSelf.epochs) && self.epochs == oldSelf.epochs : !has(oldSelf.epochs)'
                  message: 'training.epochs is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.maxSteps) ? has(oldSelf.maxSteps) && self.maxSteps == oldSelf.maxSteps : !has(oldSelf.maxSteps)'
                  message: 'training.maxSteps is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.globalBatchSize) ? has(oldSelf.globalBatchSize) && self.globalBatchSize == oldSelf.globalBatchSize : !has(oldSelf.globalBatchSize)'
                  message: 'training.globalBatchSize is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.learningRate) ? has(oldSelf.learningRate) && self.learningRate == oldSelf.learningRate : !has(oldSelf.learningRate)'
                  message: 'training.learningRate is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.schedule) ? has(oldSelf.schedule) && self.schedule == oldSelf.schedule : !has(oldSelf.schedule)'
                  message: 'training.schedule is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.warmupRatio) ? has(oldSelf.warmupRatio) && self.warmupRatio == oldSelf.warmupRatio : !has(oldSelf.warmupRatio)'
                  message: 'training.warmupRatio is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.warmupSteps) ? has(oldSelf.warmupSteps) && self.warmupSteps == oldSelf.warmupSteps : !has(oldSelf.warmupSteps)'
                  message: 'training.warmupSteps is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.weightDecay) ? has(oldSelf.weightDecay) && self.weightDecay == oldSelf.weightDecay : !has(oldSelf.weightDecay)'
                  message: 'training.weightDecay is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.maxGradNorm) ? has(oldSelf.maxGradNorm) && self.maxGradNorm == oldSelf.maxGradNorm : !has(oldSelf.maxGradNorm)'
                  message: 'training.maxGradNorm is immutable: delete the job and apply it again, or apply one with another name'
                - rule: 'has(self.seed) ? has(oldSelf.seed) && self.seed == oldSelf.seed : !has(oldSelf.seed)'
                  message: 'training.seed is immutable: delete the job and apply it again, or apply one with another name'
              checkpoint:
                properties:
                  everySeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Seconds of training between checkpoints. Default: 300.'
                  everySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Steps between checkpoints, instead of `everySeconds`.
                  perEpoch:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Checkpoints per epoch, instead of `everySeconds`.
                  keep:
                    default: 3
                    description: How many of the newest checkpoints are kept, each with its export.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  export:
                    default: every
                    description: Convert every checkpoint to an adapter under `exports/`, or write `final/` alone.
                    enum:
                    - every
                    - final
                    type: string
                type: object
                default: {}
                description: When progress is stored. A stopped or finished job always stores it.
                x-kubernetes-validations:
                - rule: '[has(self.everySeconds), has(self.everySteps), has(self.perEpoch)].filter(set, set).size() <= 1'
                  message: set at most one of everySeconds, everySteps, perEpoch
              parallel:
                properties:
                  nodes:
                    default: 1
                    description: Pods that train together.
                    maximum: 1024
                    minimum: 1
                    type: integer
                  processesPerNode:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Training processes in each pod. Default: one for each of its GPUs, else 1.'
                  strategy:
                    default: ddp
                    description: How the work is shared. With `ddp` each process holds the whole model.
                    type: string
                    enum:
                    - ddp
                type: object
                default: {}
                description: The layout. It changes the speed, not the result.
              output:
                properties:
                  uri:
                    description: 'Where checkpoints, exports and `final/` go: `s3://bucket/prefix` or, with `tunelet run`, also a directory. Immutable.'
                    maxLength: 1024
                    minLength: 1
                    type: string
                  overwrite:
                    default: false
                    description: Delete the checkpoints and results that a job with other settings or other data left there. The job's own are always resumed.
                    type: boolean
                required:
                - uri
                type: object
                description: Where the results go.
                x-kubernetes-validations:
                - rule: "!self.uri.contains('://') || self.uri.startsWith('s3://')"
                  message: uri must be s3:// or a path
                - rule: 'has(self.uri) ? has(oldSelf.uri) && self.uri == oldSelf.uri : !has(oldSelf.uri)'
                  message: 'output.uri is immutable: delete the job and apply it again, or apply one with another name'
              storage:
                properties:
                  endpoint:
                    maxLength: 1024
                    pattern: ^https?://[^@\s]+$
                    type: string
                    description: 'URL of an S3-compatible store, without credentials. Default: AWS.'
                  region:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: Region of the buckets.
                  secretName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: Secret with `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`; the trainer container never sees it. Without it, and with `tunelet run`, boto3 finds the credentials.
                  pathStyle:
                    type: boolean
                    description: "Put the bucket in the URL's path instead of its host name. Default: true when `endpoint` is set."
                type: object
                default: {}
                description: How `s3://` is reached.
              resources:
                properties:
                  requests:
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                    default: {}
                    description: 'What the pod is scheduled by. Default: 500m of CPU and 2Gi of memory, or the limits.'
                    type: object
                  limits:
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                    default: {}
                    description: Upper bounds, and GPUs as `nvidia.com/gpu`. The thread count follows the CPU limit, else the request.
                    type: object
                type: object
                default: {}
                description: Resources of each pod's trainer container.
              podTemplate:
                default: {}
                description: '`metadata` and `spec` to merge over the pods, lists by name. The containers are `stage`, `sidecar` and `trainer`; the work directory is the volume `work`.'
                type: object
                x-kubernetes-preserve-unknown-fields: true
              run:
                properties:
                  backoffLimit:
                    default: 3
                    description: Retries after a crash. Evictions use none, and an error in the job's own input is never retried.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  gracePeriodSeconds:
                    default: 110
                    description: Time that a stopped pod has to finish its step and store a checkpoint. Spot nodes give 120.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                type: object
                default: {}
                description: Stopping and restarting.
            required:
            - model
            - data
            - output
            type: object
            x-kubernetes-validations:
            - rule: self.output.uri.startsWith('s3://')
              message: on a cluster output.uri must be s3://, as a pod's own disk goes with the pod
            - rule: "[[self.model.uri], self.data.train].all(uris, uris.all(uri, uri.contains('://') || uri.startsWith('/')))"
              message: on a cluster model.uri and data.train must begin with hf://, s3:// or, for a path in the pod, /
            - rule: 'has(self.method) ? has(oldSelf.method) && self.method == oldSelf.method : !has(oldSelf.method)'
              message: 'method is immutable: delete the job and apply it again, or apply one with another name'
            description: What to train, on what, and where the result goes.
          status:
            properties:
              progress:
                properties:
                  step:
                    description: Optimizer steps done.
                    type: integer
                  totalSteps:
                    description: Optimizer steps in the whole job.
                    type: integer
                  percent:
                    description: Share of the steps that is done.
                    type: integer
                  loss:
                    type: number
                    description: Mean loss per trained token in the last step.
                  tokensPerSecond:
                    type: integer
                    description: Tokens of the examples, without padding, over all processes and the last 20 steps.
                  etaSeconds:
                    type: integer
                    description: Time left at the speed of the last 20 steps.
                  peakMemoryBytes:
                    type: integer
                    description: 'Most memory that the first process has held: on its GPU if it has one, else resident.'
                required:
                - step
                - totalSteps
                - percent
                type: object
                description: How far training is.
              data:
                properties:
                  rows:
                    description: Rows read.
                    type: integer
                  examples:
                    description: Rows that are trained on.
                    type: integer
                  truncated:
                    description: Examples cut to `data.maxLength`.
                    type: integer
                  dropped:
                    description: 'Rows left out: overlong, or without a token to train.'
                    type: integer
                required:
                - rows
                - examples
                - truncated
                - dropped
                type: object
                description: What became of the rows.
              trainableParameters:
                type: integer
                description: Number of values in the adapter.
              resumedFromStep:
                type: integer
                description: Step of the checkpoint that the current attempt started from; absent if it started afresh.
              checkpoint:
                properties:
                  step:
                    description: Steps done when it was taken.
                    type: integer
                  uri:
                    description: Its folder.
                    type: string
                required:
                - step
                - uri
                type: object
                description: The newest complete checkpoint.
              artifact:
                properties:
                  uri:
                    description: The folder `final/`.
                    type: string
                  digest:
                    description: SHA-256 of its manifest.json, which holds the checksum of every file.
                    type: string
                required:
                - uri
                - digest
                type: object
                description: The result, once it is converted, checked and stored.
              phase:
                enum:
                - Pending
                - Staging
                - Training
                - Publishing
                - Restarting
                - Succeeded
                - Failed
                type: string
                description: The conditions in one word.
              conditions:
                description: What happens, and why.
                items:
                  properties:
                    type:
                      description: What the condition is about. `Finished` is true at either end.
                      enum:
                      - Scheduled
                      - Running
                      - Checkpointed
                      - Published
                      - Succeeded
                      - Failed
                      - Finished
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: The cause, as one word.
                      type: string
                    message:
                      description: The cause and, where something is wrong, the fix.
                      type: string
                    observedGeneration:
                      description: Generation of the job for which it was set.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                type: integer
                description: Generation of the job that the operator last acted on.
              restarts:
                description: Attempts before the current one, whatever ended them.
                type: integer
              retries:
                description: Those restarts that count against `run.backoffLimit`.
                type: integer
              retryAt:
                format: date-time
                type: string
                description: After a crash, when the next attempt starts.
              trainerImage:
                type: string
                description: Image of the first attempt that ran. Later ones use it too, so that an upgrade does not change a running job.
              eta:
                type: string
                description: '`progress.etaSeconds` for people.'
            type: object
            description: What happens, and why.
