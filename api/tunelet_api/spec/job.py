"""The whole job manifest, and the rules that span its sections."""

import json
from typing import Annotated, Any, Final, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from tunelet_api import volumes
from tunelet_api.placement import ExportPodChoice
from tunelet_api.schema import Rule, Section
from tunelet_api.spec.checkpoint import Checkpoint
from tunelet_api.spec.combinations import CONFLICTS
from tunelet_api.spec.data import Data, names_column_cel
from tunelet_api.spec.deepspeed_config import users_part
from tunelet_api.spec.evaluation import Evaluation
from tunelet_api.spec.evaluation_rules import EVALUATION_RULES
from tunelet_api.spec.export_pod import ExportPod
from tunelet_api.spec.grader import WITHOUT_SETTINGS, Grader
from tunelet_api.spec.graph_prefix import GraphPrefix
from tunelet_api.spec.lora import Lora
from tunelet_api.spec.model import Model
from tunelet_api.spec.objective import PAIRED, PREFERENCE, WITH_REFERENCE, Objective, ObjectiveType, is_type_cel
from tunelet_api.spec.output import Output
from tunelet_api.spec.parallel import Parallel
from tunelet_api.spec.resources import Resources
from tunelet_api.spec.run import Run
from tunelet_api.spec.storage import Storage
from tunelet_api.spec.training import Training
from tunelet_api.spec.values import BUCKETS, STORES, FreeForm, Name, has_scheme_cel

GROUP: Final = "tunelet.dev"
VERSION: Final = "v1alpha1"
KIND: Final = "FineTuneJob"
PLURAL: Final = "finetunejobs"


def _is_default_cel(name: str, section: type[Section]) -> str:
    """Returns the CEL test that a section was left out. The API server fills in defaults, so it compares with those."""
    tests = []
    for field, default in section().model_dump(mode="json").items():
        path = f"self.{name}.{field}"
        if default is None:
            tests.append(f"!has({path})")
        elif default in ([], {}):
            tests.append(f"size({path}) == 0")
        else:
            tests.append(f"{path} == {json.dumps(default)}")
    return " && ".join(tests)


def _columns_need(fields: tuple[str, ...], types: tuple[str, ...]) -> Rule:
    """Returns the rule that these columns are named only under an objective of `types`."""
    return Rule(
        f"{is_type_cel(types)} || !{names_column_cel(fields)}",
        lambda spec: spec.objective_type in types or not spec.data.names_column(fields),
        f"columns.{' or .'.join(fields)} needs objective.type {', '.join(types)}",
    )


def _columns_exclude(field: str, types: tuple[str, ...], instead: str) -> Rule:
    """Returns the rule that this column is not named under an objective of `types`."""
    return Rule(
        f"!{is_type_cel(types)} || !{names_column_cel((field,))}",
        lambda spec: spec.objective_type not in types or not spec.data.names_column((field,)),
        f"objective.type {', '.join(types)} has no columns.{field}; name {instead}",
    )


def _is_unset_or_in(uri: str, schemes: tuple[str, ...]) -> bool:
    return not uri or uri.startswith(schemes)


