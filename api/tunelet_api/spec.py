"""The FineTuneJob. The CRD and the spec reference are generated from these models."""

from typing import Annotated, Any, Final, Literal, Self

from pydantic import ConfigDict, Field, WithJsonSchema

from tunelet_api.schema import Rule, Section

GROUP: Final = "tunelet.dev"
VERSION: Final = "v1alpha1"
KIND: Final = "FineTuneJob"
PLURAL: Final = "finetunejobs"

_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_INT32 = 2**31 - 1

# The API server accepts a CEL rule only over values of bounded size.
Name = Annotated[str, Field(min_length=1, max_length=253)]
Uri = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=1, le=_INT32)]
Whole = Annotated[int, Field(ge=0, le=_INT32)]
Column = Annotated[Whole | Name, WithJsonSchema({"x-kubernetes-int-or-string": True})]
Quantities = dict[str, Annotated[str | int | float, WithJsonSchema(_ANYTHING)]]


def _readable(uri: str) -> bool:
    return "://" not in uri or uri.startswith(("hf://", "s3://"))


def _readable_cel(name: str) -> str:
    return f"!{name}.contains('://') || {name}.startsWith('hf://') || {name}.startsWith('s3://')"


def _at_most_one(*fields: str) -> Rule:
    return Rule(
        f"[{', '.join(f'has(self.{field})' for field in fields)}].filter(set, set).size() <= 1",
        lambda section: len(section.plain().keys() & set(fields)) <= 1,
        f"set at most one of {', '.join(fields)}",
    )


class SecretKey(Section):
    name: Name
    """Name of a Secret in the job's namespace."""
    key: Name
    """Key within that Secret."""


class Model(Section):
    uri: Uri
    """A causal language model with safetensors weights: `hf://owner/name`, `s3://bucket/prefix` or a directory."""
    revision: Name = "main"
    """Branch, tag or commit of an `hf://` model. It is resolved once, then pinned for every restart."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Type of the frozen weights; the adapter is always float32. `auto` is bfloat16 on a GPU that has it, else
    float32."""
    token_secret: SecretKey | None = None
    """Hugging Face token, for a gated or private repository. `tunelet run` uses your own login instead."""

    rules = (
        Rule(_readable_cel("self.uri"), lambda model: _readable(model.uri), "uri must be hf://, s3:// or a path"),
        Rule(
            "self.revision == 'main' || self.uri.startsWith('hf://')",
            lambda model: model.revision == "main" or model.uri.startswith("hf://"),
            "revision applies only to an hf:// model",
        ),
    )


class Lora(Section):
    rank: Count = 8
    """Rank of the update matrices."""
    alpha: Count = 32
    """The update is scaled by alpha / rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input. Above 0, the result depends on the node count and on packing."""
    targets: list[Name] = Field(["all-linear"], min_length=1, max_length=256)
    """Linear layers to adapt, by the end of their name, such as `q_proj`. `all-linear` is all but the output head,
    routers and routed experts. A name that matches nothing is a warning; no match at all fails the job."""


class Columns(Section):
    prompt: Column | None = None
    """Column of the user's text. Default: `prompt`."""
    completion: Column | None = None
    """Column of the answer to learn. Default: `completion`."""
    system: Column | None = None
    """Column of a row's own system prompt. Default: `system`, where there is one."""
    messages: Column | None = None
    """Column of the conversation, a list of `role` and `content`. Default: `messages`."""

    rules = (
        Rule(
            "!has(self.messages) || !(has(self.prompt) || has(self.completion))",
            lambda columns: columns.messages is None or (columns.prompt is None and columns.completion is None),
            "name either messages, or prompt and completion",
        ),
    )


