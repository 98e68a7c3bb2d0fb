"""Pod 0's part: prunes, and makes exports and `final/` from checkpoints as they lie in the store."""

import shutil
from pathlib import Path

from ruamel.yaml import YAML

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import (
    CHECKPOINTS,
    EXPORTS,
    FINAL,
    METRICS,
    RECEIPTS,
    Manifest,
    StepMetrics,
    best_of,
    parse_metrics,
    step_folder,
)
from tunelet_sidecar import claim
from tunelet_sidecar.card import model_card
from tunelet_sidecar.output import Output
from tunelet_sidecar.prune import kept_steps, obsolete
from tunelet_trainer.process import log
from tunelet_trainer.workdir import WorkDir


class Publisher:
    def __init__(self, work: WorkDir, output: Output) -> None:
        self._work, self._output = work, output
        self._damaged: set[int] = set()
        self._converted: int | None = None

    def advance(self, checkpoints: dict[int, bool]) -> bool:
        """Does the next thing that the listing calls for, and tells whether there was one."""
        output, settings = self._output, self._work.job.spec.checkpoint
        exports, history = output.steps(EXPORTS), self._history(checkpoints)
        kept = kept_steps(checkpoints, settings.keep, history)
        for folder in obsolete(checkpoints, exports, output.steps(RECEIPTS), kept):
            claim.confirm(output, self._work.placement.gang)
            output.delete(folder)

        lacking = [step for step in kept if not exports.get(step) and step not in self._damaged]
        if lacking and settings.export == "every":
            try:
                self._publish(lacking[-1], step_folder(EXPORTS, lacking[-1]), lacking[-1])
            except JobError as error:
                if error.reason != Reason.CHECKPOINT_INVALID:
                    raise
                log.warning("Step %d gets no export: %s", lacking[-1], error)
                self._damaged.add(lacking[-1])
            return True
        # Last of all, since the pods end once it is there.
        if self._work.staged.total_steps in kept and output.artifact() is None:
            best = best_of(history)
            self._publish(best.step if best else kept[-1], FINAL, kept[-1])
            return True
        return False

    def _metrics(self, step: int) -> bytes:
        key = f"{step_folder(CHECKPOINTS, step)}/{METRICS}"
        if found := self._output.store.read(key):
            return found.content
        raise JobError(Reason.CHECKPOINT_INVALID, f"{self._output.store.uri(key)} is missing")

    def _history(self, checkpoints: dict[int, bool]) -> list[StepMetrics]:
        """Empty, unless the best step matters."""
        newest = kept_steps(checkpoints, 1)
        return parse_metrics(self._metrics(newest[0])) if newest and self._work.job.spec.evaluation.keep_best else []

    def _convert(self, step: int) -> Path:
        """The last step's files stay, as `final/` is made of them too."""
        # Here, so that the pods that never convert do not hold torch.
        from tunelet_sidecar.convert import convert
        from tunelet_sidecar.verify import verify

        work = self._work
        checkpoint, export = work.scratch / "checkpoint", work.scratch / "export"
        if self._converted != step:
            self._converted = None
            shutil.rmtree(work.scratch, ignore_errors=True)
            self._output.download(step_folder(CHECKPOINTS, step), checkpoint)
            convert(checkpoint, export)
            shutil.rmtree(checkpoint)
            verify(export, work.staged.model_dir, work.staged.prefix_width)
            shutil.copytree(work.tokenizer, export, dirs_exist_ok=True)
            YAML().dump(work.job.for_record(), export / "job.yaml")
            (export / "README.md").write_text(model_card(work.job, work.staged, step), encoding="utf-8")
            self._converted = step
        return export

    def _publish(self, step: int, folder: str, metrics_until: int) -> None:
        work, output, export = self._work, self._output, self._convert(step)
        (export / METRICS).write_bytes(self._metrics(metrics_until))
        claim.confirm(output, work.placement.gang)
        files = output.upload(export, folder)
        claim.confirm(output, work.placement.gang)
        output.commit(folder, Manifest(step=step, files=files, provenance=work.staged.provenance))
        earlier = f" from step {step}, which had the lowest evalLoss" if step != metrics_until else ""
        log.info("Published %s%s", output.store.uri(folder), earlier)
        if step != work.staged.total_steps:
            self._converted = None
            shutil.rmtree(work.scratch)