class Spec(Section):
    """The `spec` of a FineTuneJob."""

    model: Model
    """The base model."""
    method: Literal["lora", "full"] = "lora"
    """What is trained: an adapter, or every weight."""
    objective: Objective | None = None
    """What is learned from the data: its answers, or a preference between answers. Default: `type: sft`."""
    lora: Lora = Lora()
    """The LoRA adapter: its rank, scale and target modules."""
    graph_prefix: GraphPrefix | None = None
    """Put a trained projection of each row's graph embedding before its example, as one soft token."""
    data: Data
    """The examples, and how they are tokenized."""
    training: Training = Training()
    """Length, batch size and optimizer."""
    evaluation: Evaluation = Evaluation()
    """When and how the validation data is scored."""
    checkpoint: Checkpoint = Checkpoint()
    """When checkpoints are saved. A job that stops or finishes always saves one."""
    parallel: Parallel = Parallel()
    """The layout: nodes and the parallelism strategy. It changes the speed, not the result."""
    output: Output = Output()
    """Where the results go."""
    storage: Storage = Storage()
    """How `s3://`, `gs://` and `az://` are reached."""
    resources: Resources = Resources()
    """Resources of each pod's trainer container."""
    pod_template: FreeForm = {}
    """`metadata` and `spec` to merge over the pods, lists by name. The containers are `stage`, `sidecar` and
    `trainer`; the work directory is the volume `work`."""
    export_pod: ExportPod | None = None
    """The pod without GPUs that converts a large result, so that the GPUs are freed when training ends."""
    run: Run = Run()
    """Stopping and restarting."""

    rules = (
        Rule(
            f"self.method == 'lora' || {_is_default_cel('lora', Lora)}",
            lambda spec: spec.method == "lora" or spec.lora == Lora(),
            "method: full has no adapter; remove lora, or use method: lora",
        ),
        *EVALUATION_RULES,
        Rule(
            "size(self.data.validation) > 0 || !has(self.graphPrefix) || !has(self.graphPrefix.validationEmbeddings)",
            lambda spec: spec.data.validation or not (spec.graph_prefix and spec.graph_prefix.validation_embeddings),
            "graphPrefix.validationEmbeddings needs data.validation",
        ),
        _columns_need(("chosen", "rejected"), PREFERENCE),
        _columns_need(("label",), ("kto",)),
        _columns_exclude("completion", PAIRED, "chosen and rejected"),
        _columns_exclude("text", PREFERENCE, "the prompt and the answers"),
        Rule(
            "!has(self.storage.serverSideEncryption) || !has(self.output.uri) || self.output.uri.startsWith('s3://')",
            lambda spec: spec.storage.server_side_encryption is None or _is_unset_or_in(spec.output.uri, ("s3://",)),
            "storage.serverSideEncryption applies only to an output in s3://",
        ),
        Rule(
            "!has(self.output.publish) || size(self.output.publish) == 0 || !has(self.exportPod) || "
            "!has(self.exportPod.when) || self.exportPod.when != 'never'",
            lambda spec: not (spec.output.publish and spec.export_pod and spec.export_pod.when == "never"),
            "output.publish is pushed by the export pod; remove exportPod.when: never",
        ),
        *(conflict.rule for conflict in CONFLICTS),
    )

    @model_validator(mode="after")
    def _check_deepspeed_config(self) -> Self:
        """Not a rule of the CRD, as CEL cannot see into a free-form field. The operator fails such a job at once."""
        users_part(self)
        return self

    @model_validator(mode="after")
    def _check_claim_uris(self) -> Self:
        list(volumes.uses(self))
        return self

    @model_validator(mode="after")
    def _check_endpoint(self) -> Self:
        """Not a rule of the CRD, where it would cost too much. One cloud's token must not go to another's server."""
        if self.storage.endpoint and len(self.bucket_schemes) > 1:
            variables = "AWS_ENDPOINT_URL, GOOGLE_BASE_URL or AZURE_STORAGE_ENDPOINT"
            schemes = " and ".join(self.bucket_schemes)
            raise ValueError(f"storage.endpoint cannot serve {schemes} at once; put {variables} beside the credentials")
        return self

    @property
    def input_uris(self) -> list[str]:
        """The URIs of all that the job reads, except for the model."""
        prefix = self.graph_prefix
        graph = (prefix.embeddings, prefix.validation_embeddings, prefix.init_from) if prefix else ()
        data = (*self.data.train_uris, *self.data.validation, *(self.data.test or ()))
        uris = (*data, *graph, self.lora.init_from, self.checkpoint.resume_from)
        return [uri for uri in uris if uri]

    @property
    def bucket_schemes(self) -> list[str]:
        """The schemes of the object stores that the job uses."""
        uris = (self.model.uri, *self.input_uris, self.output.uri)
        return [scheme for scheme in BUCKETS if any(uri.startswith(scheme) for uri in uris)]

    @property
    def objective_type(self) -> ObjectiveType:
        """`objective.type`, or its default."""
        return self.objective.type if self.objective else "sft"

    @property
    def needs_reference(self) -> bool:
        """Whether the objective compares the model with the one that the job began with."""
        return self.objective_type in WITH_REFERENCE

    @property
    def graders(self) -> list[Grader]:
        """`evaluation.graders`, and those that the gate or `data.test` imply. Without any, no answer is generated."""
        graders = list(self.evaluation.graders or ())
        gated = {threshold.metric for threshold in self.evaluation.gate or ()}
        unlisted = gated - {grader.metric for grader in graders}
        graders += [Grader(type=name) for name in WITHOUT_SETTINGS if name in unlisted]
        return [Grader(type="exact")] if self.data.test and not graders else graders

    @property
    def resolved_learning_rate(self) -> float:
        """`training.learningRate`, or the default for the method and the objective."""
        if self.objective_type != "sft":
            return self.training.learning_rate or (1e-6 if self.method == "full" else 2e-5)
        return self.training.learning_rate or (2e-5 if self.method == "full" else 2e-4)

    @property
    def export_pod_choice(self) -> ExportPodChoice:
        """`exportPod.when`, or its default. Only the export pod pushes, so that no GPU waits for a registry."""
        if self.output.publish:
            return "always"
        return (self.export_pod.when if self.export_pod else None) or "auto"

    @property
    def loads_by_layer(self) -> bool:
        """Whether the model is loaded layer by layer, because its weights are sharded, moved, quantized or upcast."""
        is_distributed = self.parallel.divides_weights or self.parallel.experts_on_cpu
        return is_distributed or self.model.quantization is not None or self.method == "full"

    def resolved(self) -> Self:
        """Returns a copy with the defaults that the CRD cannot express, because they depend on other fields."""
        spec = self.plain()
        spec["training"]["learningRate"] = self.resolved_learning_rate
        if self.training.warmup_steps is None:
            spec["training"].setdefault("warmupRatio", 0.03)
        if self.checkpoint.every_steps is None and self.checkpoint.per_epoch is None:
            spec["checkpoint"].setdefault("everySeconds", 300)
        if self.data.is_validated and self.evaluation.every_steps is None:
            spec["evaluation"].setdefault("perEpoch", 4)
        if self.data.on_bad_row == "fail":  # Spelling out the default must not change the job's identity.
            del spec["data"]["onBadRow"]
        spec["objective"] = self.objective.with_defaults() if self.objective and self.objective.type != "sft" else None
        if self.parallel.zero_stage:
            spec["parallel"].setdefault("deepspeed", {})
        quantization = spec["model"].get("quantization")
        if quantization and quantization["bits"] == 4:
            spec["model"]["quantization"] = {"type": "nf4", "doubleQuant": True, "storageDtype": "uint8"} | quantization
        return self.model_validate(spec)


