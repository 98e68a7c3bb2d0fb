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
    - name: Score
      type: string
      jsonPath: .status.score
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
      jsonPath: .status.outputUri
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: Fine-tunes a language model and publishes the result in object storage.
        required:
        - spec
        properties:
          spec:
            description: What to train, on what, and where the result goes.
            properties:
              model:
                description: The base model.
                properties:
                  uri:
                    description: 'A causal language model with safetensors weights: `hf://owner/name`, `s3://bucket/prefix` (or `gs://`, `az://`), `pvc://claim/path` or a directory. Immutable once training has begun.'
                    maxLength: 1024
                    minLength: 1
                    type: string
                  revision:
                    default: main
                    description: Branch, tag or commit of an `hf://` model. It is resolved once, then pinned for every restart. Immutable once training has begun.
                    maxLength: 253
                    minLength: 1
                    type: string
                  dtype:
                    default: auto
                    description: The dtype of the frozen weights and of the computation. Trainable parameters are always kept in float32. `auto` is bfloat16 on a GPU that supports it, else float32. Immutable once training has begun.
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    - float16
                    type: string
                  attention:
                    default: auto
                    description: "`flash` is variable-length (varlen) attention with torch's fused kernel, which needs no mask. `auto` is `flash` if the model supports it and `training.kernels` is not `none`; else `sdpa` if the model has it, else `eager`."
                    enum:
                    - auto
                    - sdpa
                    - flash
                    - eager
                    type: string
                  quantization:
                    description: Quantize the frozen linear layers with bitsandbytes while they load (QLoRA). Immutable once training has begun.
                    properties:
                      bits:
                        default: 4
                        description: Bits per weight.
                        enum:
                        - 4
                        - 8
                        type: integer
                      type:
                        enum:
                        - nf4
                        - fp4
                        type: string
                        description: 'The 4-bit format. Default: `nf4`.'
                      doubleQuant:
                        type: boolean
                        description: "Quantize the 4-bit format's scales too. Default: true."
                      computeDtype:
                        enum:
                        - float32
                        - bfloat16
                        - float16
                        type: string
                        description: "The dtype of the 4-bit layers' matmuls. Default: `model.dtype`."
                      storageDtype:
                        enum:
                        - uint8
                        - float32
                        - bfloat16
                        - float16
                        type: string
                        description: 'The dtype that stores the packed 4-bit values. Every strategy works with any. Default: `uint8`.'
                    type: object
                    x-kubernetes-validations:
                    - rule: self.bits == 4 || !(has(self.type) || has(self.doubleQuant) || has(self.computeDtype) || has(self.storageDtype))
                      message: 'type, doubleQuant, computeDtype and storageDtype apply only to bits: 4'
                  ropeScaling:
                    description: "Stretch the model's context with transformers' rope parameters, such as `{rope_type: yarn, factor: 4}`. The result is exported with them. Immutable once training has begun."
                    properties:
                      rope_type:
                        description: The method. For a model that scales its RoPE already, it must be the model's own.
                        enum:
                        - yarn
                        - linear
                        - dynamic
                        - llama3
                        - longrope
                        type: string
                      factor:
                        description: How many times as long as the unscaled context the new one is.
                        maximum: 65536
                        minimum: 1
                        type: number
                      original_max_position_embeddings:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: "The unscaled context, for `yarn`, `llama3` and `longrope`. Default: the model's."
                      rope_theta:
                        exclusiveMinimum: true
                        type: number
                        description: "The base of the frequencies. Default: the model's."
                        minimum: 1
                      attention_factor:
                        exclusiveMinimum: true
                        type: number
                        description: 'Multiplies the queries and keys, for `yarn` and `longrope`. Default: derived from `factor`.'
                        minimum: 0
                      beta_fast:
                        exclusiveMinimum: true
                        type: number
                        description: '`yarn` leaves a frequency unscaled that turns more often than this in the unscaled context. Default: 32.'
                        minimum: 0
                      beta_slow:
                        exclusiveMinimum: true
                        type: number
                        description: '`yarn` fully scales a frequency that turns less often than this. Default: 1.'
                        minimum: 0
                      low_freq_factor:
                        exclusiveMinimum: true
                        type: number
                        description: As `beta_slow`, for `llama3`.
                        minimum: 0
                      high_freq_factor:
                        exclusiveMinimum: true
                        type: number
                        description: As `beta_fast`, for `llama3`.
                        minimum: 0
                      short_factor:
                        items:
                          exclusiveMinimum: true
                          type: number
                          minimum: 0
                        maxItems: 512
                        minItems: 1
                        type: array
                        description: 'For `longrope`: the divisor of each frequency, in a sequence within the unscaled context.'
                      long_factor:
                        items:
                          exclusiveMinimum: true
                          type: number
                          minimum: 0
                        maxItems: 512
                        minItems: 1
                        type: array
                        description: 'For `longrope`: the divisor of each frequency, in a longer sequence.'
                    required:
                    - rope_type
                    - factor
                    type: object
                    x-kubernetes-validations:
                    - rule: self.rope_type in ['yarn', 'llama3', 'longrope'] || !(has(self.original_max_position_embeddings))
                      message: only rope_type yarn or llama3 or longrope takes original_max_position_embeddings
                    - rule: self.rope_type in ['yarn', 'longrope'] || !(has(self.attention_factor))
                      message: only rope_type yarn or longrope takes attention_factor
                    - rule: self.rope_type in ['yarn'] || !(has(self.beta_fast) || has(self.beta_slow))
                      message: only rope_type yarn takes beta_fast, beta_slow
                    - rule: self.rope_type in ['llama3'] || !(has(self.low_freq_factor) || has(self.high_freq_factor))
                      message: only rope_type llama3 takes low_freq_factor, high_freq_factor
                    - rule: self.rope_type in ['longrope'] || !(has(self.short_factor) || has(self.long_factor))
                      message: only rope_type longrope takes short_factor, long_factor
                  tokenSecret:
                    description: Hugging Face token, for a gated or private repository. `tunelet run` uses your own login instead.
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
                  cache:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: '`pvc://claim/path` or, with `tunelet run`, a directory that keeps the download between attempts and jobs.'
                required:
                - uri
                type: object
                x-kubernetes-validations:
                - rule: "!has(self.uri) || (!self.uri.contains('://') || self.uri.startsWith('hf://') || self.uri.startsWith('s3://') || self.uri.startsWith('gs://') || self.uri.startsWith('az://') || self.uri.startsWith('pvc://')) && (!self.uri.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || self.uri.startsWith('s3://arn:'))"
                  message: uri must be hf://, s3://, gs://, az://, pvc:// or a path, and hold no credentials
                - rule: "!has(self.cache) || (!self.cache.contains('://') || self.cache.startsWith('pvc://')) && (!self.cache.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || self.cache.startsWith('s3://arn:'))"
                  message: cache must be pvc:// or a path, and hold no credentials
                - rule: "!has(self.cache) || self.uri.startsWith('hf://') || self.uri.startsWith('s3://') || self.uri.startsWith('gs://') || self.uri.startsWith('az://')"
                  message: cache applies only to a model on the Hub or in a bucket; any other is read in place
                - rule: self.revision == 'main' || self.uri.startsWith('hf://')
                  message: revision applies only to an hf:// model
              method:
                default: lora
                description: 'What is trained: an adapter, or every weight. Immutable once training has begun.'
                enum:
                - lora
                - full
                type: string
              objective:
                description: 'What is learned from the data: its answers, or a preference between answers. Default: `type: sft`. Immutable once training has begun.'
                properties:
                  type:
                    default: sft
                    description: "`sft` learns the rows' answers. `dpo`, `ipo`, `simpo` and `orpo` learn to prefer a row's chosen answer to its rejected one. `kto` learns from such pairs, or from single answers with a label."
                    enum:
                    - sft
                    - dpo
                    - ipo
                    - simpo
                    - orpo
                    - kto
                    type: string
                  beta:
                    exclusiveMinimum: true
                    type: number
                    description: 'The scale of the rewards. Under `dpo`, `ipo` and `kto`, a higher one keeps the model closer to where it began. Under `orpo` it is the weight of the odds ratio. Default: 0.1, and 2 for `simpo`.'
                    minimum: 0
                  gamma:
                    minimum: 0
                    type: number
                    description: "For `simpo`: the margin by which the chosen answer's reward should win. Default: 0.5."
                  labelSmoothing:
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    description: 'For `dpo` and `simpo`: the probability that a pair is labelled the wrong way round. Default: 0.'
                    maximum: 0.5
                  sftWeight:
                    minimum: 0
                    type: number
                    description: "For all paired types: adds the chosen answers' cross-entropy to the loss, times this. Default: 0."
                  desirableWeight:
                    exclusiveMinimum: true
                    type: number
                    description: "For `kto`: the weight of a desirable answer's loss. Default: 1."
                    minimum: 0
                  undesirableWeight:
                    exclusiveMinimum: true
                    type: number
                    description: "For `kto`: the weight of an undesirable answer's loss. Default: 1."
                    minimum: 0
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.beta) || self.type in ["dpo", "ipo", "simpo", "orpo", "kto"]'
                  message: beta is only for type dpo, ipo, simpo, orpo, kto
                - rule: '!has(self.desirableWeight) || self.type in ["kto"]'
                  message: desirableWeight is only for type kto
                - rule: '!has(self.gamma) || self.type in ["simpo"]'
                  message: gamma is only for type simpo
                - rule: '!has(self.labelSmoothing) || self.type in ["dpo", "simpo"]'
                  message: labelSmoothing is only for type dpo, simpo
                - rule: '!has(self.sftWeight) || self.type in ["dpo", "ipo", "simpo", "orpo"]'
                  message: sftWeight is only for type dpo, ipo, simpo, orpo
                - rule: '!has(self.undesirableWeight) || self.type in ["kto"]'
                  message: undesirableWeight is only for type kto
              lora:
                description: 'The LoRA adapter: its rank, scale and target modules.'
                properties:
                  rank:
                    default: 8
                    description: Rank of the LoRA matrices A and B. Immutable once training has begun.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  alpha:
                    default: 32
                    description: The update is scaled by alpha / rank. Immutable once training has begun.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  dropout:
                    default: 0.0
                    description: Dropout on the adapter's input. Above 0, the result depends on the node count and on packing. Immutable once training has begun.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  targets:
                    default:
                    - all-linear
                    description: "Target modules: linear layers by the end of their name, such as `q_proj`. `all-linear` is all but the LM head, routers, routed experts and Mamba's `out_proj`. A name that matches nothing is a warning; no match at all fails the job. Immutable once training has begun."
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                  experts:
                    default: false
                    description: Adapt each routed expert of a mixture of experts too. Immutable once training has begun.
                    type: boolean
                  rslora:
                    default: false
                    description: Scale the update by alpha / sqrt(rank) instead (rsLoRA). Immutable once training has begun.
                    type: boolean
                  dora:
                    default: false
                    description: Train each weight's magnitude separately from its direction (DoRA). Immutable once training has begun.
                    type: boolean
                  rankPattern:
                    additionalProperties:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    default: {}
                    description: Other ranks for some layers, by the end of their name. The longest match wins. Immutable once training has begun.
                    maxProperties: 256
                    type: object
                  alphaPattern:
                    additionalProperties:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    default: {}
                    description: Other alphas for some layers, in the same way. Immutable once training has begun.
                    maxProperties: 256
                    type: object
                  modulesToSave:
                    default: []
                    description: Modules to train in full and export with the adapter, by the end of their name, such as `lm_head`. Immutable once training has begun.
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 256
                    type: array
                  bias:
                    default: none
                    description: "Which of the model's biases are trained too: none, those of the adapted layers, or all. Immutable once training has begun."
                    enum:
                    - none
                    - loraOnly
                    - all
                    type: string
                  initFrom:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A PEFT adapter to start from, named like `model.uri`, or an earlier job's `output.uri`. The settings here must give its layers the rank and scale that they have; other layers are initialized as usual. Immutable once training has begun.
                type: object
                default: {}
                x-kubernetes-validations:
                - rule: "!has(self.initFrom) || (!self.initFrom.contains('://') || self.initFrom.startsWith('hf://') || self.initFrom.startsWith('s3://') || self.initFrom.startsWith('gs://') || self.initFrom.startsWith('az://') || self.initFrom.startsWith('pvc://')) && (!self.initFrom.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || self.initFrom.startsWith('s3://arn:'))"
                  message: initFrom must be hf://, s3://, gs://, az://, pvc:// or a path, and hold no credentials
              graphPrefix:
                description: Put a trained projection of each row's graph embedding before its example, as one soft token. Immutable once training has begun.
                properties:
                  embeddings:
                    description: 'A frozen embedding table, indexed by id: a .safetensors, .npy or .pt file with one matrix.'
                    maxLength: 1024
                    minLength: 1
                    type: string
                  validationEmbeddings:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The table for the rows of `data.validation`. Default: `embeddings`.'
                  idColumn:
                    default: graph_id
                    description: Column of a row's id, counted from 0.
                    x-kubernetes-int-or-string: true
                  initFrom:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: An export from which the projection is initialized.
                required:
                - embeddings
                type: object
                x-kubernetes-validations:
                - rule: "!has(self.embeddings) || (!self.embeddings.contains('://') || self.embeddings.startsWith('hf://') || self.embeddings.startsWith('s3://') || self.embeddings.startsWith('gs://') || self.embeddings.startsWith('az://') || self.embeddings.startsWith('pvc://')) && (!self.embeddings.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || self.embeddings.startsWith('s3://arn:'))"
                  message: embeddings must be hf://, s3://, gs://, az://, pvc:// or a path, and hold no credentials
                - rule: "!has(self.validationEmbeddings) || (!self.validationEmbeddings.contains('://') || self.validationEmbeddings.startsWith('hf://') || self.validationEmbeddings.startsWith('s3://') || self.validationEmbeddings.startsWith('gs://') || self.validationEmbeddings.startsWith('az://') || self.validationEmbeddings.startsWith('pvc://')) && (!self.validationEmbeddings.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || self.validationEmbeddings.startsWith('s3://arn:'))"
                  message: validationEmbeddings must be hf://, s3://, gs://, az://, pvc:// or a path, and hold no credentials
                - rule: "!has(self.initFrom) || (!self.initFrom.contains('://') || self.initFrom.startsWith('hf://') || self.initFrom.startsWith('s3://') || self.initFrom.startsWith('gs://') || self.initFrom.startsWith('az://') || self.initFrom.startsWith('pvc://')) && (!self.initFrom.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || self.initFrom.startsWith('s3://arn:'))"
                  message: initFrom must be hf://, s3://, gs://, az://, pvc:// or a path, and hold no credentials
              data:
                description: The examples, and how they are tokenized.
                properties:
                  train:
                    default: []
                    description: "Files, folders or globs, in JSONL, JSON, CSV, TSV, Parquet, Arrow or Excel's .xlsx, plain or compressed with gzip or zstd: `s3://bucket/key` (or `gs://`, `az://`), `hf://datasets/owner/name/path`, `pvc://claim/path` or a path. Immutable once training has begun."
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 256
                    type: array
                  sources:
                    items:
                      description: One dataset of a mix.
                      properties:
                        uri:
                          description: A file, a folder or a glob, like an item of `train`.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        name:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: 'Its name in `tunelet preview`, in notices and in the model card. Default: `uri`.'
                        repeat:
                          default: 1.0
                          description: How often an epoch visits its examples. 2.5 visits all twice, and half of them, drawn with `training.seed`, a third time.
                          exclusiveMinimum: true
                          maximum: 1000
                          type: number
                          minimum: 0
                        format:
                          enum:
                          - auto
                          - messages
                          - sharegpt
                          - alpaca
                          - promptCompletion
                          - text
                          type: string
                          description: 'Format of its rows. Default: `data.format`.'
                        columns:
                          description: 'Its columns, which replace all of `data.columns`. Default: `data.columns`.'
                          properties:
                            prompt:
                              x-kubernetes-int-or-string: true
                              description: "Column of the user's text. Default: `prompt`, or Alpaca's `instruction`."
                            input:
                              x-kubernetes-int-or-string: true
                              description: 'Column of a text that follows the prompt, if it is not empty. Default, in Alpaca rows: `input` or `context`.'
                            completion:
                              x-kubernetes-int-or-string: true
                              description: "Column of the answer to learn. Default: `completion`, or Alpaca's `output` or `response`."
                            system:
                              x-kubernetes-int-or-string: true
                              description: "Column of a row's system prompt. Default: `system` or `system_prompt`, where there is one."
                            messages:
                              x-kubernetes-int-or-string: true
                              description: "Column of the conversation, a list of `role` and `content` or of `from` and `value`. Default: `messages`, or ShareGPT's `conversations`."
                            tools:
                              x-kubernetes-int-or-string: true
                              description: 'Column of the tools that a conversation may call. Default: `tools` or `functions`, where there is one.'
                            text:
                              x-kubernetes-int-or-string: true
                              description: 'Column of a plain text, which is trained whole and without a chat template. Default: `text`.'
                            chosen:
                              x-kubernetes-int-or-string: true
                              description: "For preference tuning: column of the better answer. Default: `chosen`, or OpenAI's `preferred_output`."
                            rejected:
                              x-kubernetes-int-or-string: true
                              description: "For preference tuning: column of the worse answer. Default: `rejected`, or OpenAI's `non_preferred_output`."
                            label:
                              x-kubernetes-int-or-string: true
                              description: "For KTO: column that is true if a row's answer is desirable, and false if not. Default: `label` or `kto_tag`."
                          type: object
                          x-kubernetes-validations:
                          - rule: '!has(self.messages) || !(has(self.prompt) || has(self.input) || has(self.completion))'
                            message: name either messages, or prompt and completion
                          - rule: '!has(self.text) || !(has(self.prompt) || has(self.input) || has(self.completion) || has(self.system) || has(self.messages) || has(self.tools))'
                            message: text goes with no other column
                          - rule: '!has(self.chosen) || !(has(self.completion) || has(self.label))'
                            message: name either chosen and rejected, or completion and label
                          - rule: '!has(self.rejected) || !(has(self.completion) || has(self.label))'
                            message: name either chosen and rejected, or completion and label
                        systemPrompt:
                          maxLength: 32768
                          type: string
                          description: 'System message for its rows that have none. An empty one adds none. Default: `data.systemPrompt`.'
                      required:
                      - uri
                      type: object
                      x-kubernetes-validations:
                      - rule: "!has(self.uri) || (!self.uri.contains('://') || self.uri.startsWith('hf://') || self.uri.startsWith('s3://') || self.uri.startsWith('gs://') || self.uri.startsWith('az://') || self.uri.startsWith('pvc://')) && (!self.uri.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || self.uri.startsWith('s3://arn:'))"
                        message: uri must be hf://, s3://, gs://, az://, pvc:// or a path, and hold no credentials
                    maxItems: 64
                    minItems: 1
                    type: array
                    description: 'Instead of `train`: datasets that are shuffled together, each read in its own way and repeated. Immutable once training has begun.'
                  validation:
                    default: []
                    description: Files or folders, read like `train`, on which the job is evaluated. Immutable once training has begun.
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 256
                    type: array
                  validationFraction:
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    description: 'Instead of `validation`: the fraction of the examples to hold out, drawn with `training.seed`. It is taken from each source, before `repeat`. Immutable once training has begun.'
                    minimum: 0
                    maximum: 1
                  test:
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 256
                    type: array
                    description: Files or folders, read like `train`, that training never sees. The base and the result answer each row once, and `evaluation.graders` grade the answers.
                  format:
                    default: auto
                    description: Format of a row. `auto` detects it from the row's columns. Immutable once training has begun.
                    enum:
                    - auto
                    - messages
                    - sharegpt
                    - alpaca
                    - promptCompletion
                    - text
                    type: string
                  columns:
                    description: 'The column for each part of an example: names or, for a table without a header, numbers from 0. Immutable once training has begun.'
                    properties:
                      prompt:
                        x-kubernetes-int-or-string: true
                        description: "Column of the user's text. Default: `prompt`, or Alpaca's `instruction`."
                      input:
                        x-kubernetes-int-or-string: true
                        description: 'Column of a text that follows the prompt, if it is not empty. Default, in Alpaca rows: `input` or `context`.'
                      completion:
                        x-kubernetes-int-or-string: true
                        description: "Column of the answer to learn. Default: `completion`, or Alpaca's `output` or `response`."
                      system:
                        x-kubernetes-int-or-string: true
                        description: "Column of a row's system prompt. Default: `system` or `system_prompt`, where there is one."
                      messages:
                        x-kubernetes-int-or-string: true
                        description: "Column of the conversation, a list of `role` and `content` or of `from` and `value`. Default: `messages`, or ShareGPT's `conversations`."
                      tools:
                        x-kubernetes-int-or-string: true
                        description: 'Column of the tools that a conversation may call. Default: `tools` or `functions`, where there is one.'
                      text:
                        x-kubernetes-int-or-string: true
                        description: 'Column of a plain text, which is trained whole and without a chat template. Default: `text`.'
                      chosen:
                        x-kubernetes-int-or-string: true
                        description: "For preference tuning: column of the better answer. Default: `chosen`, or OpenAI's `preferred_output`."
                      rejected:
                        x-kubernetes-int-or-string: true
                        description: "For preference tuning: column of the worse answer. Default: `rejected`, or OpenAI's `non_preferred_output`."
                      label:
                        x-kubernetes-int-or-string: true
                        description: "For KTO: column that is true if a row's answer is desirable, and false if not. Default: `label` or `kto_tag`."
                    type: object
                    default: {}
                    x-kubernetes-validations:
                    - rule: '!has(self.messages) || !(has(self.prompt) || has(self.input) || has(self.completion))'
                      message: name either messages, or prompt and completion
                    - rule: '!has(self.text) || !(has(self.prompt) || has(self.input) || has(self.completion) || has(self.system) || has(self.messages) || has(self.tools))'
                      message: text goes with no other column
                    - rule: '!has(self.chosen) || !(has(self.completion) || has(self.label))'
                      message: name either chosen and rejected, or completion and label
                    - rule: '!has(self.rejected) || !(has(self.completion) || has(self.label))'
                      message: name either chosen and rejected, or completion and label
                  systemPrompt:
                    maxLength: 32768
                    type: string
                    description: System message for the rows that have none. Immutable once training has begun.
                  chatTemplate:
                    default: auto
                    description: "`chatml`, `zephyr`, `alpaca`, `plain`, `none`, or the Jinja text of your own. `auto` is the model's, and `plain` if it has none. It is exported with the tokenizer. Immutable once training has begun."
                    maxLength: 65536
                    type: string
                  templateArguments:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: "Variables for the chat template, such as `enable_thinking: false`. A row's `chat_template_kwargs` win over them. The exported template has them as its defaults. Immutable once training has begun."
                  lossOn:
                    default: assistant
                    description: 'The loss mask: every assistant turn, the last one, or the whole text. Immutable once training has begun.'
                    enum:
                    - assistant
                    - lastAssistant
                    - all
                    type: string
                  maxLength:
                    default: 2048
                    description: Maximum sequence length of an example, in tokens. Immutable once training has begun.
                    maximum: 2147483647
                    minimum: 2
                    type: integer
                  overlong:
                    default: truncate
                    description: What happens to a longer example. Truncated and dropped rows are counted in `status.data`. Immutable once training has begun.
                    enum:
                    - truncate
                    - drop
                    - fail
                    type: string
                  onBadRow:
                    enum:
                    - fail
                    - skip
                    type: string
                    description: 'What happens to a row that cannot be read, or that the chat template refuses. `skip` counts and names such rows, and still fails if they are over 5% of `train`, a source, `validation` or `test`. Default: `fail`. Immutable once training has begun.'
                  packing:
                    default: true
                    description: Pack examples into micro-batches without padding. It changes the speed, not the result.
                    type: boolean
                  shuffle:
                    default: true
                    description: Visit the examples in a new seeded order each epoch, instead of file order. Immutable once training has begun.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - rule: (size(self.train) > 0) != has(self.sources)
                  message: set exactly one of train, sources
                - rule: self.train.all(uri, (!uri.contains('://') || uri.startsWith('hf://') || uri.startsWith('s3://') || uri.startsWith('gs://') || uri.startsWith('az://') || uri.startsWith('pvc://')) && (!uri.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || uri.startsWith('s3://arn:')))
                  message: each of train must be hf://, s3://, gs://, az://, pvc:// or a path, and hold no credentials
                - rule: self.validation.all(uri, (!uri.contains('://') || uri.startsWith('hf://') || uri.startsWith('s3://') || uri.startsWith('gs://') || uri.startsWith('az://') || uri.startsWith('pvc://')) && (!uri.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || uri.startsWith('s3://arn:')))
                  message: each of validation must be hf://, s3://, gs://, az://, pvc:// or a path, and hold no credentials
                - rule: "!has(self.test) || self.test.all(uri, (!uri.contains('://') || uri.startsWith('hf://') || uri.startsWith('s3://') || uri.startsWith('gs://') || uri.startsWith('az://') || uri.startsWith('pvc://')) && (!uri.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || uri.startsWith('s3://arn:')))"
                  message: each of test must be hf://, s3://, gs://, az://, pvc:// or a path, and hold no credentials
                - rule: size(self.validation) == 0 || !has(self.validationFraction)
                  message: set at most one of validation, validationFraction
                - rule: self.format != 'messages' || !(has(self.columns.prompt) || has(self.columns.input) || has(self.columns.completion) || has(self.columns.text))
                  message: format messages has no such column as prompt, input, completion, text
                - rule: self.format != 'sharegpt' || !(has(self.columns.prompt) || has(self.columns.input) || has(self.columns.completion) || has(self.columns.text))
                  message: format sharegpt has no such column as prompt, input, completion, text
                - rule: self.format != 'alpaca' || !(has(self.columns.messages) || has(self.columns.text))
                  message: format alpaca has no such column as messages, text
                - rule: self.format != 'promptCompletion' || !(has(self.columns.messages) || has(self.columns.text))
                  message: format promptCompletion has no such column as messages, text
                - rule: self.format != 'text' || !(has(self.columns.prompt) || has(self.columns.input) || has(self.columns.completion) || has(self.columns.system) || has(self.columns.messages) || has(self.columns.tools))
                  message: format text has no such column as prompt, input, completion, system, messages, tools
                - rule: "!has(self.sources) || self.sources.all(source, (has(source.format) ? source.format : self.format) != 'messages' || !(has(source.columns) ? (has(source.columns.prompt) || has(source.columns.input) || has(source.columns.completion) || has(source.columns.text)) : (has(self.columns.prompt) || has(self.columns.input) || has(self.columns.completion) || has(self.columns.text))))"
                  message: in sources, format messages has no such column as prompt, input, completion, text; a source without its own format or columns has those of data
                - rule: "!has(self.sources) || self.sources.all(source, (has(source.format) ? source.format : self.format) != 'sharegpt' || !(has(source.columns) ? (has(source.columns.prompt) || has(source.columns.input) || has(source.columns.completion) || has(source.columns.text)) : (has(self.columns.prompt) || has(self.columns.input) || has(self.columns.completion) || has(self.columns.text))))"
                  message: in sources, format sharegpt has no such column as prompt, input, completion, text; a source without its own format or columns has those of data
                - rule: "!has(self.sources) || self.sources.all(source, (has(source.format) ? source.format : self.format) != 'alpaca' || !(has(source.columns) ? (has(source.columns.messages) || has(source.columns.text)) : (has(self.columns.messages) || has(self.columns.text))))"
                  message: in sources, format alpaca has no such column as messages, text; a source without its own format or columns has those of data
                - rule: "!has(self.sources) || self.sources.all(source, (has(source.format) ? source.format : self.format) != 'promptCompletion' || !(has(source.columns) ? (has(source.columns.messages) || has(source.columns.text)) : (has(self.columns.messages) || has(self.columns.text))))"
                  message: in sources, format promptCompletion has no such column as messages, text; a source without its own format or columns has those of data
                - rule: "!has(self.sources) || self.sources.all(source, (has(source.format) ? source.format : self.format) != 'text' || !(has(source.columns) ? (has(source.columns.prompt) || has(source.columns.input) || has(source.columns.completion) || has(source.columns.system) || has(source.columns.messages) || has(source.columns.tools)) : (has(self.columns.prompt) || has(self.columns.input) || has(self.columns.completion) || has(self.columns.system) || has(self.columns.messages) || has(self.columns.tools))))"
                  message: in sources, format text has no such column as prompt, input, completion, system, messages, tools; a source without its own format or columns has those of data
                - rule: self.chatTemplate in ["auto", "chatml", "zephyr", "alpaca", "plain", "none"] || self.chatTemplate.contains('{{')
                  message: chatTemplate must be auto, chatml, zephyr, alpaca, plain, none, or the text of a Jinja template
              training:
                description: Length, batch size and optimizer.
                properties:
                  epochs:
                    default: 1.0
                    description: Passes over the data; a fraction is allowed. Can only be raised once training has begun.
                    exclusiveMinimum: true
                    maximum: 2147483647
                    type: number
                    minimum: 0
                  maxSteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Optimizer steps to train. It overrides `epochs`. Can only be raised once training has begun.
                  globalBatchSize:
                    default: 32
                    description: Examples per optimizer step, over all ranks. Immutable once training has begun.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  microBatchTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Maximum tokens in one forward pass; a longer example is a micro-batch by itself. Lower it to save memory: the result stays the same. Default: on a GPU as many as fit in its free memory, up to 16384; on a CPU 512. It is halved when a GPU runs out of memory.'
                  learningRate:
                    exclusiveMinimum: true
                    type: number
                    description: 'Peak learning rate of AdamW. Default: 0.0002, or 0.00002 with `method: full`. For preference tuning: 0.00002, or 0.000001 with `method: full`. Immutable once training has begun.'
                    minimum: 0
                  schedule:
                    default: cosine
                    description: How the learning rate decays after the warmup. Immutable once training has begun.
                    enum:
                    - cosine
                    - linear
                    - constant
                    type: string
                  warmupRatio:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: 'Fraction of the steps over which the learning rate warms up. Default: 0.03. Immutable once training has begun.'
                  warmupSteps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: The warmup as a number of steps, instead of `warmupRatio`. Immutable once training has begun.
                  weightDecay:
                    default: 0.0
                    description: 'Weight decay of AdamW, on matrices only: not on biases and norms. Immutable once training has begun.'
                    minimum: 0
                    type: number
                  maxGradNorm:
                    default: 1.0
                    description: The gradient is clipped to this global norm; 0 turns clipping off. Immutable once training has begun.
                    minimum: 0
                    type: number
                  gradientCheckpointing:
                    default: false
                    description: 'Activation checkpointing: recompute activations in the backward pass. Less memory, more time, the same result.'
                    type: boolean
                  kernels:
                    enum:
                    - auto
                    - none
                    - liger
                    type: string
                    description: "`auto` uses every optimization and fused kernel that the model supports, and `none` uses none. `liger` is `auto`, but needs a GPU and Liger, and prefers its RMSNorm to torch's. The result stays the same. Default: `auto`."
                  seed:
                    default: 0
                    description: Seeds the order of the examples and the adapter's initialization. Immutable once training has begun.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  reportTo:
                    default: []
                    description: Where the sidecar sends each step's metrics. TensorBoard's files go to `tensorboard/` under `output.uri`.
                    items:
                      enum:
                      - tensorboard
                      - mlflow
                      - wandb
                      type: string
                    maxItems: 3
                    type: array
                type: object
                default: {}
                x-kubernetes-validations:
                - rule: '[has(self.warmupRatio), has(self.warmupSteps)].filter(set, set).size() <= 1'
                  message: set at most one of warmupRatio, warmupSteps
              evaluation:
                description: When and how the validation data is scored.
                properties:
                  perEpoch:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Evaluations per epoch. Step 0 and the last step are always evaluated. Default: 4.'
                  everySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Steps between evaluations, instead of `perEpoch`.
                  keepBest:
                    default: false
                    description: Make `final/` from the step with the lowest `evalLoss`, whose checkpoint is then never pruned. Immutable once training has begun.
                    type: boolean
                  exactMatch:
                    default: false
                    description: Also report the fraction of the examples whose last answer greedy decoding reproduces token for token.
                    type: boolean
                  earlyStopping:
                    description: End training once `evalLoss` has stopped falling. With `keepBest`, `final/` is the best step, else the last. Immutable once training has begun.
                    properties:
                      patience:
                        default: 3
                        description: How many evaluations in a row may fail to improve on the best `evalLoss`, that of step 0 included.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      minDelta:
                        default: 0.0
                        description: By how much `evalLoss` must fall to count as an improvement.
                        minimum: 0
                        type: number
                    type: object
                  graders:
                    items:
                      description: Gives each generated answer a grade. Their mean is a metric of `status.scores`.
                      properties:
                        type:
                          description: "What is right. `exact`: the reference's text. `number`: its last number. `json`: its JSON value, or one that fits `schema`. `toolCall`: its tool calls. `regex`: what matches `pattern`. `python`: what `code` says."
                          enum:
                          - exact
                          - number
                          - json
                          - toolCall
                          - regex
                          - python
                          type: string
                        name:
                          maxLength: 63
                          pattern: ^[A-Za-z][A-Za-z0-9_-]*$
                          type: string
                          description: "The metric's name. Default: `type`."
                        ignoreCase:
                          type: boolean
                          description: 'For `exact` and `regex`: upper and lower case count as the same. Default: false.'
                        tolerance:
                          minimum: 0
                          type: number
                          description: "For `number`: by how much the number may differ from the reference's. Default: 0."
                        schema:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          description: 'For `json`: a JSON Schema that the answer must fit, instead of being equal to the reference.'
                        pattern:
                          maxLength: 4096
                          minLength: 1
                          type: string
                          description: "For `regex`: a Python regular expression to search the answer for. If it has a group `(?P<answer>...)`, that text must also equal the reference's."
                        code:
                          maxLength: 32768
                          type: string
                          description: "For `python`: a module with `def grade(answer, reference)`, which returns a bool or a number, higher for better. It runs in the trainer's container."
                        timeoutSeconds:
                          maximum: 3600
                          minimum: 1
                          type: integer
                          description: 'For `python`: the time limit for one answer. Default: 30.'
                      required:
                      - type
                      type: object
                      x-kubernetes-validations:
                      - rule: '!has(self.ignoreCase) || self.type in ["exact", "regex"]'
                        message: ignoreCase is for a grader of type exact or regex
                      - rule: '!has(self.tolerance) || self.type in ["number"]'
                        message: tolerance is for a grader of type number
                      - rule: '!has(self.schema) || self.type in ["json"]'
                        message: schema is for a grader of type json
                      - rule: '!has(self.pattern) || self.type in ["regex"]'
                        message: pattern is for a grader of type regex
                      - rule: '!has(self.code) || self.type in ["python"]'
                        message: code is for a grader of type python
                      - rule: '!has(self.timeoutSeconds) || self.type in ["python"]'
                        message: timeoutSeconds is for a grader of type python
                      - rule: self.type != 'regex' || has(self.pattern)
                        message: a grader of type regex needs pattern
                      - rule: self.type != 'python' || has(self.code)
                        message: a grader of type python needs code
                      - rule: '!has(self.name) || !(self.name in ["evalLoss", "exactMatch", "evalRewardAccuracy"])'
                        message: name must not be evalLoss, exactMatch, evalRewardAccuracy, which are Tunelet's own metrics
                    maxItems: 16
                    type: array
                    description: 'Grade the answers that the base and the result generate for `data.test` or, without it, the validation data. Default, with `data.test`: `exact`.'
                  maxNewTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The most tokens to generate for one answer. Default: 256.'
                  gate:
                    items:
                      description: What one metric of the result must reach.
                      properties:
                        metric:
                          description: A grader's name, `evalLoss`, `exactMatch` or `evalRewardAccuracy`. Naming `exact`, `number`, `json` or `toolCall` adds that grader.
                          maxLength: 63
                          pattern: ^[A-Za-z][A-Za-z0-9_-]*$
                          type: string
                        atLeast:
                          type: number
                          description: The lowest score that passes.
                        atMost:
                          type: number
                          description: The highest score that passes.
                        overBase:
                          type: number
                          description: "By how much the score must be better than the base's: higher or, for `evalLoss`, lower. A negative value allows that much loss."
                      required:
                      - metric
                      type: object
                      x-kubernetes-validations:
                      - rule: has(self.atLeast) || has(self.atMost) || has(self.overBase)
                        message: set atLeast, atMost or overBase
                    maxItems: 16
                    type: array
                    description: 'A result that misses any of these is not released: the job fails with `GateFailed`, and has no `final/`. After an edit, the job judges again without training.'
                type: object
                default: {}
                x-kubernetes-validations:
                - rule: '[has(self.perEpoch), has(self.everySteps)].filter(set, set).size() <= 1'
                  message: set at most one of perEpoch, everySteps
                - rule: '!has(self.graders) || self.graders.all(a, self.graders.exists_one(b, (has(a.name) ? a.name : a.type) == (has(b.name) ? b.name : b.type)))'
                  message: two graders have the same name; a grader without a name has that of its type
              checkpoint:
                description: When checkpoints are saved. A job that stops or finishes always saves one.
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
                    description: Convert every checkpoint to Hugging Face files under `exports/`, or write `final/` alone.
                    enum:
                    - every
                    - final
                    type: string
                  resumeFrom:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: Another output's `checkpoints/step-N`, to resume from while this one has no checkpoint. The output itself, or its `final/`, means its last checkpoint. The length of training and the optimizer's settings may differ from that job's; the model, the data and the batches may not.
                type: object
                default: {}
                x-kubernetes-validations:
                - rule: '[has(self.everySeconds), has(self.everySteps), has(self.perEpoch)].filter(set, set).size() <= 1'
                  message: set at most one of everySeconds, everySteps, perEpoch
                - rule: "!has(self.resumeFrom) || (!self.resumeFrom.contains('://') || self.resumeFrom.startsWith('s3://') || self.resumeFrom.startsWith('gs://') || self.resumeFrom.startsWith('az://') || self.resumeFrom.startsWith('pvc://')) && (!self.resumeFrom.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || self.resumeFrom.startsWith('s3://arn:'))"
                  message: resumeFrom must be s3://, gs://, az://, pvc:// or a path, and hold no credentials
              parallel:
                description: 'The layout: nodes and the parallelism strategy. It changes the speed, not the result.'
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
                    description: 'Training processes (ranks) in each pod. Default: one for each of its GPUs, else 1. On a CPU, `tunelet run` starts up to one for each core.'
                  strategy:
                    default: ddp
                    description: With `ddp` each rank has the whole model; `fsdp` (FSDP2) shards it across the ranks; `deepspeed` is ZeRO.
                    enum:
                    - ddp
                    - deepspeed
                    - fsdp
                    type: string
                  hybridShard:
                    type: boolean
                    description: 'Under `fsdp`, shard the model within each node and replicate it across the nodes (HSDP), instead of sharding it across all ranks. Default: yes, if by estimate that leaves a third of the memory free.'
                  deepspeed:
                    description: 'Settings of `strategy: deepspeed`.'
                    properties:
                      stage:
                        default: 2
                        description: 'What ZeRO shards across the ranks: 1 the optimizer state, 2 the gradients too, 3 the weights too.'
                        enum:
                        - 1
                        - 2
                        - 3
                        type: integer
                      offloadOptimizer:
                        default: false
                        description: Keep the optimizer state in host memory, and update it there.
                        type: boolean
                      offloadParams:
                        default: false
                        description: Keep the weights in host memory between their uses.
                        type: boolean
                      config:
                        default: {}
                        description: Your own DeepSpeed configuration, as content and not as a path. A key that contradicts the rest of the spec is rejected.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-validations:
                    - rule: '!self.offloadParams || self.stage == 3'
                      message: 'offloadParams needs stage: 3'
                  expertParallel:
                    default: 1
                    description: Number of ranks across which each layer's routed experts are sharded. It must divide the number of experts, and `nodes` times `processesPerNode`.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  contextParallel:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Number of ranks that share each sequence, for rows too long for one device. It must divide `nodes` times `processesPerNode`. Default: 1.'
                  expertsOnCpu:
                    default: false
                    description: Keep the frozen routed experts in host memory and compute them there, with the rest on the GPU.
                    type: boolean
                type: object
                default: {}
                x-kubernetes-validations:
                - rule: "!has(self.deepspeed) || self.strategy == 'deepspeed'"
                  message: 'deepspeed needs strategy: deepspeed'
                - rule: "!has(self.hybridShard) || self.strategy == 'fsdp'"
                  message: 'hybridShard needs strategy: fsdp'
                - rule: '!has(self.expertParallel) || self.nodes * (has(self.processesPerNode) ? self.processesPerNode : 1) % self.expertParallel == 0'
                  message: expertParallel must divide nodes times processesPerNode; set processesPerNode to a pod's GPUs
                - rule: '!has(self.contextParallel) || self.nodes * (has(self.processesPerNode) ? self.processesPerNode : 1) % self.contextParallel == 0'
                  message: contextParallel must divide nodes times processesPerNode; set processesPerNode to a pod's GPUs
              output:
                description: Where the results go.
                properties:
                  uri:
                    description: "Where checkpoints, exports and `final/` go: `s3://bucket/prefix` (or `gs://`, `az://`), `pvc://claim/path` or, with `tunelet run`, a directory. Default, on a cluster: a new folder under the chart's `jobDefaults.outputPrefix`. Immutable once training has begun."
                    maxLength: 1024
                    minLength: 1
                    type: string
                  merged:
                    default: false
                    description: 'Also write `merged/`: the base model with the adapter merged in, which any server loads.'
                    type: boolean
                  gguf:
                    description: 'Also write `gguf/`: the tuned model for llama.cpp, and a Modelfile for Ollama. A model that it does not support is refused before training.'
                    properties:
                      quantization:
                        default: f16
                        description: How the matrices are stored. `q8_0` takes 53% of the space of `f16`.
                        enum:
                        - f16
                        - q8_0
                        type: string
                    type: object
                  overwrite:
                    default: false
                    description: Delete the checkpoints and results that a job with other settings or other data left there. This job's checkpoints are always resumed.
                    type: boolean
                  publish:
                    items:
                      description: One place that a folder of the output is pushed to.
                      properties:
                        uri:
                          description: '`oci://registry/repository:tag`, or `hf://owner/name`. A new repository on the Hub is private.'
                          maxLength: 253
                          minLength: 1
                          type: string
                        from:
                          default: final
                          description: The folder to push.
                          enum:
                          - final
                          - merged
                          - gguf
                          type: string
                        secretName:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: Secret with the key `.dockerconfigjson` or, for the Hub, `HF_TOKEN`. The trainer container never sees it. `tunelet run` uses your own login instead.
                        baseImage:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: "An image to put the model on, such as `docker.io/library/busybox:1.37`. KServe's modelcar needs its shell. Default: none, which is enough for an image volume."
                        plainHttp:
                          type: boolean
                          description: 'Reach the registry of `uri` without TLS. Default: false.'
                      required:
                      - uri
                      type: object
                      x-kubernetes-validations:
                      - rule: self.uri.matches('^(oci://[a-zA-Z0-9][a-zA-Z0-9.-]*(:[0-9]{1,5})?(/[a-z0-9]+(([.]|__?|-+)[a-z0-9]+)*)+:[a-zA-Z0-9_][a-zA-Z0-9._-]*|hf://[a-zA-Z0-9_]+([.-][a-zA-Z0-9_]+)*/[a-zA-Z0-9_]+([.-][a-zA-Z0-9_]+)*)$')
                        message: uri must be oci://registry/repository:tag, with the repository in lower case, or hf://owner/name, and hold no credentials
                      - rule: "!has(self.baseImage) || self.baseImage.matches('^[a-zA-Z0-9][a-zA-Z0-9.-]*(:[0-9]{1,5})?(/[a-z0-9]+(([.]|__?|-+)[a-z0-9]+)*)+(:[a-zA-Z0-9_][a-zA-Z0-9._-]*|(:[a-zA-Z0-9_][a-zA-Z0-9._-]*)?@sha256:[0-9a-f]+)$')"
                        message: baseImage must be registry/repository with a tag or a digest, such as docker.io/library/busybox:1.37
                      - rule: self.uri.startsWith('oci://') || !(has(self.baseImage) || has(self.plainHttp))
                        message: baseImage and plainHttp apply only to oci://
                    maxItems: 8
                    type: array
                    description: The registries and Hub repositories that the export pod pushes the result to, before the job succeeds.
                type: object
                default: {}
                x-kubernetes-validations:
                - rule: "!has(self.uri) || (!self.uri.contains('://') || self.uri.startsWith('s3://') || self.uri.startsWith('gs://') || self.uri.startsWith('az://') || self.uri.startsWith('pvc://')) && (!self.uri.matches('(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)') || self.uri.startsWith('s3://arn:'))"
                  message: uri must be s3://, gs://, az://, pvc:// or a path, and hold no credentials
                - rule: '!has(self.publish) || self.publish.all(a, self.publish.exists_one(b, a.uri == b.uri))'
                  message: each item of publish needs a uri of its own
                - rule: "!has(self.publish) || self.merged || self.publish.all(item, item.from != 'merged')"
                  message: to publish from merged, set output.merged
                - rule: "!has(self.publish) || has(self.gguf) || self.publish.all(item, item.from != 'gguf')"
                  message: to publish from gguf, set output.gguf
              storage:
                description: How `s3://`, `gs://` and `az://` are reached.
                properties:
                  endpoint:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: "URL of the object store, such as an S3-compatible one, without credentials. Default: the cloud's own."
                  region:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: Region of the S3 buckets.
                  secretName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: 'Secret with the credentials, as variables: `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, `GOOGLE_SERVICE_ACCOUNT_KEY`, or `AZURE_STORAGE_ACCOUNT_KEY`. The trainer container never sees it. Without it, and with `tunelet run`, they come from the environment or from workload identity.'
                  azureAccount:
                    maxLength: 24
                    pattern: ^[a-z0-9]{3,24}$
                    type: string
                    description: 'The storage account that holds the containers of `az://` URIs. Default: `AZURE_STORAGE_ACCOUNT_NAME`.'
                  pathStyle:
                    type: boolean
                    description: "Put an S3 bucket in the URL's path instead of its host name. Default: true when `endpoint` is set."
                  caBundle:
                    maxLength: 65536
                    minLength: 1
                    type: string
                    description: 'The certificates of a private CA with which to verify the object store, instead of the public ones: PEM text, or the path of a PEM file.'
                  serverSideEncryption:
                    enum:
                    - AES256
                    - aws:kms
                    - aws:kms:dsse
                    type: string
                    description: The encryption header to send with each write to `s3://`, for a bucket whose policy requires one.
                  kmsKeyId:
                    maxLength: 2048
                    minLength: 1
                    type: string
                    description: "The ID or ARN of the KMS key for `serverSideEncryption`. Default: the bucket's."
                type: object
                default: {}
                x-kubernetes-validations:
                - rule: "!has(self.endpoint) || self.endpoint.matches(r'^https?://[^@?\\s]+$')"
                  message: endpoint must be an http:// or https:// URL, without credentials or a query
                - rule: "!has(self.kmsKeyId) || (has(self.serverSideEncryption) && self.serverSideEncryption != 'AES256')"
                  message: 'kmsKeyId needs serverSideEncryption: aws:kms'
              resources:
                description: Resources of each pod's trainer container.
                properties:
                  requests:
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                    default: {}
                    description: 'What the pod is scheduled by. Default: the limits, else 2 CPUs and 8Gi of memory for each GPU (3 and 10Gi with `offloadOptimizer` or `expertsOnCpu`), and 500m and 2Gi without GPUs.'
                    type: object
                  limits:
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                    default: {}
                    description: Upper bounds, and GPUs as `nvidia.com/gpu`, `nvidia.com/gpu.shared`, `nvidia.com/mig-*` or `amd.com/gpu`. The thread count follows the CPU limit, else the request.
                    type: object
                type: object
                default: {}
              podTemplate:
                default: {}
                description: '`metadata` and `spec` to merge over the pods, lists by name. The containers are `stage`, `sidecar` and `trainer`; the work directory is the volume `work`.'
                type: object
                x-kubernetes-preserve-unknown-fields: true
              exportPod:
                description: The pod without GPUs that converts a large result, so that the GPUs are freed when training ends.
                properties:
                  when:
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                    description: '`auto` uses the pod for more than 2 GiB to convert. With `never`, pod 0 converts while all pods keep their GPUs. `tunelet run` takes `auto` for `never`. A job with `output.publish` always uses the pod. Default: `auto`.'
                  queue:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: "The Kueue LocalQueue for the pod. Default: the job's."
                  template:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: '`metadata` and `spec` to merge over the pod, lists by name. Its container is `export`. It already has what `podTemplate` gives to `stage` and `sidecar`, apart from resources and the choice of nodes.'
                type: object
              run:
                description: Stopping and restarting.
                properties:
                  backoffLimit:
                    default: 3
                    description: Retries after a crash, reset whenever the checkpoint advances. Evictions use none, and an error in the job's input is never retried.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  gracePeriodSeconds:
                    default: 110
                    description: Time that a stopped pod has to finish its step and store a checkpoint. Spot nodes give 120.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  suspend:
                    type: boolean
                    description: 'Store a checkpoint and free the pods. The job resumes when this is false again. Default: false.'
                  stallTimeoutSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Restart when no rank in a pod has made progress for this long, and free the nodes of pods that have been unable to start for this long. Default: 1800.'
                  progressDeadlineSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Restart when a pod has been staging, or the job publishing, for this long. Default: 21600, six hours.'
                  maxRestartsWithoutProgress:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Fail when more restarts than this, of those that use no retry, have passed without a newer checkpoint. Default: 10.'
                  activeDeadlineSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Store a checkpoint and fail after this long, over all attempts. Time spent suspended or queued does not count.
                  ttlSecondsAfterFinished:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: Delete the job, but not its output, this long after it has succeeded or failed.
                type: object
                default: {}
            required:
            - model
            - data
            type: object
            x-kubernetes-validations:
            - rule: self.method == 'lora' || self.lora.rank == 8 && self.lora.alpha == 32 && self.lora.dropout == 0.0 && self.lora.targets == ["all-linear"] && self.lora.experts == false && self.lora.rslora == false && self.lora.dora == false && size(self.lora.rankPattern) == 0 && size(self.lora.alphaPattern) == 0 && size(self.lora.modulesToSave) == 0 && self.lora.bias == "none" && !has(self.lora.initFrom)
              message: 'method: full has no adapter; remove lora, or use method: lora'
            - rule: (size(self.data.validation) > 0 || has(self.data.validationFraction)) || !(has(self.evaluation.perEpoch) || has(self.evaluation.everySteps) || has(self.evaluation.earlyStopping) || self.evaluation.keepBest || self.evaluation.exactMatch)
              message: evaluation needs data.validation or data.validationFraction
            - rule: (size(self.data.validation) > 0 || has(self.data.validationFraction)) || (has(self.data.test) && size(self.data.test) > 0) || !((has(self.evaluation.graders) && size(self.evaluation.graders) > 0) || (has(self.evaluation.gate) && size(self.evaluation.gate) > 0))
              message: evaluation.graders and .gate need data.test, data.validation or data.validationFraction
            - rule: '!has(self.evaluation.maxNewTokens) || (has(self.data.test) && size(self.data.test) > 0) || (has(self.evaluation.graders) && size(self.evaluation.graders) > 0) || ((has(self.evaluation.gate) && size(self.evaluation.gate) > 0) && self.evaluation.gate.exists(threshold, threshold.metric in ["exact", "number", "json", "toolCall"]))'
              message: evaluation.maxNewTokens needs graders, or data.test
            - rule: "!(has(self.evaluation.gate) && size(self.evaluation.gate) > 0) || self.evaluation.gate.all(threshold, threshold.metric in [\"exact\", \"number\", \"json\", \"toolCall\"] || ((has(self.evaluation.graders) && size(self.evaluation.graders) > 0) && self.evaluation.graders.exists(grader, has(grader.name) ? grader.name == threshold.metric : grader.type == threshold.metric)) || ((size(self.data.validation) > 0 || has(self.data.validationFraction)) && (threshold.metric == 'evalLoss' || (threshold.metric == 'exactMatch' && self.evaluation.exactMatch) || (threshold.metric == 'evalRewardAccuracy' && (has(self.objective) && self.objective.type in [\"dpo\", \"ipo\", \"simpo\", \"orpo\", \"kto\"])))))"
              message: a gate's metric must be a grader's name, or exact, number, json or toolCall; or, with validation data, evalLoss, exactMatch (with evaluation.exactMatch) or evalRewardAccuracy (in preference tuning)
            - rule: size(self.data.validation) > 0 || !has(self.graphPrefix) || !has(self.graphPrefix.validationEmbeddings)
              message: graphPrefix.validationEmbeddings needs data.validation
            - rule: (has(self.objective) && self.objective.type in ["dpo", "ipo", "simpo", "orpo", "kto"]) || !((has(self.data.columns.chosen) || has(self.data.columns.rejected)) || has(self.data.sources) && self.data.sources.exists(source, has(source.columns) && (has(source.columns.chosen) || has(source.columns.rejected))))
              message: columns.chosen or .rejected needs objective.type dpo, ipo, simpo, orpo, kto
            - rule: (has(self.objective) && self.objective.type in ["kto"]) || !((has(self.data.columns.label)) || has(self.data.sources) && self.data.sources.exists(source, has(source.columns) && (has(source.columns.label))))
              message: columns.label needs objective.type kto
            - rule: '!(has(self.objective) && self.objective.type in ["dpo", "ipo", "simpo", "orpo"]) || !((has(self.data.columns.completion)) || has(self.data.sources) && self.data.sources.exists(source, has(source.columns) && (has(source.columns.completion))))'
              message: objective.type dpo, ipo, simpo, orpo has no columns.completion; name chosen and rejected
            - rule: '!(has(self.objective) && self.objective.type in ["dpo", "ipo", "simpo", "orpo", "kto"]) || !((has(self.data.columns.text)) || has(self.data.sources) && self.data.sources.exists(source, has(source.columns) && (has(source.columns.text))))'
              message: objective.type dpo, ipo, simpo, orpo, kto has no columns.text; name the prompt and the answers
            - rule: "!has(self.storage.serverSideEncryption) || !has(self.output.uri) || self.output.uri.startsWith('s3://')"
              message: storage.serverSideEncryption applies only to an output in s3://
            - rule: "!has(self.output.publish) || size(self.output.publish) == 0 || !has(self.exportPod) || !has(self.exportPod.when) || self.exportPod.when != 'never'"
              message: 'output.publish is pushed by the export pod; remove exportPod.when: never'
            - rule: "!(has(self.model.quantization) && self.method == 'full')"
              message: 'model.quantization does not work with method: full: use method: lora, or no quantization'
            - rule: "!(has(self.model.quantization) && self.lora.bias != 'none')"
              message: 'model.quantization does not work with lora.bias: use lora.bias: none'
            - rule: '!(has(self.model.quantization) && self.model.quantization.bits == 8 && has(self.parallel.deepspeed) && self.parallel.deepspeed.stage == 3)'
              message: '8-bit quantization does not work with ZeRO stage 3: use bits: 4, or stage: 2'
            - rule: "!(has(self.model.quantization) && self.model.quantization.bits == 8 && self.parallel.strategy == 'fsdp')"
              message: '8-bit quantization does not work with strategy: fsdp: use bits: 4, or strategy: ddp'
            - rule: "!(self.model.dtype == 'float16' && self.parallel.strategy == 'deepspeed')"
              message: 'model.dtype: float16 does not work with strategy: deepspeed: use bfloat16, or strategy: fsdp'
            - rule: "!(self.parallel.expertParallel > 1 && self.parallel.strategy == 'deepspeed')"
              message: 'expertParallel does not work with strategy: deepspeed: use strategy: fsdp'
            - rule: '!(has(self.parallel.contextParallel) && self.parallel.contextParallel > 1 && !self.data.packing)'
              message: 'contextParallel does not work with data.packing: false: use data.packing: true'
            - rule: "!(has(self.parallel.contextParallel) && self.parallel.contextParallel > 1 && self.model.attention in ['sdpa', 'eager'])"
              message: 'contextParallel does not work with model.attention: sdpa or eager: use attention: auto'
            - rule: "!(self.parallel.expertsOnCpu && self.parallel.strategy == 'deepspeed')"
              message: 'expertsOnCpu does not work with strategy: deepspeed: use strategy: ddp, or stage: 3 with offloadParams'
            - rule: "!(self.parallel.expertsOnCpu && self.parallel.strategy == 'fsdp')"
              message: 'expertsOnCpu does not work with strategy: fsdp: use strategy: ddp, or expertParallel instead'
            - rule: "!(self.parallel.expertsOnCpu && self.method == 'full')"
              message: 'expertsOnCpu does not work with method: full: use method: lora, or expertParallel instead'
            - rule: '!(self.parallel.expertsOnCpu && self.lora.experts)'
              message: 'expertsOnCpu does not work with lora.experts: use lora.experts: false, or expertParallel instead'
            - rule: '!(self.lora.experts && self.lora.dora)'
              message: 'lora.experts does not work with lora.dora: use lora.dora: false'
            - rule: '!(self.lora.experts && self.lora.dropout > 0.0)'
              message: 'lora.experts does not work with lora.dropout: use lora.dropout: 0'
            - rule: "!(self.evaluation.exactMatch && self.data.lossOn == 'all')"
              message: 'evaluation.exactMatch does not work with data.lossOn: all: use data.lossOn: assistant'
            - rule: "!(self.data.lossOn == 'all' && (has(self.objective) && self.objective.type in [\"dpo\", \"ipo\", \"simpo\", \"orpo\", \"kto\"]))"
              message: 'data.lossOn: all does not work with objective.type other than sft: use data.lossOn: assistant'
            - rule: '!(self.evaluation.exactMatch && (has(self.objective) && self.objective.type in ["dpo", "ipo", "simpo", "orpo", "kto"]))'
              message: 'evaluation.exactMatch does not work with objective.type other than sft: use evalRewardAccuracy instead'
            - rule: '!(has(self.data.test) && size(self.data.test) > 0 && has(self.graphPrefix))'
              message: 'data.test does not work with graphPrefix: use data.validation'
            - rule: "!(self.output.merged && self.method == 'full')"
              message: 'output.merged does not work with method: full: use final/, which is a whole model already'
            - rule: '!(has(self.output.gguf) && has(self.graphPrefix))'
              message: 'output.gguf does not work with graphPrefix: use final/ with transformers'
            - rule: "!has(self.output.uri) || self.output.uri.startsWith('s3://') || self.output.uri.startsWith('gs://') || self.output.uri.startsWith('az://') || self.output.uri.startsWith('pvc://')"
              message: on a cluster output.uri must be s3://, gs://, az:// or pvc://, as a pod's own disk goes with the pod
            - rule: (!has(self.model) || !has(self.model.uri) || self.model.uri.contains('://') || self.model.uri.startsWith('/')) && self.data.train.all(uri, uri.contains('://') || uri.startsWith('/'))
              message: on a cluster model.uri and data.train must begin with hf://, s3://, gs://, az://, pvc:// or, for a path in the pod, /
            - rule: self.data.validation.all(uri, uri.contains('://') || uri.startsWith('/'))
              message: on a cluster data.validation must begin with hf://, s3://, gs://, az://, pvc:// or, for a path in the pod, /
            - rule: "!has(self.data.test) || self.data.test.all(uri, uri.contains('://') || uri.startsWith('/'))"
              message: on a cluster data.test must begin with hf://, s3://, gs://, az://, pvc:// or, for a path in the pod, /
            - rule: "!has(self.data.sources) || self.data.sources.all(source, source.uri.contains('://') || source.uri.startsWith('/'))"
              message: on a cluster each uri of data.sources must begin with hf://, s3://, gs://, az://, pvc:// or, for a path in the pod, /
            - rule: (!has(self.lora) || !has(self.lora.initFrom) || self.lora.initFrom.contains('://') || self.lora.initFrom.startsWith('/'))
              message: on a cluster lora.initFrom must begin with hf://, s3://, gs://, az://, pvc:// or, for a path in the pod, /
            - rule: (!has(self.model) || !has(self.model.cache) || self.model.cache.contains('://') || self.model.cache.startsWith('/'))
              message: on a cluster model.cache must begin with hf://, s3://, gs://, az://, pvc:// or, for a path in the pod, /
            - rule: (!has(self.checkpoint) || !has(self.checkpoint.resumeFrom) || self.checkpoint.resumeFrom.contains('://') || self.checkpoint.resumeFrom.startsWith('/'))
              message: on a cluster checkpoint.resumeFrom must begin with hf://, s3://, gs://, az://, pvc:// or, for a path in the pod, /
            - rule: (!has(self.graphPrefix) || !has(self.graphPrefix.embeddings) || self.graphPrefix.embeddings.contains('://') || self.graphPrefix.embeddings.startsWith('/'))
              message: on a cluster graphPrefix.embeddings must begin with hf://, s3://, gs://, az://, pvc:// or, for a path in the pod, /
            - rule: (!has(self.graphPrefix) || !has(self.graphPrefix.validationEmbeddings) || self.graphPrefix.validationEmbeddings.contains('://') || self.graphPrefix.validationEmbeddings.startsWith('/'))
              message: on a cluster graphPrefix.validationEmbeddings must begin with hf://, s3://, gs://, az://, pvc:// or, for a path in the pod, /
            - rule: (!has(self.graphPrefix) || !has(self.graphPrefix.initFrom) || self.graphPrefix.initFrom.contains('://') || self.graphPrefix.initFrom.startsWith('/'))
              message: on a cluster graphPrefix.initFrom must begin with hf://, s3://, gs://, az://, pvc:// or, for a path in the pod, /
          status:
            description: The job's state, and why.
            properties:
              artifact:
                description: The result, once it is converted, checked and stored.
                properties:
                  uri:
                    description: The folder `final/`.
                    type: string
                  digest:
                    description: SHA-256 of its manifest.json, which holds the checksum of every file.
                    type: string
                  step:
                    type: integer
                    description: The step whose weights it holds.
                required:
                - uri
                - digest
                type: object
              scores:
                additionalProperties:
                  description: One metric of the model that the job began with, and of its result.
                  properties:
                    base:
                      type: number
                      description: 'The score at step 0: of the base model, with `lora.initFrom` if that is set.'
                    tuned:
                      description: The score of the result.
                      type: number
                    low:
                      type: number
                      description: For a grader, the lower end of the 95% confidence interval of `tuned` less `base`.
                    high:
                      type: number
                      description: The upper end of that interval.
                  required:
                  - tuned
                  type: object
                type: object
                description: 'Each metric of the base and of the result: the model in `final/`, or the one that the gate has rejected.'
              published:
                items:
                  description: A folder that has been pushed to one of `output.publish`.
                  properties:
                    uri:
                      description: Where it was pushed.
                      type: string
                    digest:
                      description: The image's digest or, on the Hub, the commit.
                      type: string
                  required:
                  - uri
                  - digest
                  type: object
                type: array
                description: Those of `output.publish` that hold the result.
              checkpoint:
                description: The newest complete checkpoint.
                properties:
                  step:
                    description: The step after which it was saved.
                    type: integer
                  uri:
                    description: Its folder.
                    type: string
                required:
                - step
                - uri
                type: object
              resumedFromStep:
                type: integer
                description: Step of the checkpoint that the current attempt started from; absent if it started from step 0.
              progress:
                description: Training progress and metrics.
                properties:
                  step:
                    description: Optimizer steps done.
                    type: integer
                  totalSteps:
                    description: Optimizer steps in the whole job. Early stopping lowers it to the step at which training has ended.
                    type: integer
                  percent:
                    description: Percentage of the steps that are done.
                    type: integer
                  loss:
                    type: number
                    description: 'Mean loss in the last step: per trained token or, in preference tuning, per pair or labelled answer.'
                  evalLoss:
                    type: number
                    description: The same loss of the validation data, at its last evaluation.
                  bestEvalLoss:
                    type: number
                    description: The lowest `evalLoss` so far.
                  bestStep:
                    type: integer
                    description: The step with the lowest `evalLoss`.
                  exactMatch:
                    type: number
                    description: With `evaluation.exactMatch`, the fraction of correct answers at the last evaluation.
                  rewardAccuracy:
                    type: number
                    description: In preference tuning, the fraction of the last step's preferences that the model's rewards agree with.
                  rewardMargin:
                    type: number
                    description: In preference tuning, the last step's mean reward of the chosen answers, less that of the rejected ones.
                  evalRewardAccuracy:
                    type: number
                    description: '`rewardAccuracy` of the validation data, at its last evaluation.'
                  evalRewardMargin:
                    type: number
                    description: '`rewardMargin` of the validation data, at its last evaluation.'
                  referencePercent:
                    type: integer
                    description: Before step 1 of DPO, IPO and KTO, the percentage of the reference's log-probabilities that are computed.
                  scoringPercent:
                    type: integer
                    description: While the base or the result generates answers for the graders, the percentage that is done.
                  tokensPerSecond:
                    type: integer
                    description: Throughput without padding, summed over all ranks and averaged over the last 20 steps.
                  etaSeconds:
                    type: integer
                    description: Time left at the speed of the last 20 steps.
                  lossCurve:
                    items:
                      type: number
                    type: array
                    description: The mean loss in each of up to 40 equal intervals of the steps that are done.
                  peakMemoryBytes:
                    type: integer
                    description: 'Peak memory of rank 0: GPU memory if it has a GPU, else resident host memory.'
                required:
                - step
                - totalSteps
                - percent
                type: object
              data:
                description: Counts of the rows that were read, used and dropped.
                properties:
                  rows:
                    description: Rows read.
                    type: integer
                  examples:
                    description: 'Examples in an epoch: the rows that are trained on, each as often as its source repeats it.'
                    type: integer
                  truncated:
                    description: Examples truncated to `data.maxLength`, or to the model's context length.
                    type: integer
                  dropped:
                    description: 'Rows left out: overlong, without a token to train, or a pair of equal answers.'
                    type: integer
                  validationExamples:
                    type: integer
                    description: Rows that are evaluated on. The other counts include the files of `data.validation` too.
                  skipped:
                    type: integer
                    description: 'With `data.onBadRow: skip`, the bad rows that were left out.'
                  sources:
                    items:
                      description: What one of `data.sources` adds to an epoch.
                      properties:
                        rows:
                          description: Rows read.
                          type: integer
                        usable:
                          description: Rows that are neither skipped nor dropped, those held out for validation included.
                          type: integer
                        examples:
                          description: Its examples in an epoch, after `repeat`.
                          type: integer
                        trainedTokens:
                          description: The tokens of those examples that count in the loss.
                          type: integer
                      required:
                      - rows
                      - usable
                      - examples
                      - trainedTokens
                      type: object
                    type: array
                    description: The counts of each of `data.sources`, in their order.
                required:
                - rows
                - examples
                - truncated
                - dropped
                type: object
              trainableParameters:
                type: integer
                description: Number of trainable parameters.
              plannedDiskBytes:
                type: integer
                description: The ephemeral storage that a pod may need.
              notices:
                items:
                  type: string
                type: array
                description: Warnings about where the job does less than its settings suggest.
              phase:
                description: A one-word summary of the conditions.
                enum:
                - Pending
                - Staging
                - Training
                - Publishing
                - Restarting
                - Suspended
                - Succeeded
                - Failed
                type: string
              conditions:
                description: The job's state, and the reason for it.
                items:
                  description: One aspect of the job's state, in Kubernetes' standard form.
                  properties:
                    type:
                      description: What the condition is about. `Finished` is true after both success and failure.
                      enum:
                      - Scheduled
                      - Running
                      - Checkpointed
                      - Published
                      - Suspended
                      - Succeeded
                      - Failed
                      - Finished
                      type: string
                    status:
                      description: Whether the condition is true.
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
              startTime:
                format: date-time
                type: string
                description: When the job was first neither suspended nor queued.
              completionTime:
                format: date-time
                type: string
                description: When the job succeeded or failed. It is removed if an edit starts the job again.
              outputUri:
                type: string
                description: '`output.uri`, or the default output that the job has got.'
              export:
                description: Set once training has ended, if an export pod publishes the result. Later attempts start only that pod.
                properties:
                  convertedBytes:
                    description: Size of `final/` and of the output formats, such as `merged/`, as estimated.
                    type: integer
                  memoryBytes:
                    description: The memory that the export pod requests by default.
                    type: integer
                  diskBytes:
                    description: The space that the export pod needs in its work directory.
                    type: integer
                  task:
                    type: string
                    description: What the pod is doing, such as `Converting step 120 to merged/`.
                  doneBytes:
                    type: integer
                    description: How many bytes of that task are done.
                  totalBytes:
                    type: integer
                    description: How many bytes that task has. For a conversion, it is an estimate.
                required:
                - convertedBytes
                - memoryBytes
                - diskBytes
                type: object
              resultDigest:
                type: string
                description: Digest of the formats, destinations and scoring that the last pods were given. An edit that changes it starts a finished job again.
              observedGeneration:
                type: integer
                description: Generation of the job that the operator last reconciled.
              observedLength:
                type: string
                description: '`training.maxSteps`, or else `training.epochs`, as last reconciled. After a change, the job trains again.'
              firstAttemptAtLength:
                type: integer
                description: The first attempt since that length was changed. A result of an earlier one no longer counts.
              restarts:
                description: Attempts before the current one, whatever ended them.
                type: integer
              retries:
                description: Restarts that count against `run.backoffLimit`, since the checkpoint last advanced.
                type: integer
              restartsWithoutProgress:
                type: integer
                description: Restarts that count against `run.maxRestartsWithoutProgress`, since the checkpoint last advanced.
              highestCheckpointStep:
                type: integer
                description: The highest step that was ever stored. Only a checkpoint beyond it counts as progress.
              retryAt:
                format: date-time
                type: string
                description: When the next attempt starts, while the job backs off.
              lastProgressTime:
                format: date-time
                type: string
                description: When the phase, the step, the checkpoint or the export's progress last changed.
              activeSince:
                format: date-time
                type: string
                description: Since when the job has been neither suspended, queued nor finished.
              activeSeconds:
                type: integer
                description: Active time before `activeSince`, which counts against `run.activeDeadlineSeconds`.
              trainerImage:
                type: string
                description: Image of the first attempt that ran. Later ones use it too, so that an upgrade does not change a running job.
              defaults:
                description: The chart's `jobDefaults` when the job began. It keeps them, so that a change of the chart moves no job.
                properties:
                  outputPrefix:
                    type: string
                    description: Without `output.uri`, the output is `NAMESPACE/NAME-ID` under this. ID is the start of the job's uid.
                  storage:
                    description: The defaults of `storage`, for a job that names no other object store.
                    properties:
                      endpoint:
                        type: string
                        description: Default of `storage.endpoint`.
                      region:
                        type: string
                        description: Default of `storage.region`.
                      secretName:
                        type: string
                        description: Default of `storage.secretName`.
                      azureAccount:
                        type: string
                        description: Default of `storage.azureAccount`.
                      pathStyle:
                        type: boolean
                        description: Default of `storage.pathStyle`.
                      caBundle:
                        type: string
                        description: Default of `storage.caBundle`.
                    type: object
                  modelCache:
                    type: string
                    description: Default of `model.cache`, for a model on the Hub or in a bucket.
                  tolerations:
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                    description: The pods' tolerations, unless `podTemplate` has a list of its own.
                  queue:
                    type: string
                    description: The Kueue LocalQueue, unless the job has the queue-name label.
                type: object
              requestedDiskBytes:
                type: integer
                description: Set once an attempt has run out of disk. Later ones request this much, unless the job names its own amount.
              score:
                type: string
                description: "One of `scores` in readable form, such as `exact 0.03 -> 0.82`: the gate's first, else the first grader's."
              eta:
                type: string
                description: '`progress.etaSeconds` in readable form, such as `1h5m`.'
            type: object
        x-kubernetes-validations:
        - rule: "(has(self.spec.model.uri) ? has(oldSelf.spec.model.uri) && self.spec.model.uri == oldSelf.spec.model.uri : !has(oldSelf.spec.model.uri)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'model.uri is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.model.uri
        - rule: "(has(self.spec.model.revision) ? has(oldSelf.spec.model.revision) && self.spec.model.revision == oldSelf.spec.model.revision : !has(oldSelf.spec.model.revision)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'model.revision is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.model.revision
        - rule: "(has(self.spec.model.dtype) ? has(oldSelf.spec.model.dtype) && self.spec.model.dtype == oldSelf.spec.model.dtype : !has(oldSelf.spec.model.dtype)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'model.dtype is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.model.dtype
        - rule: "(has(self.spec.model.quantization) ? has(oldSelf.spec.model.quantization) && self.spec.model.quantization == oldSelf.spec.model.quantization : !has(oldSelf.spec.model.quantization)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'model.quantization is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.model.quantization
        - rule: "(has(self.spec.model.ropeScaling) ? has(oldSelf.spec.model.ropeScaling) && self.spec.model.ropeScaling == oldSelf.spec.model.ropeScaling : !has(oldSelf.spec.model.ropeScaling)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'model.ropeScaling is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.model.ropeScaling
        - rule: "(has(self.spec.method) ? has(oldSelf.spec.method) && self.spec.method == oldSelf.spec.method : !has(oldSelf.spec.method)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'method is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.method
        - rule: "(has(self.spec.objective) ? has(oldSelf.spec.objective) && self.spec.objective == oldSelf.spec.objective : !has(oldSelf.spec.objective)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'objective is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.objective
        - rule: "(has(self.spec.lora.rank) ? has(oldSelf.spec.lora.rank) && self.spec.lora.rank == oldSelf.spec.lora.rank : !has(oldSelf.spec.lora.rank)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.rank is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.rank
        - rule: "(has(self.spec.lora.alpha) ? has(oldSelf.spec.lora.alpha) && self.spec.lora.alpha == oldSelf.spec.lora.alpha : !has(oldSelf.spec.lora.alpha)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.alpha is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.alpha
        - rule: "(has(self.spec.lora.dropout) ? has(oldSelf.spec.lora.dropout) && self.spec.lora.dropout == oldSelf.spec.lora.dropout : !has(oldSelf.spec.lora.dropout)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.dropout is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.dropout
        - rule: "(has(self.spec.lora.targets) ? has(oldSelf.spec.lora.targets) && self.spec.lora.targets == oldSelf.spec.lora.targets : !has(oldSelf.spec.lora.targets)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.targets is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.targets
        - rule: "(has(self.spec.lora.experts) ? has(oldSelf.spec.lora.experts) && self.spec.lora.experts == oldSelf.spec.lora.experts : !has(oldSelf.spec.lora.experts)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.experts is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.experts
        - rule: "(has(self.spec.lora.rslora) ? has(oldSelf.spec.lora.rslora) && self.spec.lora.rslora == oldSelf.spec.lora.rslora : !has(oldSelf.spec.lora.rslora)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.rslora is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.rslora
        - rule: "(has(self.spec.lora.dora) ? has(oldSelf.spec.lora.dora) && self.spec.lora.dora == oldSelf.spec.lora.dora : !has(oldSelf.spec.lora.dora)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.dora is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.dora
        - rule: "(has(self.spec.lora.rankPattern) ? has(oldSelf.spec.lora.rankPattern) && self.spec.lora.rankPattern == oldSelf.spec.lora.rankPattern : !has(oldSelf.spec.lora.rankPattern)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.rankPattern is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.rankPattern
        - rule: "(has(self.spec.lora.alphaPattern) ? has(oldSelf.spec.lora.alphaPattern) && self.spec.lora.alphaPattern == oldSelf.spec.lora.alphaPattern : !has(oldSelf.spec.lora.alphaPattern)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.alphaPattern is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.alphaPattern
        - rule: "(has(self.spec.lora.modulesToSave) ? has(oldSelf.spec.lora.modulesToSave) && self.spec.lora.modulesToSave == oldSelf.spec.lora.modulesToSave : !has(oldSelf.spec.lora.modulesToSave)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.modulesToSave is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.modulesToSave
        - rule: "(has(self.spec.lora.bias) ? has(oldSelf.spec.lora.bias) && self.spec.lora.bias == oldSelf.spec.lora.bias : !has(oldSelf.spec.lora.bias)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.bias is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.bias
        - rule: "(has(self.spec.lora.initFrom) ? has(oldSelf.spec.lora.initFrom) && self.spec.lora.initFrom == oldSelf.spec.lora.initFrom : !has(oldSelf.spec.lora.initFrom)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'lora.initFrom is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.lora.initFrom
        - rule: "(has(self.spec.graphPrefix) ? has(oldSelf.spec.graphPrefix) && self.spec.graphPrefix == oldSelf.spec.graphPrefix : !has(oldSelf.spec.graphPrefix)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'graphPrefix is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.graphPrefix
        - rule: "(has(self.spec.data.train) ? has(oldSelf.spec.data.train) && self.spec.data.train == oldSelf.spec.data.train : !has(oldSelf.spec.data.train)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.train is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.train
        - rule: "(has(self.spec.data.sources) ? has(oldSelf.spec.data.sources) && self.spec.data.sources == oldSelf.spec.data.sources : !has(oldSelf.spec.data.sources)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.sources is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.sources
        - rule: "(has(self.spec.data.validation) ? has(oldSelf.spec.data.validation) && self.spec.data.validation == oldSelf.spec.data.validation : !has(oldSelf.spec.data.validation)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.validation is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.validation
        - rule: "(has(self.spec.data.validationFraction) ? has(oldSelf.spec.data.validationFraction) && self.spec.data.validationFraction == oldSelf.spec.data.validationFraction : !has(oldSelf.spec.data.validationFraction)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.validationFraction is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.validationFraction
        - rule: "(has(self.spec.data.format) ? has(oldSelf.spec.data.format) && self.spec.data.format == oldSelf.spec.data.format : !has(oldSelf.spec.data.format)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.format is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.format
        - rule: "(has(self.spec.data.columns) ? has(oldSelf.spec.data.columns) && self.spec.data.columns == oldSelf.spec.data.columns : !has(oldSelf.spec.data.columns)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.columns is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.columns
        - rule: "(has(self.spec.data.systemPrompt) ? has(oldSelf.spec.data.systemPrompt) && self.spec.data.systemPrompt == oldSelf.spec.data.systemPrompt : !has(oldSelf.spec.data.systemPrompt)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.systemPrompt is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.systemPrompt
        - rule: "(has(self.spec.data.chatTemplate) ? has(oldSelf.spec.data.chatTemplate) && self.spec.data.chatTemplate == oldSelf.spec.data.chatTemplate : !has(oldSelf.spec.data.chatTemplate)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.chatTemplate is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.chatTemplate
        - rule: "(has(self.spec.data.templateArguments) ? has(oldSelf.spec.data.templateArguments) && self.spec.data.templateArguments == oldSelf.spec.data.templateArguments : !has(oldSelf.spec.data.templateArguments)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.templateArguments is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.templateArguments
        - rule: "(has(self.spec.data.lossOn) ? has(oldSelf.spec.data.lossOn) && self.spec.data.lossOn == oldSelf.spec.data.lossOn : !has(oldSelf.spec.data.lossOn)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.lossOn is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.lossOn
        - rule: "(has(self.spec.data.maxLength) ? has(oldSelf.spec.data.maxLength) && self.spec.data.maxLength == oldSelf.spec.data.maxLength : !has(oldSelf.spec.data.maxLength)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.maxLength is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.maxLength
        - rule: "(has(self.spec.data.overlong) ? has(oldSelf.spec.data.overlong) && self.spec.data.overlong == oldSelf.spec.data.overlong : !has(oldSelf.spec.data.overlong)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.overlong is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.overlong
        - rule: "(has(self.spec.data.onBadRow) ? has(oldSelf.spec.data.onBadRow) && self.spec.data.onBadRow == oldSelf.spec.data.onBadRow : !has(oldSelf.spec.data.onBadRow)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.onBadRow is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.onBadRow
        - rule: "(has(self.spec.data.shuffle) ? has(oldSelf.spec.data.shuffle) && self.spec.data.shuffle == oldSelf.spec.data.shuffle : !has(oldSelf.spec.data.shuffle)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'data.shuffle is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.data.shuffle
        - rule: "(has(self.spec.training.epochs) ? has(oldSelf.spec.training.epochs) && self.spec.training.epochs == oldSelf.spec.training.epochs : !has(oldSelf.spec.training.epochs)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0))) || (!self.spec.output.overwrite && ((has(self.spec.training.epochs) && has(oldSelf.spec.training.epochs) && self.spec.training.epochs > oldSelf.spec.training.epochs && !has(self.spec.training.maxSteps)) || oldSelf.status.phase == 'Failed'))"
          message: once training has begun, training.epochs can only be raised, and not with output.overwrite or training.maxSteps
          fieldPath: .spec.training.epochs
        - rule: "(has(self.spec.training.maxSteps) ? has(oldSelf.spec.training.maxSteps) && self.spec.training.maxSteps == oldSelf.spec.training.maxSteps : !has(oldSelf.spec.training.maxSteps)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0))) || (!self.spec.output.overwrite && ((has(self.spec.training.maxSteps) && has(oldSelf.spec.training.maxSteps) && self.spec.training.maxSteps > oldSelf.spec.training.maxSteps) || oldSelf.status.phase == 'Failed'))"
          message: once training has begun, training.maxSteps can only be raised, and not with output.overwrite
          fieldPath: .spec.training.maxSteps
        - rule: "(has(self.spec.training.globalBatchSize) ? has(oldSelf.spec.training.globalBatchSize) && self.spec.training.globalBatchSize == oldSelf.spec.training.globalBatchSize : !has(oldSelf.spec.training.globalBatchSize)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'training.globalBatchSize is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.training.globalBatchSize
        - rule: "(has(self.spec.training.learningRate) ? has(oldSelf.spec.training.learningRate) && self.spec.training.learningRate == oldSelf.spec.training.learningRate : !has(oldSelf.spec.training.learningRate)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'training.learningRate is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.training.learningRate
        - rule: "(has(self.spec.training.schedule) ? has(oldSelf.spec.training.schedule) && self.spec.training.schedule == oldSelf.spec.training.schedule : !has(oldSelf.spec.training.schedule)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'training.schedule is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.training.schedule
        - rule: "(has(self.spec.training.warmupRatio) ? has(oldSelf.spec.training.warmupRatio) && self.spec.training.warmupRatio == oldSelf.spec.training.warmupRatio : !has(oldSelf.spec.training.warmupRatio)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'training.warmupRatio is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.training.warmupRatio
        - rule: "(has(self.spec.training.warmupSteps) ? has(oldSelf.spec.training.warmupSteps) && self.spec.training.warmupSteps == oldSelf.spec.training.warmupSteps : !has(oldSelf.spec.training.warmupSteps)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'training.warmupSteps is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.training.warmupSteps
        - rule: "(has(self.spec.training.weightDecay) ? has(oldSelf.spec.training.weightDecay) && self.spec.training.weightDecay == oldSelf.spec.training.weightDecay : !has(oldSelf.spec.training.weightDecay)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'training.weightDecay is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.training.weightDecay
        - rule: "(has(self.spec.training.maxGradNorm) ? has(oldSelf.spec.training.maxGradNorm) && self.spec.training.maxGradNorm == oldSelf.spec.training.maxGradNorm : !has(oldSelf.spec.training.maxGradNorm)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'training.maxGradNorm is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.training.maxGradNorm
        - rule: "(has(self.spec.training.seed) ? has(oldSelf.spec.training.seed) && self.spec.training.seed == oldSelf.spec.training.seed : !has(oldSelf.spec.training.seed)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'training.seed is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.training.seed
        - rule: "(has(self.spec.evaluation.keepBest) ? has(oldSelf.spec.evaluation.keepBest) && self.spec.evaluation.keepBest == oldSelf.spec.evaluation.keepBest : !has(oldSelf.spec.evaluation.keepBest)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'evaluation.keepBest is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.evaluation.keepBest
        - rule: "(has(self.spec.evaluation.earlyStopping) ? has(oldSelf.spec.evaluation.earlyStopping) && self.spec.evaluation.earlyStopping == oldSelf.spec.evaluation.earlyStopping : !has(oldSelf.spec.evaluation.earlyStopping)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'evaluation.earlyStopping is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.evaluation.earlyStopping
        - rule: "(has(self.spec.output.uri) ? has(oldSelf.spec.output.uri) && self.spec.output.uri == oldSelf.spec.output.uri : !has(oldSelf.spec.output.uri)) || !(has(oldSelf.status) && has(oldSelf.status.phase) && (has(oldSelf.status.checkpoint) || has(oldSelf.status.export) || has(oldSelf.status.artifact) || oldSelf.status.phase in ['Training', 'Publishing', 'Succeeded'] || (oldSelf.status.phase != 'Failed' && has(oldSelf.status.progress) && oldSelf.status.progress.step > 0)))"
          message: 'output.uri is immutable once training has begun: apply a job with another name and another output'
          fieldPath: .spec.output.uri
