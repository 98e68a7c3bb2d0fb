"""Leaves a large final export to the export pod, so that the training pods can end and free their GPUs.

Pod 0 decides, once the last checkpoint is stored, and writes that into the output lock. The other pods read it there.
"""

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Export
from tunelet_api.scores import Scores
from tunelet_api.stored import (
    CHECKPOINTS,
    CLAIM,
    METRICS,
    SMALL_EXPORT,
    Claim,
    Manifest,
    best_of,
    parse_metrics,
    step_folder,
)
from tunelet_pod.process import log
from tunelet_pod.workdir import Staged, WorkDir
from tunelet_sidecar.export.sizing import export_size, needs_export_pod
from tunelet_sidecar.output import lock
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.scores import awaits_scores
from tunelet_sidecar.sidecar.verdict import gather_scores


def uses_export_pod(work: WorkDir, staged: Staged) -> bool:
    """On pod 0, returns whether the job's result is for an export pod to publish."""
    if staged.preflight is None:
        return False
    return needs_export_pod(work.placement.export_pod, export_size(work.job.spec, staged.preflight.size))


def hand_over(work: WorkDir, output: Output, staged: Staged) -> Export:
    """On pod 0, writes into the output lock what the export pod starts from. Returns what to report."""
    assert staged.preflight, "`uses_export_pod` requires it"
    size = export_size(work.job.spec, staged.preflight.size)
    found = lock.read_state(output)
    if found.lock is None or found.lock.gang != work.placement.gang:
        raise JobError(Reason.OUTPUT_TAKEN_OVER, f"Another job has taken over {output.store.uri()}")
    changes = {"export": size, "resume_step": staged.total_steps, "preflight": staged.preflight}
    lock.acquire(output, found.lock.model_copy(update=changes), found)
    log.info("The result is left to a pod without GPUs, which converts %.2f GB", size.converted_bytes / 1e9)
    return Export.of(size)


def hand_over_pushes(work: WorkDir, output: Output, final: Manifest, found: lock.OutputState) -> Export:
    """On pod 0 of a job whose folders are all stored, takes the output lock for the export pod that pushes them."""
    ours = lock.for_attempt(work, final.provenance, work.placement.gang)
    if found.lock and found.lock.provenance.is_same_run(final.provenance):
        ours.preflight = found.lock.preflight
        ours.logs_intents = found.lock.logs_intents
    lock.acquire(output, ours, found)
    return Export.of(SMALL_EXPORT)


def scores_at_handover(work: WorkDir, output: Output) -> Scores:
    """On pod 0, returns the scores that the export pod will judge. Only the sidecar has the trackers' settings."""
    spec = work.job.spec
    last_step = work.last_step()
    stored = output.store.read(f"{step_folder(CHECKPOINTS, last_step)}/{METRICS}")
    if stored is None:  # The export pod reports that damage.
        return {}
    best = best_of(parse_metrics(stored.content)) if spec.evaluation.keep_best else None
    step = best.step if best else last_step
    return gather_scores(output, spec, stored.content, step, last_step, work.scratch / "handover")


def poll_handover(work: WorkDir, output: Output) -> Export | None:
    """Returns what to report if the gang has handed over. Pod 0 does once the last step is stored and scored."""
    staged = work.staged.model_copy(update={"total_steps": work.last_step()})
    if work.placement.node == 0:
        is_due = uses_export_pod(work, staged) and output.manifest(step_folder(CHECKPOINTS, staged.total_steps))
        return hand_over(work, output, staged) if is_due and not awaits_scores(output, work.job.spec) else None
    held = output.read(CLAIM, Claim)
    if held and held.gang == work.placement.gang and held.export:
        return Export.of(held.export)
    return None
