"""The formats under `output.uri`. Users keep these for years: raise `FORMAT_VERSION` only with a migration."""

import re
from collections.abc import Iterable
from datetime import date
from pathlib import PurePosixPath
from typing import Annotated, Any, Final, Literal

from pydantic import AfterValidator, ConfigDict, Field

from tunelet_api.schema import Record
from tunelet_api.spec import RopeScaling

FORMAT_VERSION: Final = 1

CHECKPOINT_INDEX: Final = ".metadata"
CLAIM: Final = "claim.json"
MANIFEST: Final = "manifest.json"
METRICS: Final = "metrics.jsonl"
JOB_FILE: Final = "job.yaml"
ADAPTER_CONFIG: Final = "adapter_config.json"
ADAPTER_WEIGHTS: Final = "adapter_model.safetensors"
PROJECTION_FILE: Final = "graph_prefix.safetensors"
TRAINED_ON: Final = "trained_on.json"
REFERENCE: Final = "reference.safetensors"
BASELINE: Final = "baseline.json"
SCORED_WITH: Final = "scored_with.json"
SCORES_FILE: Final = "scores.json"
PREDICTIONS: Final = "predictions.jsonl"
CHECKPOINTS: Final = "checkpoints"
EXPORTS: Final = "exports"
PREPARED: Final = "prepared"
PREPARED_RECORD: Final = "dataset.json"
RECEIPTS: Final = "receipts"
INTENTS: Final = f"{RECEIPTS}/intents"
FINAL: Final = "final"
SCORES: Final = "scores"
REJECTED: Final = "rejected"
MERGED: Final = "merged"
GGUF: Final = "gguf"
GGUF_MODEL: Final = "model.gguf"
MODELFILE: Final = "Modelfile"
PREVIOUS: Final = "previous"
STACKS: Final = "stacks"
TENSORBOARD: Final = "tensorboard"

# Patterns for the names that a job may write in each kind of folder.
_IN_BOTH = (MANIFEST, METRICS, ADAPTER_CONFIG, TRAINED_ON, "config.json", "generation_config.json")
_CHECKPOINT_FILES = (*_IN_BOTH, REFERENCE, BASELINE, CHECKPOINT_INDEX, "__*.distcp")
_SCORE_FILES = (MANIFEST, SCORES_FILE, PREDICTIONS, SCORED_WITH)
_EXPORT_FILES = (
    *(*_IN_BOTH, JOB_FILE, "README.md", "loss.svg", ADAPTER_WEIGHTS, PROJECTION_FILE, "model*.safetensors*"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("*processor_config.json", SCORES_FILE, PREDICTIONS, SCORED_WITH),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken", "additional_chat_templates/*.jinja"),
)


def has_a_jobs_name(key: str) -> bool:
    """Tells whether a job may write a checkpoint's, an export's or a bookkeeping file at this key of its output."""
    patterns = (
        *(CLAIM, f"{RECEIPTS}/step-*/*.json", f"{INTENTS}/*/*.json", f"{INTENTS}/*/step-*/*.json"),
        *(f"{CHECKPOINTS}/step-*/{name}" for name in _CHECKPOINT_FILES),
        *(f"{folder}/{name}" for folder in (f"{EXPORTS}/step-*", FINAL, MERGED) for name in _EXPORT_FILES),
        *(f"{folder}/{name}" for folder in (SCORES, REJECTED) for name in _SCORE_FILES),
    )
    if re.match(rf"({INTENTS}/)?{PREPARED}/[0-9a-f]{{64}}/", key):
        return True
    return any(PurePosixPath("/", key).match(f"/{pattern}") for pattern in patterns)


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"step-([0-9]{8,})", name)
    return int(match[1]) if match else None


def step_folder(kind: str, step: int) -> str:
    return f"{kind}/{step_name(step)}"


def inside_folder(name: str) -> str:
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{name!r} leads out of its folder")
    return name


class StoredFile(Record):
    size: int
    sha256: str
    # Only a checkpoint's shards have these, and not in every output of format 1.
    chunk_size: int | None = None
    chunk_crc32: str | None = None
    """The CRC-32 of each chunk, as 8 hex digits, so that a range can be verified alone."""

    def matches(self, other: "StoredFile | None") -> bool:
        """Returns whether both describe the same bytes."""
        return other is not None and (self.size, self.sha256) == (other.size, other.sha256)


Files = dict[Annotated[str, AfterValidator(inside_folder)], StoredFile]


class Provenance(Record):
    """What a run was made from. Whatever resumes it must be made from the same."""

    identity: str
    settings: dict[str, Any]
    """What `identity` is the hash of, so that a refusal can name the difference."""
    model_revision: str | None = None
    data_digest: str
    started_on: date
    """Some chat templates print today's date. They are given this one in every attempt."""
    # Not every output of format 1 has the fields below.
    model_files: dict[str, str] | None = None
    """The SHA-256 of each file of the model's configuration, tokenizer and chat template."""
    model_fingerprint: str | None = None
    model_version: str | None = None
    """Of a model in a bucket, a hash of its files' ETags. While it holds, the weights need not be read again."""
    train_files: int | None = None
    """How many of the files behind `data_digest` are trained on. The validation files follow them."""
    data_revisions: dict[str, str] | None = None
    """The commit of each `hf://` repository among the inputs, by `owner/name@revision`."""
    extended_after: list[int] | None = None
    """The steps after which the length of training was raised. Those before had another learning rate schedule."""

    def run(self) -> dict[str, Any]:
        """Returns the fields that every release writes, which tell one run from another."""
        fields = {"identity", "settings", "model_revision", "data_digest", "started_on"}
        return self.model_dump(mode="json", exclude_none=True, include=fields)

    def is_same_run(self, other: "Provenance | None") -> bool:
        return other is not None and self.run() == other.run()

    def has_data(self, digest: str, train_files: int | None) -> bool:
        is_split_alike = self.train_files is None or train_files is None or self.train_files == train_files
        return self.data_digest == digest and is_split_alike


