"""Why an attempt's pods do not start."""

import re

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Failure, Report
from tunelet_operator.clock import Clock
from tunelet_operator.names import Object
from tunelet_operator.observed import condition_of, container_statuses, has_started, is_scheduled, state_of

WARNINGS = ("FailedAttachVolume", "FailedCreate", "FailedMount")
"""The causes that Kubernetes tells in an event, and nowhere else."""

_WAITING = {
    "CreateContainerConfigError": Reason.CONFIG_MISSING,
    "ErrImageNeverPull": Reason.IMAGE_UNAVAILABLE,
    "ErrImagePull": Reason.IMAGE_UNAVAILABLE,
    "ImagePullBackOff": Reason.IMAGE_UNAVAILABLE,
    "InvalidImageName": Reason.IMAGE_UNAVAILABLE,
}


def refusal(message: str) -> JobError:
    """Without the pod's random name, which differs in every try and would have the status written each time."""
    message = re.sub(r'^(\(combined from similar events\): )?Error creating: (pods "[^"]*" is)?', "A pod is", message)
    if absent := re.search(r'serviceaccount "[^"]+" not found', message):
        return JobError(Reason.CONFIG_MISSING, f"The pods cannot be created: {absent[0]}")
    return JobError(Reason.QUOTA_EXCEEDED if "exceeded quota" in message else Reason.CREATION_REFUSED, message)


def _warning(warnings: list[Object], child: Object, *reasons: str) -> str | None:
    uid = child["metadata"]["uid"]
    events = [e for e in warnings if e["involvedObject"].get("uid") == uid and e.get("reason") in reasons]
    return max(events, key=lambda event: event.get("lastTimestamp") or "").get("message") if events else None


def _of_pod(pod: Object, warnings: list[Object]) -> JobError | None:
    name, scheduled = pod["metadata"]["name"], condition_of(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        # The scheduler's thoughts on preemption say nothing that a user can act on.
        message = re.split(r" (?:no new claims to deallocate, )?preemption:", scheduled.get("message", ""))[0]
        if absent := re.search(r'persistentvolumeclaim "[^"]+" not found', message):
            return JobError(Reason.CONFIG_MISSING, f"Pod {name} cannot start: {absent[0]}")
        unfit = Reason.VOLUME_UNAVAILABLE if "PersistentVolumeClaim" in message else Reason.UNSCHEDULABLE
        return JobError(unfit, f"Pod {name} fits no node: {message}")
    for container in container_statuses(pod):
        waiting = container["state"].get("waiting", {})
        if reason := _WAITING.get(waiting.get("reason")):
            # While pulls are retried, the kubelet's own words go back and forth.
            pulling = reason == Reason.IMAGE_UNAVAILABLE
            cause = f"the image {container['image']} cannot be pulled" if pulling else waiting.get("message")
            return JobError(reason, f"Pod {name} cannot start: {cause}")
    if not has_started(pod) and (said := _warning(warnings, pod, "FailedAttachVolume", "FailedMount")):
        lacks = re.search("not found|non-existent", said)
        return JobError(
            Reason.CONFIG_MISSING if lacks else Reason.VOLUME_UNAVAILABLE, f"Pod {name} cannot start: {said}"
        )
    return None


def _first(job: Object, pods: list[Object], warnings: list[Object]) -> JobError | None:
    if error := next(filter(None, (_of_pod(pod, warnings) for pod in pods)), None):
        return error
    short = len(pods) < job["spec"]["completions"]
    return refusal(message) if short and (message := _warning(warnings, job, "FailedCreate")) else None


def obstacle(job: Object, pods: list[Object], warnings: list[Object]) -> JobError | None:
    error, placed = _first(job, pods, warnings), sum(map(is_scheduled, pods))
    if error and error.reason == Reason.UNSCHEDULABLE and placed:
        return JobError(Reason.GANG_INCOMPLETE, f"{placed} of {job['spec']['completions']} pods have a node. {error}")
    return error


def half_gang(job: Object, pods: list[Object], warnings: list[Object], clock: Clock, seconds: int) -> Failure | None:
    """Once some pods have held their nodes for that long, and others have none or cannot start on theirs."""
    placed, started, nodes = list(filter(is_scheduled, pods)), sum(map(has_started, pods)), job["spec"]["completions"]
    if not (0 < len(placed) < nodes or 0 < started < nodes):
        return None
    # A gang that got its last node a moment ago has the whole time again, to pull its image.
    moments = [condition_of(pod, "PodScheduled")["lastTransitionTime"] for pod in placed]
    if not clock.passed(max(moments) if len(placed) == nodes else min(moments), seconds):
        return None
    cause = f"After {seconds} seconds only {started} of {nodes} pods had started, so their nodes are freed for a while"
    return Failure.because(Reason.GANG_INCOMPLETE, f"{cause}. {_first(job, pods, warnings) or ''}")


def unmet(job: Object, pods: list[Object], report: Report | None, clock: Clock, seconds: int) -> Failure | None:
    """A pod cannot time the rendezvous itself, since it does not know whether its peers are still staging."""
    starts = [running["startedAt"] for pod in pods if (running := state_of(pod, "trainer", "running"))]
    if (
        report
        and report.awaits_peers
        and len(starts) == job["spec"]["completions"]
        and clock.passed(max(starts), seconds)
    ):
        cause = f"All trainers have run for {seconds} seconds without meeting at the rendezvous on pod 0's port 29500"
        return Failure.because(Reason.PEER_LOST, cause)
    return None
