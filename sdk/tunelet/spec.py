"""The fields of a job, for editors and type checkers. Generated from api/tunelet_api by `make generate`."""

from typing import Any, Literal, TypedDict


class ModelQuantization(TypedDict, total=False):
    bits: Literal[4, 8] | None
    type: Literal["nf4", "fp4"] | None
    doubleQuant: bool | None
    computeDtype: Literal["float32", "bfloat16", "float16"] | None
    storageDtype: Literal["uint8", "float32", "bfloat16", "float16"] | None


class ModelRopeScaling(TypedDict, total=False):
    rope_type: Literal["yarn", "linear", "dynamic", "llama3", "longrope"] | None
    factor: float | None
    original_max_position_embeddings: int | None
    rope_theta: float | None
    attention_factor: float | None
    beta_fast: float | None
    beta_slow: float | None
    low_freq_factor: float | None
    high_freq_factor: float | None
    short_factor: list[float] | None
    long_factor: list[float] | None


class ModelTokenSecret(TypedDict, total=False):
    name: str | None
    key: str | None


class Model(TypedDict, total=False):
    uri: str | None
    revision: str | None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | None
    attention: Literal["auto", "sdpa", "flash", "eager"] | None
    quantization: ModelQuantization | None
    ropeScaling: ModelRopeScaling | None
    tokenSecret: ModelTokenSecret | None
    cache: str | None


class Objective(TypedDict, total=False):
    type: Literal["sft", "dpo", "ipo", "simpo", "orpo", "kto"] | None
    beta: float | None
    gamma: float | None
    labelSmoothing: float | None
    sftWeight: float | None
    desirableWeight: float | None
    undesirableWeight: float | None


class Lora(TypedDict, total=False):
    rank: int | None
    alpha: int | None
    dropout: float | None
    targets: list[str] | None
    experts: bool | None
    rslora: bool | None
    dora: bool | None
    rankPattern: dict[str, int] | None
    alphaPattern: dict[str, int] | None
    modulesToSave: list[str] | None
    bias: Literal["none", "loraOnly", "all"] | None
    initFrom: str | None


class GraphPrefix(TypedDict, total=False):
    embeddings: str | None
    validationEmbeddings: str | None
    idColumn: int | str | None
    initFrom: str | None


class DataSourcesColumns(TypedDict, total=False):
    prompt: int | str | None
    input: int | str | None
    completion: int | str | None
    system: int | str | None
    messages: int | str | None
    tools: int | str | None
    text: int | str | None
    chosen: int | str | None
    rejected: int | str | None
    label: int | str | None


class DataSources(TypedDict, total=False):
    uri: str | None
    name: str | None
    repeat: float | None
    format: Literal["auto", "messages", "sharegpt", "alpaca", "promptCompletion", "text"] | None
    columns: DataSourcesColumns | None
    systemPrompt: str | None


class DataColumns(TypedDict, total=False):
    prompt: int | str | None
    input: int | str | None
    completion: int | str | None
    system: int | str | None
    messages: int | str | None
    tools: int | str | None
    text: int | str | None
    chosen: int | str | None
    rejected: int | str | None
    label: int | str | None


class Data(TypedDict, total=False):
    train: list[str] | None
    sources: list[DataSources] | None
    validation: list[str] | None
    validationFraction: float | None
    test: list[str] | None
    format: Literal["auto", "messages", "sharegpt", "alpaca", "promptCompletion", "text"] | None
    columns: DataColumns | None
    systemPrompt: str | None
    chatTemplate: str | None
    templateArguments: dict[str, Any] | None
    lossOn: Literal["assistant", "lastAssistant", "all"] | None
    maxLength: int | None
    overlong: Literal["truncate", "drop", "fail"] | None
    onBadRow: Literal["fail", "skip"] | None
    packing: bool | None
    shuffle: bool | None