class Data(Section):
    train: list[Uri] = Field(min_length=1, max_length=256)
    """Files, or folders of files, in CSV, TSV, JSONL or JSON: `s3://bucket/key`, `hf://datasets/owner/name/path` or a
    path."""
    format: Literal["auto", "messages", "promptCompletion"] = "auto"
    """Shape of a row. `auto` tells it from the row's columns."""
    columns: Columns = Columns()
    """Which column holds what: names or, for a table without a header, numbers from 0."""
    system_prompt: Annotated[str, Field(max_length=32768)] | None = None
    """System message for the rows that have none."""
    loss_on: Literal["assistant", "lastAssistant", "all"] = "assistant"
    """Which tokens are trained: every assistant turn, the last one, or the whole text."""
    max_length: int = Field(2048, ge=2, le=_INT32)
    """Most tokens in one example."""
    overlong: Literal["truncate", "drop", "fail"] = "truncate"
    """What happens to a longer example. Truncated and dropped rows are counted in `status.data`."""
    packing: bool = True
    """Join examples into micro-batches without padding. It changes the speed, not the result."""
    shuffle: bool = True
    """Visit the examples in a new seeded order each epoch, instead of file order."""

    rules = (
        Rule(
            f"self.train.all(uri, {_readable_cel('uri')})",
            lambda data: all(map(_readable, data.train)),
            "each of train must be hf://, s3:// or a path",
        ),
        Rule(
            "self.format != 'messages' || !(has(self.columns.prompt) || has(self.columns.completion))",
            lambda data: data.format != "messages" or (data.columns.prompt is None and data.columns.completion is None),
            "format messages has no prompt or completion column",
        ),
        Rule(
            "self.format != 'promptCompletion' || !has(self.columns.messages)",
            lambda data: data.format != "promptCompletion" or data.columns.messages is None,
            "format promptCompletion has no messages column",
        ),
    )


class Training(Section):
    epochs: float = Field(1.0, gt=0, le=_INT32)
    """Passes over the data; a fraction is allowed."""
    max_steps: Count | None = None
    """Optimizer steps to train. It wins over `epochs`."""
    global_batch_size: Count = 32
    """Examples per optimizer step, over all processes."""
    micro_batch_tokens: Count | None = None
    """Most tokens in one forward pass; a longer example goes alone. Lower it to save memory: the result stays the
    same. Default: 4096 on a GPU, 512 on a CPU."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """Peak learning rate of AdamW. Default: 0.0002."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """Share of the steps over which the learning rate rises. Default: 0.03."""
    warmup_steps: Whole | None = None
    """The warm-up as a number of steps, instead of `warmupRatio`."""
    weight_decay: float = Field(0.0, ge=0)
    """Weight decay of AdamW."""
    max_grad_norm: float = Field(1.0, ge=0)
    """The gradient is clipped to this global norm; 0 turns clipping off."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass: less memory, more time, the same result."""
    seed: Whole = 0
    """Decides the order of the examples and the adapter's first values."""

    rules = (_at_most_one("warmupRatio", "warmupSteps"),)


class Checkpoint(Section):
    every_seconds: Count | None = None
    """Seconds of training between checkpoints. Default: 300."""
    every_steps: Count | None = None
    """Steps between checkpoints, instead of `everySeconds`."""
    per_epoch: Count | None = None
    """Checkpoints per epoch, instead of `everySeconds`."""
    keep: Count = 3
    """How many of the newest checkpoints are kept, each with its export."""
    export: Literal["every", "final"] = "every"
    """Convert every checkpoint to an adapter under `exports/`, or write `final/` alone."""

    rules = (_at_most_one("everySeconds", "everySteps", "perEpoch"),)


class Parallel(Section):
    nodes: int = Field(1, ge=1, le=1024)
    """Pods that train together."""
    processes_per_node: Count | None = None
    """Training processes in each pod. Default: one for each of its GPUs, else 1."""
    strategy: Literal["ddp"] = "ddp"
    """How the work is shared. With `ddp` each process holds the whole model."""


class Output(Section):
    uri: Uri
    """Where checkpoints, exports and `final/` go: `s3://bucket/prefix` or, with `tunelet run`, also a directory."""
    overwrite: bool = False
    """Delete the checkpoints and results that a job with other settings or other data left there. The job's own are
    always resumed."""

    rules = (
        Rule(
            "!self.uri.contains('://') || self.uri.startsWith('s3://')",
            lambda output: "://" not in output.uri or output.uri.startswith("s3://"),
            "uri must be s3:// or a path",
        ),
    )


