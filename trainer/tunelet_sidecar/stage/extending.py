"""Extends a run in its own output, after `training.epochs` or `training.maxSteps` was raised.

The run's result is copied to `previous/step-N/` before anything is deleted. Until the job stores a checkpoint of its
own, every attempt finds the shorter run as the newest, and so repeats what an interrupted one has left undone.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from tunelet_api import identity
from tunelet_api.early_stopping import Patience
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import (
    BASELINE,
    CHECKPOINTS,
    FINAL,
    METRICS,
    PREVIOUS,
    REFERENCE,
    Baseline,
    Manifest,
    parse_metrics,
    step_folder,
)
from tunelet_data.reference import covered_steps
from tunelet_pod.process import log
from tunelet_pod.space import require_space
from tunelet_pod.workdir import Staged, WorkDir, read
from tunelet_sidecar.export.format import all_formats
from tunelet_sidecar.output import format_folders
from tunelet_sidecar.output.folders import Guard, Output
from tunelet_sidecar.output.lock import OutputState


def is_extension(found: OutputState, spec: Spec) -> bool:
    """Returns whether the output holds a shorter run of this job, which the job is to resume."""
    if found.newest is None or spec.output.overwrite:
        return False
    return identity.is_longer(identity.settings(spec), found.newest.provenance.settings)


def _last_step(output: Output, found: OutputState) -> int:
    """Returns the shorter run's last step. With `keepBest`, `final/` may be of an earlier one."""
    assert found.newest
    metrics = output.store.read(f"{FINAL}/{METRICS}") if found.final else None
    history = parse_metrics(metrics.content) if metrics else []
    return history[-1].step if history else found.newest.step


def _obstacle(work: WorkDir, output: Output, found: OutputState, staged: Staged) -> str | None:
    """Returns why the run cannot be trained further, if it cannot."""
    step = _last_step(output, found)
    folder = step_folder(CHECKPOINTS, step)
    checkpoint = output.manifest(folder)
    if checkpoint is None:
        return f"it has lost {folder}"
    if found.final and staged.total_steps <= step:
        return f"it has {step} steps, and the new length adds none"
    local = work.scratch / "last-checkpoint"
    output.fetch(folder, checkpoint, checkpoint.files.keys() & {METRICS, BASELINE, REFERENCE}, local)
    history = parse_metrics((local / METRICS).read_bytes())
    baseline = read(local / BASELINE, Baseline) or Baseline()
    if Patience(work.job.spec.evaluation.early_stopping, baseline, history).has_run_out:
        return f"evaluation.earlyStopping has ended it at step {step}, and would end a longer run there too"
    covered = covered_steps(local)
    if covered and covered < staged.total_steps:
        return f"it was shorter than an epoch, so it has the reference's log-probabilities for {covered} steps only"
    return None


def check(work: WorkDir, output: Output, found: OutputState, staged: Staged) -> None:
    """Raises JobError, before anything is written, if the shorter run cannot be extended."""
    if found.final:
        modified = output.altered(FINAL, found.final.files) or output.mismatched(FINAL, found.final.files)
        if modified:
            uri = output.store.uri(f"{FINAL}/{modified[0]}")
            raise JobError(
                Reason.OUTPUT_IN_USE, f"{uri} has been changed or removed, and a longer run would replace it"
            )
    obstacle = _obstacle(work, output, found, staged)
    if obstacle:
        raise JobError(Reason.EXTENSION_REFUSED, f"The run in {output.store.uri()} cannot be extended: {obstacle}")


def _copy(output: Output, source: str, manifest: Manifest, target: str, scratch: Path, guard: Guard) -> None:
    """Copies a complete folder within the output. One file at a time is on the disk."""
    kept = output.manifest(target)
    if kept == manifest and not output.altered(target, manifest.files):
        return
    if kept and kept != manifest:  # `output.overwrite` leaves these folders, and another run has ended at this step.
        cause = f"{output.store.uri(target)} holds another result, where this one is to be kept; move it away"
        raise JobError(Reason.EXTENSION_REFUSED, cause)
    for name, file in manifest.files.items():
        with TemporaryDirectory(dir=scratch) as alone:
            require_space(Path(alone), file.size, output.store.uri(source))
            output.fetch(source, manifest, [name], Path(alone))
            output.upload_verified(Path(alone), target, guard)
    output.commit(target, manifest, guard)


def keep_result(work: WorkDir, output: Output, found: OutputState, guard: Guard) -> list[str]:
    """Copies `final/` and its output formats to `previous/step-N/`, if the run has finished. Returns notices."""
    if found.final is None:
        return []
    previous = step_folder(PREVIOUS, _last_step(output, found))
    formats = [name for name in all_formats() if format_folders.is_written_by_a_job(output, name)]
    log.info("Copying the earlier result to %s", output.store.uri(previous))
    work.scratch.mkdir(parents=True, exist_ok=True)
    for folder in (*formats, FINAL):
        manifest = output.manifest(folder)
        if manifest:
            _copy(output, folder, manifest, f"{previous}/{folder}", work.scratch, guard)
    return [f"The earlier result is now in {previous}/ of the output"]
