"""Why an attempt is over.

One fault takes down the whole gang: peers lose contact, and the Job deletes the pods that are left. So every sign of
an end is given its time, and the earliest is the cause.
"""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta

from tunelet_api.reasons import Reason
from tunelet_api.report import Failure
from tunelet_operator.clock import Clock
from tunelet_operator.names import Object, attempt_of
from tunelet_operator.observed import condition_of, container_statuses, outcome_of, state_of

Sign = tuple[datetime, Failure]

# The kubelet of a lost node never confirms that its pod has ended. The claim on the output shuts such a pod out.
_LOST_SECONDS = 30
# The kubelet restarts a sidecar for ever, and the pod would wait for ever with it.
_SIDECAR_RESTARTS = 4
_SECONDS_TO_FAIL = 30
# The kubelet's words for a pod over one of its limits, and for a node that runs short.
_OF_DISK = re.compile(r"ephemeral|EmptyDir|DiskPressure|inodes")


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
        message = status.get("message", "")
        reason = Reason.OUT_OF_DISK if _OF_DISK.search(message) else Reason.NODE_PRESSURE
        yield disrupted_at, Failure.because(reason, f"Pod {name} was evicted: {message}")
        return
    if disruption.get("status") == "True":
        yield disrupted_at, Failure.because(Reason.INTERRUPTED, f"Pod {name} was evicted ({disruption.get('reason')})")
    elif status.get("phase") == "Failed" and status.get("reason"):
        cause = f"The node refused or ended pod {name} ({status['reason']}): {status.get('message', '')}"
        yield disrupted_at, Failure.because(Reason.NODE_PRESSURE, cause)

    restarting = {
        c["name"] for c in pod["spec"]["initContainers"] if c.get("restartPolicy") == "Always"
    }  # A mesh's too.
    for container in container_statuses(pod):
        ended = container["state"].get("terminated") or container.get("lastState", {}).get("terminated")
        mended = container["name"] in restarting and container.get("restartCount", 0) < _SIDECAR_RESTARTS
        if ended and ended["exitCode"] and ended.get("finishedAt") and not mended:
            yield datetime.fromisoformat(ended["finishedAt"]), _exit_failure(pod, container["name"], ended)

    if deadline := metadata.get("deletionTimestamp"):
        asked = datetime.fromisoformat(deadline) - timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0))
        yield asked, Failure.because(Reason.INTERRUPTED, f"Pod {name} was deleted")


def _has_fallen_silent(pod: Object) -> bool:
    """How the node controller marks the pods of a node that it no longer hears. A kubelet would give a reason."""
    ready = condition_of(pod, "Ready")
    unready = ready.get("status") == "False" and not ready.get("reason")
    return unready and condition_of(pod, "ContainersReady").get("status") == "True"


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
        cause = min((sign for _, sign in found), key=lambda sign: sign[0])[1]
        if cause.reason in (Reason.PEER_LOST, Reason.STALLED) and (
            lost := next(filter(_has_fallen_silent, pods), None)
        ):
            return Failure.because(Reason.INTERRUPTED, f"The node of pod {lost['metadata']['name']} stopped answering")
        return cause
    if any(condition_of(job, kind).get("status") == "True" for kind in ("FailureTarget", "Failed")):
        if any(pod.get("status", {}).get("phase") == "Failed" for pod in pods):
            return Failure.because(Reason.CRASHED, "A pod failed and left no cause")
        return Failure.because(Reason.INTERRUPTED, "A pod was removed")
    if condition_of(job, "Complete").get("status") == "True":
        return Failure.because(Reason.INTERRUPTED, "The pods were removed before their result was read")
    return None


def is_gone(pod: Object, clock: Clock) -> bool:
    """Whether a pod can no longer do anything."""
    if pod.get("status", {}).get("phase") in ("Succeeded", "Failed"):
        return True
    deadline = pod["metadata"].get("deletionTimestamp")
    return deadline is not None and clock.passed(deadline, _LOST_SECONDS)


def _is_worth_reading(pod: Object, clock: Clock) -> bool:
    """Whether it failed by itself, and so has the cause in its log. Not if some other container keeps it running."""
    faults = [moment for moment, failure in _signs(pod) if failure.reason != Reason.INTERRUPTED]
    if not faults or "deletionTimestamp" in pod["metadata"]:
        return False
    ending = state_of(pod, "trainer", "terminated") is not None
    return is_gone(pod, clock) or (ending and not clock.passed(faults[0].isoformat(), _SECONDS_TO_FAIL))


def attempt_to_keep(earlier_pods: list[Object], clock: Clock) -> int | None:
    """The last that crashed, for its log. Not with a pod on a lost node: that Job never ends, and holds its quota."""
    unended = (pod for pod in earlier_pods if pod["status"].get("phase") not in ("Succeeded", "Failed"))
    lost = {attempt_of(pod) for pod in unended if is_gone(pod, clock)}
    return max({attempt_of(pod) for pod in earlier_pods if _is_worth_reading(pod, clock)} - lost, default=None)