class Storage(Section):
    endpoint: Annotated[str, Field(max_length=1024, pattern=r"^https?://[^@\s]+$")] | None = None
    """URL of an S3-compatible store, without credentials. Default: AWS."""
    region: Name | None = None
    """Region of the buckets."""
    secret_name: Name | None = None
    """Secret with `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`; the trainer container never sees it. Without it,
    and with `tunelet run`, boto3 finds the credentials."""
    path_style: bool | None = None
    """Put the bucket in the URL's path instead of its host name. Default: true when `endpoint` is set."""


class Resources(Section):
    requests: Quantities = {}
    """What the pod is scheduled by. Default: 500m of CPU and 2Gi of memory, or the limits."""
    limits: Quantities = {}
    """Upper bounds, and GPUs as `nvidia.com/gpu`. The thread count follows the CPU limit, else the request."""


class Run(Section):
    backoff_limit: Whole = 3
    """Retries after a crash. Evictions use none, and an error in the job's own input is never retried."""
    grace_period_seconds: Count = 110
    """Time that a stopped pod has to finish its step and store a checkpoint. Spot nodes give 120."""


class Spec(Section):
    model: Model
    """The base model."""
    method: Literal["lora"] = "lora"
    """What is trained."""
    lora: Lora = Lora()
    """Shape of the adapter."""
    data: Data
    """The examples, and how they become tokens."""
    training: Training = Training()
    """Length, batch size and optimizer."""
    checkpoint: Checkpoint = Checkpoint()
    """When progress is stored. A stopped or finished job always stores it."""
    parallel: Parallel = Parallel()
    """The layout. It changes the speed, not the result."""
    output: Output
    """Where the results go."""
    storage: Storage = Storage()
    """How `s3://` is reached."""
    resources: Resources = Resources()
    """Resources of each pod's trainer container."""
    pod_template: Annotated[dict[str, Any], WithJsonSchema({"type": "object", **_ANYTHING})] = {}
    """`metadata` and `spec` to merge over the pods, lists by name. The containers are `stage`, `sidecar` and
    `trainer`; the work directory is the volume `work`."""
    run: Run = Run()
    """Stopping and restarting."""

    def resolved(self) -> Self:
        """With the defaults that the CRD cannot hold, because they stand back for an alternative."""
        spec = self.plain()
        spec["training"].setdefault("learningRate", 2e-4)
        if self.training.warmup_steps is None:
            spec["training"].setdefault("warmupRatio", 0.03)
        if self.checkpoint.every_steps is None and self.checkpoint.per_epoch is None:
            spec["checkpoint"].setdefault("everySeconds", 300)
        return self.model_validate(spec)


CLUSTER_RULES = (
    Rule(
        "self.output.uri.startsWith('s3://')",
        lambda spec: spec.output.uri.startswith("s3://"),
        "on a cluster output.uri must be s3://, as a pod's own disk goes with the pod",
    ),
    Rule(
        "[[self.model.uri], self.data.train].all(uris, uris.all(uri, uri.contains('://') || uri.startsWith('/')))",
        lambda spec: all("://" in uri or uri.startswith("/") for uri in (spec.model.uri, *spec.data.train)),
        "on a cluster model.uri and data.train must begin with hf://, s3:// or, for a path in the pod, /",
    ),
)


class Metadata(Section):
    model_config = ConfigDict(extra="ignore")
    name: Annotated[Name, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$")]


class FineTuneJob(Section):
    api_version: Literal["tunelet.dev/v1alpha1"]
    kind: Literal["FineTuneJob"]
    metadata: Metadata
    spec: Spec
    status: Any = Field(None, exclude=True)

    def for_pods(self) -> dict[str, Any]:
        """What pods are told and exports record. `podTemplate` stays out, as it may hold a secret."""
        spec = self.spec.resolved().plain()
        del spec["podTemplate"]
        return self.plain() | {"spec": spec}
