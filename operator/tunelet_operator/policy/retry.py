"""The retry rule: whether a job restarts after an attempt has ended, and after what backoff.

Each `Reason` has a `Retry` class, which picks one of the job's two budgets: `run.backoffLimit` for its crashes, and
`run.maxRestartsWithoutProgress` for what the cluster does to it. A newer checkpoint resets both, so a long job on spot
nodes runs for as long as it makes progress.
"""

import zlib

from tunelet_api.reasons import Reason, Retry
from tunelet_api.report import Failure
from tunelet_api.spec import Run
from tunelet_api.status import Status
from tunelet_operator.policy.clock import Clock
from tunelet_operator.policy.status import StatusDraft


def end_attempt(draft: StatusDraft, cause: Failure, run: Run, clock: Clock) -> None:
    """Restarts the job or fails it, depending on the cause and on the job's budgets."""
    status = draft.status
    has_staged = status.progress is not None
    # Only `stage` can say what is left, and only the trainer can score.
    if cause.reason in (Reason.CHECKPOINT_DAMAGED, Reason.OUTPUT_TAKEN_OVER, Reason.SCORES_OUTDATED):
        status.export = None
    if cause.reason == Reason.OUT_OF_DISK and not status.export:
        status.requested_disk_bytes = status.planned_disk_bytes
    if cause.retry == Retry.REAPPLY and (status.checkpoint or status.export or status.artifact):
        draft.fail(_with_advice(cause, "To change an immutable field, apply a job with another name and output."))
    elif cause.retry == Retry.REAPPLY:
        draft.fail(_with_advice(cause, "The job has no checkpoint, so any field can be edited, which starts it again."))
    elif cause.retry == Retry.NEVER or (cause.retry == Retry.COUNTED_ONCE_STAGED and not has_staged):
        draft.fail(cause)
    elif cause.retry in (Retry.FREE, Retry.RELEASE):
        _restart_without_retry(draft, cause, run, clock)
    elif status.retries >= run.backoff_limit:
        draft.fail(_with_advice(cause, f"No retry is left (run.backoffLimit is {run.backoff_limit})."))
    else:
        draft.restart(cause, clock.stamp(_backoff_seconds(status.retries)))
        status.retries += 1


def reset_on_progress(status: Status) -> None:
    """Resets both budgets if the checkpoint has advanced. Storing a damaged checkpoint's step again is no advance."""
    if status.checkpoint and status.checkpoint.step > (status.highest_checkpoint_step or 0):
        status.highest_checkpoint_step = status.checkpoint.step
        status.retries = 0
        status.restarts_without_progress = None


def max_restarts_failure(status: Status, run: Run) -> Failure | None:
    """Returns the failure of a job that has been restarted too often without a newer checkpoint."""
    count = status.restarts_without_progress or 0
    last = status.condition("Running")
    if count <= run.resolved_max_restarts or last is None:
        return None
    detail = last.message.removesuffix(Reason.INTERRUPTED.fix)
    cause = f"The job was stopped {count} times without storing a newer checkpoint, last for {last.reason}: {detail}"
    return Failure.because(Reason.REACHED_MAX_RESTARTS, cause)


def _backoff_seconds(earlier_backoffs: int) -> int:
    """Returns 10, 30, 90, 270 and then always 600."""
    return int(min(10 * 3 ** min(earlier_backoffs, 4), 600))


def _with_advice(cause: Failure, advice: str) -> Failure:
    return Failure(reason=cause.reason, message=f"{cause.message} {advice}")


def _restart_without_retry(draft: StatusDraft, cause: Failure, run: Run, clock: Clock) -> None:
    status = draft.status
    earlier_restarts = status.restarts_without_progress or 0
    delay: float = _backoff_seconds(earlier_restarts - 1) if earlier_restarts else 0
    if cause.retry == Retry.RELEASE:
        # Two partly scheduled gangs that came back together would block each other again.
        jitter = zlib.crc32(f"{draft.uid}{status.restarts}".encode()) / 2**32
        delay += min(run.stall_seconds, 300) * (0.5 + jitter)
    status.restarts_without_progress = earlier_restarts + 1
    draft.restart(cause, clock.stamp(delay) if delay else None)