class Manifest(Record):
    """Written last: a folder counts only once it has one."""

    format_version: int = FORMAT_VERSION
    step: int
    files: Files
    provenance: Provenance
    options: dict[str, Any] | None = None
    """The settings of an output format that the folder was converted with, such as GGUF's quantization."""


class TrainedOn(Record):
    """What a checkpoint or an adapter was trained on. Not every output of format 1 has this file."""

    name: str
    """On the Hub, else its URI or its absolute path."""
    dtype: Literal["float32", "bfloat16", "float16"]
    """Of the frozen weights, with `auto` resolved."""
    fingerprint: str | None = None
    """Of those weights, under an adapter."""
    rope_scaling: RopeScaling | None = None
    """The job's `model.ropeScaling`."""


class Baseline(Record):
    """How the model did at step 0. Each checkpoint of a job with validation data or graders carries it along."""

    metrics: dict[str, float] = {}
    """On the validation data, by their names in metrics.jsonl."""
    answers: list[str] = []
    cut_answers: int = 0
    """How many of them reached the limit of new tokens."""
    prompts_digest: str | None = None
    """Of what `answers` were generated from."""


class ScoredWith(Record):
    """What the files in `scores/` were made from."""

    step: int
    settings: str
    """A digest of the graders and their settings."""
    rows: str
    """A digest of the prompts and the references."""
    test_files: str | None = None
    """A digest of the files of `data.test`, which a pod can check without tokenizing."""


class Receipt(Record):
    """One pod's word that its part of a checkpoint is stored."""

    files: Files


class Intent(Record):
    """Stored before these files are, and before the manifest that names them is deleted."""

    sizes: dict[Annotated[str, AfterValidator(inside_folder)], int]


class ModelSize(Record):
    """The sizes that decide a job's disk and transfers."""

    trained_parameters: int
    stored_bytes: int
    """The base model's weights, as estimated from its configuration."""
    exported_bytes: int
    """The whole model in the dtype of training."""
    largest_layer_bytes: int = 0
    """Of that, the largest decoder layer or embedding."""
    parameters: int | None = None
    """Of the base model. Not every output of format 1 has this field."""


class Preflight(Record):
    """What validating a job against its model has found. A restart with the same settings need not do that again."""

    digest: str
    """Of those settings."""
    size: ModelSize
    warnings: list[str]
    """The notices that go first: that the job may not fit in memory, or its result may not work."""
    notices: list[str]
    cpu_processes: int | None = None
    """How many processes train under `tunelet run`, if that was left open and there is no GPU."""


class ExportSize(Record):
    """How large a job's final export is, and what a pod needs to make it."""

    converted_bytes: int
    """Size of `final/` and of the output formats, such as `merged/`, as estimated."""
    memory_bytes: int
    """The memory that the export pod requests by default."""
    disk_bytes: int
    """The space that the export pod needs in its work directory."""


SMALL_EXPORT: Final = ExportSize(converted_bytes=0, memory_bytes=2 * 2**30, disk_bytes=3 * 2**30)
"""The export pod of a job that has trained already. It is enough to push, and to convert a small model."""


class Claim(Record):
    """Names the one gang that may write to an output, and the step that all of its pods start from."""

    format_version: int = FORMAT_VERSION
    job: str
    owner: str
    attempt: int
    gang: str
    resume_step: int
    adopting: bool = False
    """The checkpoints of `resumeFrom` are being copied in, and none counts before all are."""
    logs_intents: bool = False
    """False while the output may hold what a release without the intent log left unfinished."""
    found_damage: bool | None = None
    """This gang has read a damaged checkpoint, so the next one verifies a whole checkpoint before it resumes."""
    preflight: Preflight | None = None
    export: ExportSize | None = None
    """Set once the last checkpoint is stored, if an export pod is to publish the result."""
    provenance: Provenance


class StepMetrics(Record):
    """A line of metrics.jsonl. An objective may add metrics of its own, which are numbers."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float] = Field(init=False)

    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    tokens: int
    supervised_tokens: int
    seconds: float
    eval_loss: float | None = None
    exact_match: float | None = None

    def of_objective(self, name: str) -> float | None:
        """Returns one of the objective's own metrics, such as `rewardAccuracy`, if this step has it."""
        return self.__pydantic_extra__.get(name)


def parse_metrics(content: bytes) -> list[StepMetrics]:
    """Whole lines only, since the trainer may be writing the last."""
    return [StepMetrics.model_validate_json(line) for line in content.split(b"\n")[:-1]]


def best_of(history: Iterable[StepMetrics]) -> StepMetrics | None:
    """The first step with the lowest validation loss."""
    evaluated = (line for line in history if line.eval_loss is not None)
    return min(evaluated, key=lambda line: line.eval_loss or 0, default=None)
