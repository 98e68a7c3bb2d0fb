"""The change from the training pods to the export pod.

The training pods ask for it, and then exit. So a job whose image does not know the export pod never gets one.
"""

from tunelet_api.report import Export
from tunelet_api.status import Status
from tunelet_operator.policy import kueue
from tunelet_operator.policy.clock import Clock
from tunelet_operator.policy.failure import SECONDS_TO_EXIT, is_gone, is_lost
from tunelet_operator.policy.observed import Observed, index_of, outcome_of
from tunelet_operator.resources import names
from tunelet_operator.resources.names import Object


def belongs(child: Object, attempt: int, status: Status) -> bool:
    """Returns whether a Job or a pod is of that attempt, and does what the job is at: training, or exporting."""
    return names.attempt_of(child) == attempt and names.is_export(child) == (status.export is not None)


def requested(observed: Observed, attempt: int) -> Export | None:
    """Returns the export that an attempt's pod 0 has left to an export pod, if it has."""
    for pod in (*observed.pods, *observed.deleted_pods):
        if names.attempt_of(pod) != attempt or index_of(pod) != 0 or names.is_export(pod):
            continue
        outcome = outcome_of(pod, "trainer")
        if outcome and outcome.export:
            return outcome.export
    return None


def training_job_to_keep(observed: Observed, status: Status, clock: Clock) -> Object | None:
    """Returns the Job that has finished training, which is kept for its logs, unless it would hold GPUs or quota."""
    jobs = [job for job in observed.jobs if not names.is_export(job)]
    if status.export is None or not jobs:
        return None
    job = max(jobs, key=names.attempt_of)
    pods = [pod for pod in observed.pods if not names.is_export(pod) and names.attempt_of(pod) == names.attempt_of(job)]
    if kueue.is_queued(job) or any(is_lost(pod, clock) for pod in pods):
        return None
    if all(is_gone(pod, clock) for pod in pods):
        return job
    # The export pod waits for these pods, so nothing has made progress since the handover.
    return None if clock.passed(status.last_progress_time or clock.stamp(), SECONDS_TO_EXIT) else job