_IS_ABSOLUTE_CEL = "{0}.contains('://') || {0}.startsWith('/')"
_MUST_BE_ABSOLUTE = "must begin with hf://, s3://, gs://, az://, pvc:// or, for a path in the pod, /"


def _is_absolute(uri: str) -> bool:
    return "://" in uri or uri.startswith("/")


def _absolute(*paths: str, lists: tuple[str, ...] = ()) -> Rule:
    """Returns the rule that these fields are URIs or absolute paths. A pod has no job manifest to be relative to."""

    def uris(spec: Spec, path: str) -> list[str]:
        section, name = path.split(".")
        value = spec.plain().get(section, {}).get(name, [])
        return [value] if isinstance(value, str) else value

    def cel(path: str) -> str:
        if path in lists:
            return f"self.{path}.all(uri, {_IS_ABSOLUTE_CEL.format('uri')})"
        section = path.split(".")[0]
        return f"(!has(self.{section}) || !has(self.{path}) || {_IS_ABSOLUTE_CEL.format(f'self.{path}')})"

    named = (*paths, *lists)
    return Rule(
        " && ".join(map(cel, named)),
        lambda spec: all(_is_absolute(uri) for path in named for uri in uris(spec, path)),
        f"on a cluster {' and '.join(named)} {_MUST_BE_ABSOLUTE}",
    )


CLUSTER_RULES = (
    Rule(
        f"!has(self.output.uri) || {has_scheme_cel('self.output.uri', STORES)}",
        lambda spec: _is_unset_or_in(spec.output.uri, STORES),
        "on a cluster output.uri must be s3://, gs://, az:// or pvc://, as a pod's own disk goes with the pod",
    ),
    _absolute("model.uri", lists=("data.train",)),
    _absolute(lists=("data.validation",)),
    Rule(
        f"!has(self.data.test) || self.data.test.all(uri, {_IS_ABSOLUTE_CEL.format('uri')})",
        lambda spec: all(map(_is_absolute, spec.data.test or ())),
        f"on a cluster data.test {_MUST_BE_ABSOLUTE}",
    ),
    Rule(
        f"!has(self.data.sources) || self.data.sources.all(source, {_IS_ABSOLUTE_CEL.format('source.uri')})",
        lambda spec: all(_is_absolute(source.uri) for source in spec.data.sources or ()),
        f"on a cluster each uri of data.sources {_MUST_BE_ABSOLUTE}",
    ),
    *(_absolute(path) for path in ("lora.initFrom", "model.cache", "checkpoint.resumeFrom")),
    *(_absolute(f"graphPrefix.{name}") for name in ("embeddings", "validationEmbeddings", "initFrom")),
)
"""The rules that the CRD has and `tunelet run` does not."""


class Metadata(Section):
    """The part of Kubernetes' object metadata that a job's programs use."""

    model_config = ConfigDict(extra="ignore")
    name: Annotated[Name, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$")]


class FineTuneJob(Section):
    """A job manifest."""

    api_version: Literal["tunelet.dev/v1alpha1"]
    kind: Literal["FineTuneJob"]
    metadata: Metadata
    spec: Spec
    status: Any = Field(None, exclude=True)

    def for_record(self) -> dict[str, Any]:
        """Returns the job as exports record it, without pod templates and `caBundle`, which may contain secrets."""
        spec = self.spec.resolved().plain()
        del spec["podTemplate"]
        spec.pop("exportPod", None)
        spec["storage"].pop("caBundle", None)
        return self.plain() | {"spec": spec}

    def for_pods(self) -> dict[str, Any]:
        """Returns the job as the pods read it, without defaults and without the fields that only the operator uses.

        A job keeps its image when the operator is upgraded, and an older image would reject a new field.
        """
        operator_run_fields = Run.model_fields.keys() - {"backoff_limit", "grace_period_seconds"}
        operator_only: Any = {"pod_template": True, "export_pod": True, "run": operator_run_fields}
        spec = self.spec.resolved().model_dump(mode="json", exclude_defaults=True, exclude=operator_only)
        return self.plain() | {"spec": spec}
