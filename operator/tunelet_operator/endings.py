"""Why an attempt is over.

One fault takes down the whole gang: peers lose contact, and the Job deletes the pods that are left. So every sign of
an end is given its time, and the earliest is the cause.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta

from tunelet_api.reasons import Reason
from tunelet_api.report import Failure
from tunelet_operator.names import Object
from tunelet_operator.observed import condition_of, container_statuses, outcome_of

Sign = tuple[datetime, Failure]

# The kubelet of a lost node never confirms that its pod has ended. The claim on the output shuts such a pod out.
_LOST_AFTER = timedelta(seconds=30)
# The kubelet restarts a sidecar for ever, and the pod would wait for ever with it.
_SIDECAR_RESTARTS = 4


def _exit_failure(pod: Object, container: str, ended: Object) -> Failure:
    where = f"Container {container} of pod {pod['metadata']['name']}"
    if ended.get("reason") == "OOMKilled":
        return Failure.because(Reason.OUT_OF_MEMORY, f"{where} was killed for using too much memory")
    if (outcome := outcome_of(pod, container)) and outcome.failure:
        return outcome.failure
    detail = f": {ended.get('message', '')}" if ended.get("reason") == "StartError" else ""
    return Failure.because(Reason.CRASHED, f"{where} ended with code {ended['exitCode']}{detail}")


def _signs(pod: Object) -> Iterator[Sign]:
    metadata, status = pod["metadata"], pod.get("status", {})
    name, created = metadata["name"], metadata["creationTimestamp"]
    disruption = condition_of(pod, "DisruptionTarget")
    disrupted_at = datetime.fromisoformat(disruption.get("lastTransitionTime", created))
    if status.get("reason") == "Evicted":  # By the kubelet, for the pod's own use of disk or memory: it may recur.
        yield (
            disrupted_at,
            Failure.because(Reason.NODE_PRESSURE, f"Pod {name} was evicted: {status.get('message', '')}"),
        )
        return
    if disruption.get("status") == "True":
        yield disrupted_at, Failure.because(Reason.INTERRUPTED, f"Pod {name} was evicted ({disruption.get('reason')})")
    elif status.get("phase") == "Failed" and status.get("reason"):
        cause = f"The node refused or ended pod {name} ({status['reason']}): {status.get('message', '')}"
        yield disrupted_at, Failure.because(Reason.NODE_PRESSURE, cause)

    for container in container_statuses(pod):
        ended = container["state"].get("terminated") or container.get("lastState", {}).get("terminated")
        mended = container["name"] == "sidecar" and container.get("restartCount", 0) < _SIDECAR_RESTARTS
        if ended and ended["exitCode"] and ended.get("finishedAt") and not mended:
            yield datetime.fromisoformat(ended["finishedAt"]), _exit_failure(pod, container["name"], ended)

    if deadline := metadata.get("deletionTimestamp"):
        asked = datetime.fromisoformat(deadline) - timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0))
        yield asked, Failure.because(Reason.INTERRUPTED, f"Pod {name} was deleted")


def first_cause(job: Object, pods: list[Object]) -> Failure | None:
    """None while the attempt goes on."""
    found = [(pod, sign) for pod in pods for sign in _signs(pod)]
    faults = [(pod, failure) for pod, (_, failure) in found if failure.reason != Reason.INTERRUPTED]
    if any("deletionTimestamp" not in pod["metadata"] for pod, _ in faults):
        # The Job deletes the peers of a failed pod, by a clock that may be behind that pod's node.
        found = [(p, s) for p, s in found if s[1].reason != Reason.INTERRUPTED or condition_of(p, "DisruptionTarget")]
    if any(failure.reason != Reason.PEER_LOST for _, failure in faults):
        found = [(pod, sign) for pod, sign in found if sign[1].reason != Reason.PEER_LOST]
    if found:
        return min((sign for _, sign in found), key=lambda sign: sign[0])[1]
    if any(condition_of(job, kind).get("status") == "True" for kind in ("FailureTarget", "Failed")):
        if any(pod.get("status", {}).get("phase") == "Failed" for pod in pods):
            return Failure.because(Reason.CRASHED, "A pod failed and left no cause")
        return Failure.because(Reason.INTERRUPTED, "A pod was removed")
    if condition_of(job, "Complete").get("status") == "True":
        return Failure.because(Reason.INTERRUPTED, "The pods were removed before their result was read")
    return None


def is_gone(pod: Object, now: datetime) -> bool:
    """Whether a pod can no longer do anything."""
    deadline = pod["metadata"].get("deletionTimestamp")
    lost = deadline is not None and now > datetime.fromisoformat(deadline) + _LOST_AFTER
    return lost or pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
