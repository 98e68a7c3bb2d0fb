"""Reads a job's state in a Kueue queue. Kueue admits the batch Job by resuming it, and evicts it by suspending it."""

import json

from tunelet_api.defaults import QUEUE_LABEL
from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Failure
from tunelet_api.status import Phase, Status
from tunelet_operator.policy.observed import state_of
from tunelet_operator.resources import export_pod, names
from tunelet_operator.resources.kueue import REQUESTED_QUEUE_ANNOTATION, queue_labels
from tunelet_operator.resources.names import Object


def is_queued(job: Object) -> bool:
    """Returns whether a batch Job waits for admission."""
    return bool(job["spec"].get("suspend"))


def queue_changed(job: Object, owner: Object) -> bool:
    """Returns whether the FineTuneJob's Kueue labels have changed while its Job is queued.

    A job that has been admitted takes the new labels with its next attempt.
    """
    if not is_queued(job):
        return False
    requested: dict[str, str] = json.loads(job["metadata"]["annotations"].get(REQUESTED_QUEUE_ANNOTATION, "{}"))
    return requested != queue_labels(export_pod.as_owner(owner) if names.is_export(job) else owner)


def eviction(status: Status, pods: list[Object]) -> Failure:
    """Returns the failure for an eviction by Kueue.

    Kueue leaves no reason on the Job, but its waitForPodsReady timeout hits only pods that are not ready.
    """
    staged = bool(pods) and all(state_of(pod, "trainer", "running") is not None for pod in pods)
    if staged or status.phase in (Phase.TRAINING, Phase.PUBLISHING):
        return Failure.because(Reason.INTERRUPTED, "Kueue has evicted the job")
    cause = "Kueue has evicted the job before its pods were ready, which they are only after staging"
    return Failure.because(Reason.PODS_NOT_READY, cause)


def waiting_cause(job: Object) -> JobError:
    """Returns the `Queued` reason, with the name of the queue."""
    cause = "Waiting for Kueue to admit the job"
    queue = job["metadata"]["labels"].get(QUEUE_LABEL)
    if queue:
        cause += f" from the queue {queue}"
    return JobError(Reason.QUEUED, cause)
