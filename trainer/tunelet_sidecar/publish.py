"""Pod 0's part: prunes, and makes exports and `final/` from checkpoints as they lie in the store."""

import shutil

from ruamel.yaml import YAML

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import CHECKPOINTS, EXPORTS, FINAL, METRICS, RECEIPTS, Manifest, step_folder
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

    def advance(self, checkpoints: dict[int, bool]) -> bool:
        """Does the next thing that the listing calls for, and tells whether there was one."""
        output, settings = self._output, self._work.job.spec.checkpoint
        exports = output.steps(EXPORTS)
        for folder in obsolete(checkpoints, exports, output.steps(RECEIPTS), settings.keep):
            claim.confirm(output, self._work.placement.gang)
            output.delete(folder)

        kept = kept_steps(checkpoints, settings.keep)
        lacking = [step for step in kept if not exports.get(step) and step not in self._damaged]
        if lacking and settings.export == "every":
            try:
                self._publish(lacking[-1], step_folder(EXPORTS, lacking[-1]))
            except JobError as error:
                if error.reason != Reason.CHECKPOINT_INVALID:
                    raise
                log.warning("Step %d gets no export: %s", lacking[-1], error)
                self._damaged.add(lacking[-1])
            return True
        # Last of all, since the pods end once it is there.
        if self._work.staged.total_steps in kept and output.artifact() is None:
            self._publish(kept[-1], FINAL)
            return True
        return False

    def _publish(self, step: int, folder: str) -> None:
        # Here, so that the pods that never convert do not hold torch.
        from tunelet_sidecar.convert import convert
        from tunelet_sidecar.verify import verify

        work, output = self._work, self._output
        checkpoint, export = work.scratch / "checkpoint", work.scratch / "export"
        shutil.rmtree(work.scratch, ignore_errors=True)
        output.download(step_folder(CHECKPOINTS, step), checkpoint)
        convert(checkpoint, export)
        verify(export, work.staged.model_dir)
        shutil.copytree(work.tokenizer, export, dirs_exist_ok=True)
        shutil.copyfile(checkpoint / METRICS, export / METRICS)
        YAML().dump(work.job.for_record(), export / "job.yaml")
        (export / "README.md").write_text(model_card(work.job, work.staged, step), encoding="utf-8")

        claim.confirm(output, work.placement.gang)
        files = output.upload(export, folder)
        claim.confirm(output, work.placement.gang)
        output.commit(folder, Manifest(step=step, files=files, provenance=work.staged.provenance))
        log.info("Published %s", output.store.uri(folder))
        shutil.rmtree(work.scratch)
