"""The work directory, through which a pod's stage, trainer and sidecar containers communicate.

Each file has one writer and appears by an atomic rename, so any container may die at any moment. Often a file's
existence is the signal. `WorkDir` has a predicate for each such state and a method for each transition, so that callers
never test a path themselves.
"""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from tunelet_api.placement import Placement
from tunelet_api.reasons import Reason
from tunelet_api.report import DataCounts, Failure, Report, root_cause, shortened
from tunelet_api.schema import Record
from tunelet_api.spec import FineTuneJob
from tunelet_api.stored import (
    BASELINE,
    METRICS,
    Baseline,
    Preflight,
    Provenance,
    StepMetrics,
    parse_metrics,
    step_name,
    step_of,
)
from tunelet_pod.disk import out_of_disk

R = TypeVar("R", bound=Record)

DISK_FULL = Failure.because(Reason.OUT_OF_DISK, "No space is left on the disk of the work directory")
_OUTBOX_BYTES = 256 * 2**20


class Staged(Record):
    """What `stage` prepared for the trainer and the sidecar."""

    provenance: Provenance
    model_dir: Path
    model_name: str
    """The base model's name, as the user knows it."""
    stop_token: int | None = None
    """The token that ends an answer."""
    stop_text: str = ""
    """That token as text or, if no single token ends an answer, the text that does."""
    other_stop_tokens: list[int] = []
    """The tokens that end other trained turns, such as tool calls."""
    has_dialogues: bool = True
    data: DataCounts
    prefix_width: int | None = None
    """The width of the graph embeddings."""
    total_steps: int
    resume_step: int
    memory: int | None = None
    """The trainer container's memory limit in bytes. Only `stage` gets it in its environment."""
    preflight: Preflight | None = None
    test_digest: str | None = None
    """Of the files of `data.test`."""
    needs_scores: bool = False
    """Whether the job has graders, and the output lacks their scores of the result."""
    is_dataset_stored: bool = False
    """Whether the examples came from the output, instead of being tokenized in this pod."""

    @property
    def stop_tokens(self) -> list[int]:
        """All tokens that the tuned model stops on."""
        return self.other_stop_tokens if self.stop_token is None else [self.stop_token, *self.other_stop_tokens]


