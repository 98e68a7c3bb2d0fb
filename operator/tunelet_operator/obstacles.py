"""Why an attempt's pods do not start."""

import re

from tunelet_api.reasons import JobError, Reason
from tunelet_operator.names import Object
from tunelet_operator.observed import condition_of, container_statuses, has_started

_WAITING = {
    "CreateContainerConfigError": Reason.CONFIG_MISSING,
    "ErrImageNeverPull": Reason.IMAGE_UNAVAILABLE,
    "ErrImagePull": Reason.IMAGE_UNAVAILABLE,
    "ImagePullBackOff": Reason.IMAGE_UNAVAILABLE,
    "InvalidImageName": Reason.IMAGE_UNAVAILABLE,
}


def obstacle(job: Object, pods: list[Object], warnings: list[Object]) -> JobError | None:
    def warning(child: Object, reason: str) -> str | None:
        uid = child["metadata"]["uid"]
        events = [e for e in warnings if e["involvedObject"].get("uid") == uid and e.get("reason") == reason]
        return max(events, key=lambda event: event.get("lastTimestamp") or "").get("message") if events else None

    for pod in pods:
        name, scheduled = pod["metadata"]["name"], condition_of(pod, "PodScheduled")
        if scheduled.get("reason") == "Unschedulable":
            message = scheduled.get("message", "")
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
        if not has_started(pod) and (message := warning(pod, "FailedAttachVolume") or warning(pod, "FailedMount")):
            lacks = re.search("not found|non-existent", message)
            return JobError(
                Reason.CONFIG_MISSING if lacks else Reason.VOLUME_UNAVAILABLE, f"Pod {name} cannot start: {message}"
            )
    if len(pods) < job["spec"]["completions"] and (message := warning(job, "FailedCreate")):
        return JobError(Reason.CREATION_REFUSED, message)
    return None
