"""How the export pod takes the output lock: after a handover, or long after its job's training pods have finished."""

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import CHECKPOINTS, CLAIM, FINAL, METRICS, Claim, parse_metrics
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output import lock
from tunelet_sidecar.output.folders import Output


def _last_step(output: Output, found: lock.OutputState) -> int:
    """Returns the step at which training has ended. With `keepBest`, `final/` may be of an earlier one."""
    if found.newest is None:
        raise JobError(Reason.CHECKPOINT_DAMAGED, f"{output.store.uri(CHECKPOINTS)} has no complete checkpoint")
    metrics = output.store.read(f"{FINAL}/{METRICS}") if found.final else None
    history = parse_metrics(metrics.content) if metrics else []
    return history[-1].step if history else found.newest.step


def take_lock(work: WorkDir, output: Output) -> Claim:
    """Takes the output lock from this job's earlier pods, which shuts out one that is still alive on a lost node.

    Its `resume_step` is then the last step of training.
    """
    placement = work.placement
    found = lock.read_state(output)
    held = found.lock
    if held is None:
        raise JobError(Reason.OUTPUT_TAKEN_OVER, f"Someone has removed {CLAIM} from {output.store.uri()}")
    if held.owner != placement.owner or held.attempt > placement.attempt:
        raise JobError(Reason.OUTPUT_TAKEN_OVER, f"The job {held.job} has taken over {output.store.uri()}")
    ours = held.model_copy(update={"attempt": placement.attempt, "gang": placement.gang})
    if held.export is None:
        ours.resume_step = _last_step(output, found)
    lock.acquire(output, ours, found)
    return ours
