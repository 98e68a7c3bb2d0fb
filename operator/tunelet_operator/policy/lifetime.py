"""A job's lifetime: `run.activeDeadlineSeconds` and `run.ttlSecondsAfterFinished`."""

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Run
from tunelet_api.status import Phase, Status
from tunelet_operator.policy.clock import Clock
from tunelet_operator.resources.names import Object


def track_active_time(status: Status, clock: Clock) -> None:
    """Updates `activeSince` and `activeSeconds`. A job is active unless it is queued, suspended or finished."""
    running = status.condition("Running")
    is_queued = running is not None and running.reason == Reason.QUEUED
    is_idle = is_queued or status.phase in (Phase.SUSPENDED, Phase.SUCCEEDED, Phase.FAILED)
    if not is_idle:
        status.active_since = status.active_since or clock.stamp()
    elif status.active_since:
        status.active_seconds = (status.active_seconds or 0) + clock.since(status.active_since)
        status.active_since = None


def track_start_and_completion(status: Status) -> None:
    """Updates `startTime` and `completionTime`."""
    status.start_time = status.start_time or status.active_since
    finished = status.condition("Finished")
    status.completion_time = finished.last_transition_time if finished else None


def check_deadline(status: Status, run: Run, clock: Clock) -> None:
    """Raises JobError if the job has used up its active deadline."""
    limit = run.active_deadline_seconds
    if not limit:
        return
    remaining = limit - (status.active_seconds or 0)
    if clock.passed(status.active_since or clock.stamp(), remaining):
        raise JobError(Reason.DEADLINE_EXCEEDED, f"The job has been active for its {limit} seconds")


def has_expired(owner: Object, status: Status, clock: Clock) -> bool:
    """Returns whether a finished job's TTL has passed.

    It reads the raw object, because the job may have failed for a spec that does not parse.
    """
    ttl = owner["spec"].get("run", {}).get("ttlSecondsAfterFinished")
    finished = status.condition("Finished")
    if ttl is None or finished is None:
        return False
    return clock.passed(finished.last_transition_time, ttl)
