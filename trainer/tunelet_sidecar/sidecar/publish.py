"""The publisher: prunes, and turns stored checkpoints into exports, output formats and `final/`.

It runs in pod 0's sidecar, and in the export pod.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ruamel.yaml import YAML

from tunelet_api.reasons import JobError, Reason
from tunelet_api.scores import Scores
from tunelet_api.stored import (
    CHECKPOINTS,
    EXPORTS,
    FINAL,
    JOB_FILE,
    METRICS,
    RECEIPTS,
    REJECTED,
    SCORES,
    TRAINED_ON,
    Manifest,
    StepMetrics,
    TrainedOn,
    best_of,
    parse_metrics,
    step_folder,
)
from tunelet_pod.mounts import is_mounted
from tunelet_pod.process import deferring_gc, failure_of, log
from tunelet_pod.workdir import Staged, WorkDir, read
from tunelet_sidecar.export.card import PLOT, model_card
from tunelet_sidecar.export.checkpoint_files import background_checks, fetch_checkpoint
from tunelet_sidecar.export.format import FinalExport, Format, wanted_formats
from tunelet_sidecar.export.plot import loss_plot
from tunelet_sidecar.export.shards import PushShard
from tunelet_sidecar.output import lock, prepared
from tunelet_sidecar.output.destination import Destination, OutputDestination
from tunelet_sidecar.output.folders import Guard, Output
from tunelet_sidecar.output.prune import kept_steps, obsolete
from tunelet_sidecar.output.scores import awaits_scores, final_scores
from tunelet_sidecar.sidecar.upload import delete_receipts
from tunelet_sidecar.sidecar.verdict import gather_scores, log_scores, rejection
from tunelet_sidecar.storage.transfer import AbandonedError

if TYPE_CHECKING:
    from tunelet_sidecar.export.exporter import Exporter

# These errors skip one step's export, and the job continues. The sidecar retries or reports the other storage errors,
# and whatever makes one export invalid would make final/ invalid too.
_SKIPS_ONE_EXPORT = (
    Reason.CHECKPOINT_INVALID,
    Reason.CRASHED,
    Reason.HUB_UNAVAILABLE,
    Reason.MODEL_NOT_FOUND,
    Reason.OUT_OF_DISK,
    Reason.OUTPUT_IN_USE,
    Reason.STORAGE_FULL,
)


@contextmanager
def _restart_if_damaged(output: Output, gang: str) -> Iterator[None]:
    """Turns an invalid checkpoint into a retryable failure, so that the job resumes from an earlier one."""
    try:
        yield
    except JobError as error:
        if error.reason != Reason.CHECKPOINT_INVALID:
            raise
        lock.report_damage(output, gang)
        raise JobError(Reason.CHECKPOINT_DAMAGED, str(error)) from None


class Task(NamedTuple):
    """A conversion or an upload that is under way."""

    step: int
    name: str
    """The name in the output of the folder that is being made."""
    folder: Path
    """The local folder that is being filled or uploaded."""
    is_upload: bool


class Publisher:
    """Decides what to do next from the store's listing alone, so a restarted publisher continues where one stopped."""

    def __init__(
        self,
        work: WorkDir,
        output: Output,
        staged: Staged | None = None,
        is_export_pod: bool = False,
        on_scores: Callable[[Scores], None] = lambda _scores: None,
    ) -> None:
        self._is_export_pod = is_export_pod
        self._work = work
        self._spec = work.job.spec
        self._output = output
        self._staged = staged or work.staged.model_copy()
        self._follows_trainer = staged is None
        self._on_scores = on_scores
        self._scores: Scores = {}
        """The result's, once it is known which step that is."""
        self._guard: Guard = partial(lock.check_held, output, work.placement.gang)
        self._destination: Destination = OutputDestination(output, self._spec, self._staged.provenance, self._guard)
        self.failed_exports: dict[int, str] = {}
        """A notice for each step whose export was skipped."""
        self.task: Task | None = None
        """What it has last begun, for another thread to report on."""
        # What the scratch folder holds, so that a retried upload converts nothing again.
        self._exported_step: int | None = None
        self._exported_name: str | None = None
        self._final_export: FinalExport | None = None

    def advance(self, checkpoints: dict[int, bool]) -> bool:
        """Prunes, and then publishes one export or the job's result if either is due. Returns whether one was.

        `checkpoints` says for each stored step whether its checkpoint is complete.
        """
        if self._follows_trainer:
            self._staged.total_steps = self._work.last_step()
        exports = self._output.steps(EXPORTS)
        history = self._keep_best_history(checkpoints)
        kept = kept_steps(checkpoints, self._spec.checkpoint.keep, history)
        self._prune(obsolete(checkpoints, exports, self._output.steps(RECEIPTS), kept))

        unexported = [step for step in kept if not exports.get(step) and step not in self.failed_exports]
        if self._spec.needs_reference and self._spec.checkpoint.every_steps != 1 and self._staged.total_steps > 1:
            unexported = [step for step in unexported if step != 1]  # It was saved only to keep the reference.
        if self._is_export_pod:  # The result does not wait for the exports of earlier steps.
            unexported = [step for step in unexported if step == self._staged.total_steps]
        if unexported and self._spec.checkpoint.export == "every":
            self._publish_export(unexported[-1])
            return True
        if self._staged.total_steps in kept and self._output.artifact() is None:
            if self._follows_trainer and awaits_scores(self._output, self._spec):
                return False
            best = best_of(history)
            self._publish_result(best.step if best else kept[-1])
            return True
        return False

    def publish_formats(self, export: Path, step: int, metrics: bytes) -> None:
        """Converts the final export to each output format that the job wants and has not published, and pushes it."""
        source = self._final_export
        if source is None or source.step != step:
            scratch = self._work.scratch / "formats"
            started_on = self._staged.provenance.started_on
            push_shard = partial(self._push_shard, step)
            source = FinalExport(export, step, self._spec, self._exporter, scratch, started_on, push_shard)
            self._final_export = source
        for output_format in wanted_formats(self._spec):
            if not self._destination.has(output_format.name, step):
                self.task = Task(step, output_format.name, source.scratch / output_format.name, is_upload=False)
                with self._discarding_if_invalid(output_format.name, step):
                    converted = source.converted(output_format)
                self._push(converted, output_format.name, step, metrics, output_format)
        source.delete_converted()

    def add_formats(self, final: Manifest) -> None:
        """Publishes the formats that a finished job lacks, from its `final/`, which is not changed."""
        export = self._work.scratch / FINAL
        self._scores = final_scores(self._output, final)
        self._output.fetch(FINAL, final, final.files, export)
        self.publish_formats(export, final.step, (export / METRICS).read_bytes())

    def _prune(self, folders: list[str]) -> None:
        for folder in folders:
            if folder.startswith(RECEIPTS):
                delete_receipts(self._output, folder, self._guard)
            else:  # An edited file of an export is the user's, whereas a changed file of a checkpoint is damaged.
                self._output.delete(folder, self._guard, if_changed=folder.startswith(CHECKPOINTS))

    def _publish_export(self, step: int) -> None:
        folder = step_folder(EXPORTS, step)
        try:
            self._push(self._export(step, folder), folder, step, self._fetch_metrics(step))
        except AbandonedError:
            raise
        except Exception as error:
            if isinstance(error, JobError) and error.reason not in _SKIPS_ONE_EXPORT:
                raise
            failure = failure_of(error, "the sidecar")
            self.failed_exports[step] = f"Step {step} gets no export ({failure.reason}): {failure.message}"
            log.warning("%s", self.failed_exports[step])
            self._output.delete(folder, self._guard)
        is_reused_for_final = step == self._staged.total_steps and step not in self.failed_exports
        if not is_reused_for_final:
            self._exported_step = None
            self._final_export = None
            shutil.rmtree(self._work.scratch, ignore_errors=True)

    def _publish_result(self, step: int) -> None:
        """Publishes the output formats and then `final/`, with the weights of `step` and the metrics of all steps."""
        last_step = self._staged.total_steps
        with _restart_if_damaged(self._output, self._work.placement.gang):
            metrics = self._fetch_metrics(last_step)
        scores_folder = self._work.scratch / SCORES
        self._judge(step, metrics, scores_folder)
        # A restart trains the last step again, but cannot bring an earlier best step back.
        with _restart_if_damaged(self._output, self._work.placement.gang) if step == last_step else nullcontext():
            export = self._export(step, FINAL)
        self.publish_formats(export, step, metrics)
        self._output.abort_uploads(self._guard)
        if not self._is_export_pod:  # That pod's replacement would need it, and it has time to clean up afterwards.
            prepared.delete(self._output, self._guard)
        self._output.delete(REJECTED, self._guard)
        shutil.copytree(scores_folder, export, dirs_exist_ok=True)
        self._push(export, FINAL, step, metrics)  # Last, because the pods exit once it is complete.
        self._output.delete(SCORES, self._guard)
        self._output.delete_leftovers(self._guard)
        if step != last_step:
            log.info("It is step %d, which had the lowest evalLoss", step)

    def _judge(self, step: int, metrics: bytes, folder: Path) -> None:
        """Reports the result's scores, and writes them to `folder`. Raises, having stored them, if the gate fails."""
        scores = gather_scores(self._output, self._spec, metrics, step, self._staged.total_steps, folder)
        if scores != self._scores:
            log_scores(scores)
        self._scores = scores
        self._on_scores(scores)
        error = rejection(self._output, self._spec, scores, step)
        if error is None:
            return
        self._destination.push(folder, REJECTED, step)
        if not self._output.steps(EXPORTS).get(step):  # So that the rejected model can be tried.
            self._publish_export(step)
        raise error

    def _fetch_metrics(self, step: int) -> bytes:
        folder = step_folder(CHECKPOINTS, step)
        target = self._work.scratch / "metrics"
        self._output.fetch(folder, self._output.required_manifest(folder), [METRICS], target)
        return (target / METRICS).read_bytes()

    def _keep_best_history(self, checkpoints: dict[int, bool]) -> list[StepMetrics]:
        """Returns the metrics up to the latest complete checkpoint, or none without `keepBest`."""
        latest = kept_steps(checkpoints, 1)
        if not latest or not self._spec.evaluation.keep_best:
            return []
        with _restart_if_damaged(self._output, self._work.placement.gang):
            return parse_metrics(self._fetch_metrics(latest[0]))

    @cached_property
    def _exporter(self) -> "Exporter":
        # Imported late, so that the pods that never convert do not load torch.
        from tunelet_sidecar.export.exporter import Exporter

        staged = self._staged
        return Exporter(self._spec, staged.model_dir, self._work.tokenizer, staged.stop_tokens, staged.prefix_width)

    def _export(self, step: int, name: str) -> Path:
        """Returns a local folder with the step's export, converting its checkpoint unless that was the last done.

        `name` is the folder of the output that it is for.
        """
        with deferring_gc():
            exporter = self._exporter
        target = self._work.scratch / "export"
        download = self._work.scratch / "checkpoint"
        lacks_shards = is_mounted(target) and self._exported_name != name  # They are in another folder of the output.
        if self._exported_step != step or lacks_shards:
            self._exported_step = None
            shutil.rmtree(target, ignore_errors=True)
            shutil.rmtree(download, ignore_errors=True)
            self.task = Task(step, name, target, is_upload=False)
            with self._discarding_if_invalid(name, step), background_checks() as start_check:
                checkpoint = fetch_checkpoint(self._output, step_folder(CHECKPOINTS, step), download, start_check)
                exporter.export(checkpoint, target, push=self._push_shard(step, name))
            shutil.rmtree(download, ignore_errors=True)
            self._exported_step = step
            self._exported_name = name
        return target

    def _push_shard(self, step: int, name: str) -> PushShard:
        return partial(self._destination.push_shard, name=name, step=step)

    @contextmanager
    def _discarding_if_invalid(self, name: str, step: int) -> Iterator[None]:
        """Deletes the shards that a conversion has pushed, if they or their checkpoint turn out to be invalid."""
        try:
            yield
        except JobError as error:
            if error.reason in (Reason.CHECKPOINT_INVALID, Reason.EXPORT_INVALID):
                self._destination.discard(name, step)
            raise

    def _push(self, source: Path, name: str, step: int, metrics: bytes, output_format: Format | None = None) -> None:
        """Adds the metrics, the model card and the job manifest to a converted folder, and pushes it."""
        job = self._work.job
        (source / METRICS).write_bytes(metrics)
        history = parse_metrics(metrics)
        (source / PLOT).write_text(loss_plot(history), encoding="utf-8")
        trained_on = read(source / TRAINED_ON, TrainedOn)
        dtype = trained_on.dtype if trained_on else None
        scores = self._scores if name == FINAL or output_format else None  # An export may be of another step.
        card = model_card(job, self._staged, step, output_format, dtype, history, scores)
        (source / "README.md").write_text(card, encoding="utf-8")
        YAML().dump(job.for_record(), source / JOB_FILE)
        self.task = Task(step, name, source, is_upload=True)
        uri = self._destination.push(source, name, step)
        self._exported_name = None  # Its shards now belong to a complete folder, which may be pruned.
        log.info("Published %s", uri)