def write(path: Path, record: Record) -> None:
    """Writes a record as JSON, atomically."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    temporary.write_text(record.model_dump_json(exclude_none=True), encoding="utf-8")
    temporary.replace(path)


def read(path: Path, record_type: type[R]) -> R | None:
    """Reads a record from a JSON file, or returns None if there is no such file."""
    try:
        return record_type.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None


class WorkDir:
    """The paths in one pod's work directory, the states that they signal, and the transitions between those."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        root = placement.work_dir
        # Written by stage.
        self.staged_file = root / "staged.json"
        self.inputs = root / "inputs"
        self.prepared = root / "prepared"
        self.examples = self.prepared / "examples"
        self.validation = self.prepared / "validation"
        self.scoring_rows = self.prepared / "scoring.jsonl"
        self.tokenizer = self.prepared / "tokenizer"
        self.initial_weights = root / "first-values.safetensors"
        self.resume = root / "resume"
        # Written by the trainer.
        self.training_file = root / "training.json"
        self.metrics = root / "metrics.jsonl"
        self.saving = root / "saving"
        self.held = root / "held"
        self.outbox = root / "outbox"
        self.baseline = root / BASELINE
        self.saving_scores = self.saving / "scores"
        self.scores = root / "scores"
        self.stop_file = root / "stop"
        self.heartbeats = root / "heartbeats"
        self.nccl_logs = root / "nccl"
        self.stacks = root / "stacks.txt"
        # Written by the sidecar, after a first version by stage.
        self.storage_file = root / "storage.json"
        self.scratch = root / "scratch"
        self.best = root / "best-checkpoint"
        self.ranges_socket = root / "ranges.sock"
        # Written by any process that fails.
        self.failures = root / "failures"
        self._spare_failure = self.failures / "spare"

    @classmethod
    def from_environment(cls) -> Self:
        """Returns the work directory that this process's environment variables name."""
        return cls(Placement.from_environment(os.environ))

    @cached_property
    def job(self) -> FineTuneJob:
        """The job that this pod runs."""
        return FineTuneJob.model_validate_json(self.placement.job_file.read_bytes())

    @property
    def asks_for_gpus(self) -> bool:
        """Whether the job requests GPUs, and so must not fall back to the CPU."""
        if self.placement.gpus:
            return True
        # An operator from before `Placement.gpus` does not set it.
        return bool(self.job.spec.resources.gpus) and not self.placement.shared_host

    def gpu_share(self, visible_gpus: int) -> int:
        """Returns how many of the visible GPUs are this pod's. Under `tunelet run`, all pods split one machine's."""
        if self.placement.shared_host:
            return visible_gpus // self.job.spec.parallel.nodes
        return visible_gpus

    @property
    def chooses_cpu_processes(self) -> bool:
        """Whether `stage` chooses how many processes train, if they do so on the CPU.

        It does under `tunelet run`, unless the user has set a layout or a thread count. Dropout's masks depend on the
        layout, and must not depend on the machine.
        """
        spec = self.job.spec
        parallel = spec.parallel
        has_layout = parallel.processes_per_node or parallel.nodes > 1 or parallel.strategy != "ddp"
        if has_layout or spec.lora.dropout or "OMP_NUM_THREADS" in os.environ:
            return False
        return self.placement.shared_host and self.placement.cpus > 1

    # Staging.

    def mark_staged(self, staged: Staged) -> None:
        """Records that the model, the examples and any checkpoint to resume from are ready."""
        write(self.staged_file, staged)

    def is_staged(self) -> bool:
        """Whether `stage` has prepared a run. It prepares none if the output already holds the job's result."""
        return self.staged_file.exists()

    @cached_property
    def staged(self) -> Staged:
        """What `stage` prepared. Requires `is_staged()`."""
        return Staged.model_validate_json(self.staged_file.read_bytes())

    def has_initial_weights(self) -> bool:
        """Whether `initFrom` provides the initial values of some trainable parameters."""
        return self.initial_weights.exists()

    def reads_model_by_range(self) -> bool:
        """Whether the model's weights stay in their store, and the sidecar reads them for the trainer."""
        return not any(self.staged.model_dir.glob("*.safetensors"))

    def reads_checkpoint_by_range(self) -> bool:
        """Whether the job resumes from a checkpoint whose shards `stage` has left in the output."""
        return self.staged.resume_step > 0 and not any(self.resume.glob("*.distcp"))

    def resumed_metrics(self, resume_step: int) -> list[StepMetrics]:
        """Returns the metrics of steps 1 to `resume_step`, from the checkpoint that `stage` downloaded."""
        if not resume_step:
            return []
        return parse_metrics((self.resume / METRICS).read_bytes())

    def resumed_baseline(self) -> Baseline:
        """Returns what the checkpoint that `stage` downloaded knows of step 0."""
        return read(self.resume / BASELINE, Baseline) or Baseline()

    def scoring_rows_digest(self) -> str:
        """Returns a digest of the prompts and references that `stage` prepared for the graders."""
        with self.scoring_rows.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def needs_workers(self) -> bool:
        """Whether `stage` has left steps to train, or a result to score."""
        if not self.is_staged():
            return False
        return self.staged.resume_step < self.staged.total_steps or self.staged.needs_scores

    # Training.

    def workers_started(self) -> bool:
        """Whether the rendezvous with the other pods has succeeded, and a worker has begun its heartbeat."""
        return self.heartbeats.exists()

    def training_started(self) -> bool:
        """Whether the training loop has begun. Until then, a stop has nothing to save."""
        return self.training_file.exists()

    def has_stepped(self) -> bool:
        """Whether this attempt has trained a step."""
        progress = self.report().progress
        return progress is not None and progress.step > self.staged.resume_step

    def request_stop(self) -> None:
        """Asks the workers to save a checkpoint after the current step, and exit."""
        if not self.stop_requested():
            self.stop_file.touch()

    def stop_requested(self) -> bool:
        """Whether the launcher has asked for a graceful stop."""
        return self.stop_file.exists()

    def seconds_since_stop(self) -> float:
        """Returns how long ago a stop was first requested, or 0 if none was."""
        return time.time() - self.stop_file.stat().st_mtime if self.stop_requested() else 0

    def is_trained(self) -> bool:
        """Whether the last step is done. Its checkpoint may not be uploaded yet."""
        progress = self.report().progress
        return progress is not None and progress.step == progress.total_steps

    def last_step(self) -> int:
        """Returns the step that ends training. Early stopping lowers it, before that step's checkpoint is saved."""
        progress = self.report().progress
        return progress.total_steps if progress else self.staged.total_steps

    def is_published(self) -> bool:
        """Whether the job's result is complete in the output's `final/`."""
        return self.report().artifact is not None

    def is_finished(self) -> bool:
        """Whether a training pod has nothing left to do: the result is published, or left to an export pod."""
        return self.is_published() or self.report().export is not None

    def report(self) -> Report:
        """Returns the pod's status: the sidecar's report, overlaid with the trainer's."""
        storage = read(self.storage_file, Report) or Report()
        training = read(self.training_file, Report) or Report()
        report = Report.model_validate(storage.plain() | training.plain())
        if training.notices:
            report.notices = shortened([*training.notices, *(storage.notices or ())])
        return report

    # A checkpoint's shards move from saving/ to held/ to outbox/, and are discarded once they are uploaded.

    def saving_checkpoint(self, step: int) -> Path:
        """Returns the folder into which this pod's ranks write their shards of a step."""
        return self.saving / step_name(step)

    def hold_checkpoint(self, step: int) -> None:
        """Marks a step's shards as completely written. The sidecar sees them only after `release_held`."""
        self.held.mkdir(exist_ok=True)
        self.saving_checkpoint(step).rename(self.held / step_name(step))

    def discard_held(self) -> None:
        """Deletes the held checkpoints, which a better step has superseded."""
        shutil.rmtree(self.held, ignore_errors=True)

    def release_held(self) -> None:
        """Moves the held checkpoints to the outbox, from which the sidecar uploads them."""
        for folder in sorted(self.held.glob("*")):
            self.outbox.mkdir(exist_ok=True)
            folder.rename(self.outbox / folder.name)

    def has_released_checkpoint(self) -> bool:
        """Whether any checkpoint of this attempt has reached the outbox, uploaded since or not."""
        return self.outbox.exists()

    def waiting_checkpoints(self) -> list[int]:
        """Returns the steps in the outbox, in order: those whose shards this pod has yet to upload."""
        steps = (step_of(path.name) for path in self.outbox.glob("*"))
        return sorted(step for step in steps if step is not None)

    def waiting_checkpoint(self, step: int) -> Path:
        """Returns a step's folder in the outbox."""
        return self.outbox / step_name(step)

    def outbox_is_full(self) -> bool:
        """Whether the trainer should skip checkpoints. That bounds their disk space while the store is slow or down."""
        if len(self.waiting_checkpoints()) < 2:
            return False
        try:
            return sum(path.stat().st_size for path in self.outbox.glob("*/*")) > _OUTBOX_BYTES
        except FileNotFoundError:  # The sidecar has just uploaded one.
            return False

    def discard(self, step: int) -> None:
        """Removes a step from the outbox. It is renamed first, since a half-deleted folder would look complete."""
        trash = self.outbox.with_name("stored")
        shutil.rmtree(trash, ignore_errors=True)
        self.waiting_checkpoint(step).rename(trash)
        shutil.rmtree(trash)

    # Scoring the result.

    def awaited_best_step(self) -> int | None:
        """Returns the earlier step that `keepBest` has chosen, if the trainer has to load it again to score it."""
        progress = self.report().progress
        if not (self.staged.needs_scores and self.job.spec.evaluation.keep_best):
            return None
        if progress is None or progress.step < progress.total_steps or progress.best_step == progress.step:
            return None
        return progress.best_step

    def has_best_checkpoint(self) -> bool:
        """Whether the sidecar has fetched that step's index, and serves its shards."""
        return self.best.exists()

    def release_scores(self) -> None:
        """Hands the result's scores and predictions to the sidecar."""
        self.saving_scores.rename(self.scores)

    def has_scores(self) -> bool:
        """Whether the trainer has scored the result in this attempt."""
        return self.scores.exists()

    # Failures.

    def reserve_failure(self) -> None:
        """Creates an empty file, which `record_failure` can rename when the disk has no block or inode left."""
        self.failures.mkdir(exist_ok=True)
        self._spare_failure.touch()

    def record_failure(self, failure: Failure) -> None:
        """Records a failure, which ends the attempt. On a full disk the record is empty, and means `OutOfDisk`."""
        path = self.failures / f"{time.time_ns()}-{os.getpid()}.json"
        try:
            self.failures.mkdir(exist_ok=True)
            write(path, failure)
        except OSError as error:
            if not out_of_disk(error, path.name):
                raise
            with suppress(OSError):  # Another process has used the spare file already.
                self._spare_failure.rename(path)

    def has_failed(self) -> bool:
        """Whether any process of this pod has recorded a failure."""
        return self.first_failure() is not None

    def first_failure(self) -> Failure | None:
        """Returns the root cause among the recorded failures."""
        records = (path.read_bytes() for path in sorted(self.failures.glob("*.json")))
        return root_cause(Failure.model_validate_json(record) if record else DISK_FULL for record in records)
