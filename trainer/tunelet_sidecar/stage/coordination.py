"""Makes a gang's pods agree on the step to start from: pod 0 chooses it, and the others read it in the output lock."""

from functools import partial

from tunelet_api import identity
from tunelet_api.early_stopping import Patience
from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import CHECKPOINTS, EXPORTS, FINAL, RECEIPTS, Claim, Provenance, step_folder
from tunelet_model.fingerprint import check_base
from tunelet_pod.process import log
from tunelet_pod.workdir import Staged, WorkDir
from tunelet_sidecar.export.format import all_formats
from tunelet_sidecar.output import format_folders, lock, prepared, scores
from tunelet_sidecar.output.folders import Guard, Output
from tunelet_sidecar.sidecar.upload import delete_receipts
from tunelet_sidecar.stage import extending, ownership
from tunelet_sidecar.stage.finished import find_result
from tunelet_sidecar.stage.resuming import Origin, adopt, fetch_checkpoint, fetch_newest, is_same_or_extended
from tunelet_sidecar.stage.stored_dataset import dataset_digest


def _survey_again(work: WorkDir, output: Output, provenance: Provenance) -> tuple[lock.OutputState, bool]:
    """Returns the output's state, and whether the job resumes a run in it. Raises if another job has changed that."""
    spec = work.job.spec
    found = lock.read_state(output)
    resumed_run = lock.run_to_resume(found, spec, provenance.data_digest, work.placement, provenance.train_files)
    if resumed_run is None:
        return found, False
    if not is_same_or_extended(provenance, resumed_run) or find_result(output, found, resumed_run, spec):
        raise JobError(Reason.OUTPUT_CHANGED, f"Another job wrote to {output.store.uri()} while this one started")
    return found, True


def lead(work: WorkDir, output: Output, staged: Staged, origin: Origin | None) -> tuple[int, list[str]]:
    """On pod 0, takes the output lock, chooses the checkpoint to resume from, and deletes everything after it.

    Returns that checkpoint's step, or 0, and notices. The lock is written twice. The first write fences the previous
    holder, or a checkpoint that it stored while the step is being chosen would be deleted. The second names the step,
    and the other pods wait for it.
    """
    spec = work.job.spec
    provenance = staged.provenance
    origin_checkpoints = origin.fetch(spec, staged.total_steps, work.resume) if origin else {}
    check_base(work.resume, staged.model_dir, spec.model.uri, provenance.model_fingerprint)

    before_lock, resumes = _survey_again(work, output, provenance)
    ownership.refuse_conflicts(output, before_lock, spec, resumes, staged.total_steps)
    if resumes and extending.is_extension(before_lock, spec):
        extending.check(work, output, before_lock, staged)
    starting_gang = work.placement.gang + lock.STARTING
    adopting = origin is not None and not resumes
    logs_intents = before_lock.lock is None or before_lock.lock.logs_intents
    fence = lock.for_attempt(work, provenance, starting_gang, adopting=adopting, logs_intents=logs_intents)
    lock.acquire(output, fence, before_lock)

    under_lock, resumes = _survey_again(work, output, provenance)
    guard = partial(lock.check_held, output, starting_gang)
    # The trainer verifies what it loads, and loads nothing if no step is left.
    verify_from = 0 if before_lock.lock and before_lock.lock.found_damage else staged.total_steps
    step, notices = fetch_newest(output, work.resume, verify_from) if resumes else (0, [])
    if step:
        check_base(work.resume, staged.model_dir, spec.model.uri, provenance.model_fingerprint)
    if resumes and under_lock.newest:
        provenance.extended_after = under_lock.newest.provenance.extended_after
    if resumes and extending.is_extension(under_lock, spec):
        notices += extending.keep_result(work, output, under_lock, guard)
        notices.append(f"Steps up to {step} were trained with the learning rate schedule of a shorter run")
        provenance.extended_after = [*(provenance.extended_after or ()), step]
    if under_lock.newest and not resumes:
        deleted = f"output.overwrite deletes the earlier run, up to its step {under_lock.newest.step}"
        if identity.is_longer(provenance.settings, under_lock.newest.provenance.settings):
            deleted += ". Without that field, a longer job extends the run instead"
        log.warning("%s", deleted)
    ownership.record_missing_intents(output, before_lock, step, staged.total_steps, guard)
    _delete_after(step, output, guard, spec.output.overwrite)
    if origin and not step:
        adopt(origin_checkpoints, output, provenance, guard, origin)
        step = origin.manifest.step
        notices = origin.notices
        log.info("Resuming from step %d of %s", step, spec.checkpoint.resume_from)
    is_trained = step >= staged.total_steps or bool(early_stop(work, staged, step))
    scores.delete_outdated(work, output, staged, is_trained, guard)
    if not staged.is_dataset_stored:
        notices = [*notices, *prepared.store(output, dataset_digest(provenance), work.prepared, provenance, guard)]

    guard()
    chosen = lock.for_attempt(work, provenance, work.placement.gang, step)
    lock.acquire(output, chosen.model_copy(update={"preflight": staged.preflight}), under_lock)
    return step, notices


def early_stop(work: WorkDir, staged: Staged, step: int) -> str | None:
    """Returns a notice if early stopping has ended training at the step that the pod resumes from."""
    settings = work.job.spec.evaluation.early_stopping
    if settings is None or step >= staged.total_steps:
        return None
    patience = Patience(settings, work.resumed_baseline(), work.resumed_metrics(step))
    return patience.notice(step, staged.total_steps) if patience.has_run_out else None


def _delete_after(step: int, output: Output, guard: Guard, overwrite: bool) -> None:
    """Deletes what a job wrote after `step`. An export that the user has edited goes only with `overwrite`."""
    output.abort_uploads(guard)
    output.empty(FINAL, guard)
    for folder in all_formats():
        if format_folders.is_written_by_a_job(output, folder):
            output.empty(folder, guard)
    for receipt_step in output.steps(RECEIPTS):
        delete_receipts(output, step_folder(RECEIPTS, receipt_step), guard)
    for parent in (EXPORTS, CHECKPOINTS):
        for stored_step in output.steps(parent):
            if stored_step > step:
                output.empty(step_folder(parent, stored_step), guard, if_changed=overwrite or parent == CHECKPOINTS)


def follow(work: WorkDir, output: Output, staged: Staged, leader: Claim) -> Staged:
    """On the other pods, fetches the checkpoint that pod 0 has named in the lock. Returns `staged` to match it."""
    if not leader.provenance.is_same_run(staged.provenance):
        raise JobError(Reason.INPUTS_DIFFER, f"Pod {work.placement.node} did not get the data or model that pod 0 got")
    if leader.resume_step:
        fetch_checkpoint(output, leader.resume_step, work.resume)
    return staged.model_copy(update={"resume_step": leader.resume_step, "provenance": leader.provenance})