class Training(TypedDict, total=False):
    epochs: float | None
    maxSteps: int | None
    globalBatchSize: int | None
    microBatchTokens: int | None
    learningRate: float | None
    schedule: Literal["cosine", "linear", "constant"] | None
    warmupRatio: float | None
    warmupSteps: int | None
    weightDecay: float | None
    maxGradNorm: float | None
    gradientCheckpointing: bool | None
    kernels: Literal["auto", "none", "liger"] | None
    seed: int | None
    reportTo: list[Literal["tensorboard", "mlflow", "wandb"]] | None


class EvaluationEarlyStopping(TypedDict, total=False):
    patience: int | None
    minDelta: float | None


class EvaluationGraders(TypedDict, total=False):
    type: Literal["exact", "number", "json", "toolCall", "regex", "python"] | None
    name: str | None
    ignoreCase: bool | None
    tolerance: float | None
    schema: dict[str, Any] | None
    pattern: str | None
    code: str | None
    timeoutSeconds: int | None


class EvaluationGate(TypedDict, total=False):
    metric: str | None
    atLeast: float | None
    atMost: float | None
    overBase: float | None


class Evaluation(TypedDict, total=False):
    perEpoch: int | None
    everySteps: int | None
    keepBest: bool | None
    exactMatch: bool | None
    earlyStopping: EvaluationEarlyStopping | None
    graders: list[EvaluationGraders] | None
    maxNewTokens: int | None
    gate: list[EvaluationGate] | None


class Checkpoint(TypedDict, total=False):
    everySeconds: int | None
    everySteps: int | None
    perEpoch: int | None
    keep: int | None
    export: Literal["every", "final"] | None
    resumeFrom: str | None


class ParallelDeepspeed(TypedDict, total=False):
    stage: Literal[1, 2, 3] | None
    offloadOptimizer: bool | None
    offloadParams: bool | None
    config: dict[str, Any] | None


class Parallel(TypedDict, total=False):
    nodes: int | None
    processesPerNode: int | None
    strategy: Literal["ddp", "deepspeed", "fsdp"] | None
    hybridShard: bool | None
    deepspeed: ParallelDeepspeed | None
    expertParallel: int | None
    contextParallel: int | None
    expertsOnCpu: bool | None


class OutputGguf(TypedDict, total=False):
    quantization: Literal["f16", "q8_0"] | None


OutputPublish = TypedDict("OutputPublish", {
    "uri": str | None,
    "from": Literal["final", "merged", "gguf"] | None,
    "secretName": str | None,
    "baseImage": str | None,
    "plainHttp": bool | None,
}, total=False)


class Output(TypedDict, total=False):
    uri: str | None
    merged: bool | None
    gguf: OutputGguf | None
    overwrite: bool | None
    publish: list[OutputPublish] | None


class Storage(TypedDict, total=False):
    endpoint: str | None
    region: str | None
    secretName: str | None
    azureAccount: str | None
    pathStyle: bool | None
    caBundle: str | None
    serverSideEncryption: Literal["AES256", "aws:kms", "aws:kms:dsse"] | None
    kmsKeyId: str | None


class Resources(TypedDict, total=False):
    requests: dict[str, int | str] | None
    limits: dict[str, int | str] | None


class ExportPod(TypedDict, total=False):
    when: Literal["auto", "always", "never"] | None
    queue: str | None
    template: dict[str, Any] | None


class Run(TypedDict, total=False):
    backoffLimit: int | None
    gracePeriodSeconds: int | None
    suspend: bool | None
    stallTimeoutSeconds: int | None
    progressDeadlineSeconds: int | None
    maxRestartsWithoutProgress: int | None
    activeDeadlineSeconds: int | None
    ttlSecondsAfterFinished: int | None


class Spec(TypedDict, total=False):
    model: Model | None
    method: Literal["lora", "full"] | None
    objective: Objective | None
    lora: Lora | None
    graphPrefix: GraphPrefix | None
    data: Data | None
    training: Training | None
    evaluation: Evaluation | None
    checkpoint: Checkpoint | None
    parallel: Parallel | None
    output: Output | None
    storage: Storage | None
    resources: Resources | None
    podTemplate: dict[str, Any] | None
    exportPod: ExportPod | None
    run: Run | None
