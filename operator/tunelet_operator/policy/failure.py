"""The failure policy: finds the root cause that ended an attempt. `retry` then decides whether the job restarts.

One fault takes down the whole gang: peers lose contact, and the Job deletes the remaining pods. So every failure
signal carries a time, and the earliest is the cause.
"""

import os
import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from tunelet_api.reasons import Reason, Retry
from tunelet_api.report import Failure
from tunelet_operator.policy.clock import Clock
from tunelet_operator.policy.observed import (
    condition_of,
    container_statuses,
    is_deleting,
    is_terminal,
    main_container,
    outcome_of,
    state_of,
    unreachable_since,
)
from tunelet_operator.resources.names import Object, attempt_of

SECONDS_TO_EXIT = 120
"""How long pods may keep running once their work is done."""
# The kubelet of a lost node never confirms that its pod has ended. The output lock shuts such a pod out.
_LOST_AFTER_SECONDS = 30
# The kubelet restarts a sidecar for ever, and the pod would wait for ever with it.
_MAX_SIDECAR_RESTARTS = 4
# How long a pod may take to reach the phase Failed after its first fault.
_SECONDS_TO_FAIL = 30
# The node controller notices a lost node within 55 s, and a pod that has lost a peer exits 15 s after the loss.
_NODE_STATUS_DELAY_SECONDS = 60
_SIGKILL_EXIT_CODE = 137
# The kubelet's reasons for terminating or rejecting a pod through no fault of the pod's.
_NODE_REASONS = ("Terminated", "NodeShutdown", "Preempting")
# Matches the kubelet's eviction messages about disk, both for a pod over its limit and for a node that runs short.
_DISK_EVICTION = re.compile(r"ephemeral|EmptyDir|DiskPressure|inodes")


class FailureSignal(NamedTuple):
    """One piece of evidence in a pod that its attempt is over."""

    time: datetime
    failure: Failure

    @property
    def is_fault(self) -> bool:
        """Whether something went wrong in the pod, as opposed to an interruption from outside."""
        return self.failure.reason != Reason.INTERRUPTED


def _container_failure(pod: Object, container: str, terminated: Object) -> Failure:
    """Explains a container's non-zero exit, by its termination message if it wrote one."""
    subject = f"Container {container} of pod {pod['metadata']['name']}"
    if terminated.get("reason") == "OOMKilled":
        return Failure.because(Reason.OUT_OF_MEMORY, f"{subject} was killed for using too much memory")
    outcome = outcome_of(pod, container)
    if outcome and outcome.failure:
        return outcome.failure
    if terminated["exitCode"] == os.EX_IOERR:
        cause = f"{subject} failed, and had no disk space for its termination message"
        return Failure.because(Reason.OUT_OF_DISK, cause)
    cause = f"{subject} ended with code {terminated['exitCode']}"
    if terminated.get("reason") == "StartError":
        cause += f": {terminated.get('message', '')}"
    return Failure.because(Reason.CRASHED, cause)


def _container_signals(pod: Object) -> Iterator[FailureSignal]:
    # Ours, and any that a service mesh has injected.
    sidecars = {c["name"] for c in pod["spec"]["initContainers"] if c.get("restartPolicy") == "Always"}
    for container in container_statuses(pod):
        if container["name"] in sidecars and container.get("restartCount", 0) < _MAX_SIDECAR_RESTARTS:
            continue
        terminated = container["state"].get("terminated") or container.get("lastState", {}).get("terminated")
        if terminated and terminated["exitCode"] and terminated.get("finishedAt"):
            finished_at = datetime.fromisoformat(terminated["finishedAt"])
            yield FailureSignal(finished_at, _container_failure(pod, container["name"], terminated))


def _signals(pod: Object) -> Iterator[FailureSignal]:
    """Yields a pod's disruption, its failed containers and its deletion."""
    metadata = pod["metadata"]
    name = metadata["name"]
    status = pod.get("status", {})
    message = status.get("message", "")
    disruption = condition_of(pod, "DisruptionTarget")
    disrupted_at = datetime.fromisoformat(disruption.get("lastTransitionTime", metadata["creationTimestamp"]))
    if status.get("reason") == "Evicted":  # By the kubelet, for the pod's use of disk or memory, so it may recur.
        reason = Reason.OUT_OF_DISK if _DISK_EVICTION.search(message) else Reason.NODE_PRESSURE
        yield FailureSignal(disrupted_at, Failure.because(reason, f"Pod {name} was evicted: {message}"))
        return
    if disruption.get("status") == "True":
        cause = f"Pod {name} was evicted ({disruption.get('reason')})"
        yield FailureSignal(disrupted_at, Failure.because(Reason.INTERRUPTED, cause))
    elif status.get("phase") == "Failed" and status.get("reason"):
        cause = f"The node refused or ended pod {name} ({status['reason']}): {message}"
        yield FailureSignal(disrupted_at, Failure.because(Reason.NODE_PRESSURE, cause))

    yield from _container_signals(pod)

    if is_deleting(pod):
        # deletionTimestamp is the end of the grace period, not the time of the request.
        grace_period = timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0))
        requested_at = datetime.fromisoformat(metadata["deletionTimestamp"]) - grace_period
        yield FailureSignal(requested_at, Failure.because(Reason.INTERRUPTED, f"Pod {name} was deleted"))


def _node_disruption(pod: Object) -> Failure | None:
    """Detects a node's shutdown or reboot. It has no useful time: the kubelet reports it after the containers exit."""
    name = pod["metadata"]["name"]
    status = pod.get("status", {})
    if status.get("phase") == "Failed" and status.get("reason") in _NODE_REASONS:
        cause = f"The node ended pod {name} ({status['reason']}): {status.get('message', '')}"
        return Failure.because(Reason.INTERRUPTED, cause)
    for container in ("stage", main_container(pod)):
        terminated = state_of(pod, container, "terminated") or {}
        # What containerd reports for a container that was running when the node went down.
        if terminated.get("reason") == "Unknown" and terminated["exitCode"] == 255:
            return Failure.because(Reason.INTERRUPTED, f"The node of pod {name} was restarted")
    return None


def node_lost(pod: Object) -> Failure:
    """Returns the failure for a pod whose node is unreachable."""
    return Failure.because(Reason.INTERRUPTED, f"The node of pod {pod['metadata']['name']} stopped answering")


def _earliest_signal(pods: list[Object]) -> FailureSignal | None:
    """Returns the gang's earliest signal, leaving out those that are only effects of another."""
    signals = [(pod, signal) for pod in pods for signal in _signals(pod)]
    faults = [(pod, signal) for pod, signal in signals if signal.is_fault]
    if any(not is_deleting(pod) for pod, _ in faults):
        # The Job deletes the peers of a failed pod, by a clock that may be behind that of the pod's node.
        signals = [(pod, signal) for pod, signal in signals if signal.is_fault or condition_of(pod, "DisruptionTarget")]
    if any(signal.failure.reason != Reason.PEER_LOST for _, signal in faults):
        signals = [(pod, signal) for pod, signal in signals if signal.failure.reason != Reason.PEER_LOST]
    return min((signal for _, signal in signals), key=lambda signal: signal.time, default=None)


def _batch_job_failure(job: Object, pods: list[Object]) -> Failure | None:
    """Explains a batch Job that has ended although none of its pods shows why."""
    if any(condition_of(job, name).get("status") == "True" for name in ("FailureTarget", "Failed")):
        if any(pod.get("status", {}).get("phase") == "Failed" for pod in pods):
            return Failure.because(Reason.CRASHED, "A pod failed and left no cause")
        return Failure.because(Reason.INTERRUPTED, "A pod was removed")
    if condition_of(job, "Complete").get("status") == "True":
        return Failure.because(Reason.INTERRUPTED, "The pods were removed before their result was read")
    return None


def first_cause(job: Object, pods: list[Object]) -> Failure | None:
    """Returns the root cause that ended an attempt, or None while the attempt is running."""
    for pod in pods:
        disruption = _node_disruption(pod)
        if disruption:
            return disruption
    signal = _earliest_signal(pods)
    if signal is None:
        return _batch_job_failure(job, pods)
    unreachable_pod = next(filter(unreachable_since, pods), None)
    if unreachable_pod and signal.failure.retry == Retry.COUNTED:
        return node_lost(unreachable_pod)
    return signal.failure


def awaits_node_status(cause: Failure, pods: list[Object], clock: Clock) -> bool:
    """Returns whether to wait before counting a retry: a node's loss or shutdown shows later than its effects."""
    trainers = [state_of(pod, main_container(pod), "terminated") for pod in pods if not is_terminal(pod)]
    peer_seems_alive = cause.reason == Reason.PEER_LOST and None in trainers
    exit_codes = [terminated["exitCode"] for terminated in trainers if terminated]
    was_killed = cause.reason == Reason.CRASHED and _SIGKILL_EXIT_CODE in exit_codes
    if not (peer_seems_alive or was_killed):
        return False
    times = [signal.time for pod in pods for signal in _signals(pod)]
    if not times:
        return False
    return not clock.passed(min(times).isoformat(), _NODE_STATUS_DELAY_SECONDS)


def is_lost(pod: Object, clock: Clock) -> bool:
    """Returns whether a pod is stuck terminating. Its Job then never finishes, and holds its quota."""
    if not is_deleting(pod) or is_terminal(pod):
        return False
    if unreachable_since(pod) is not None:
        return True
    return clock.passed(pod["metadata"]["deletionTimestamp"], _LOST_AFTER_SECONDS)


def is_gone(pod: Object, clock: Clock) -> bool:
    """Returns whether a pod can no longer do anything."""
    return is_terminal(pod) or is_lost(pod, clock)


def _has_crash_log(pod: Object, clock: Clock) -> bool:
    """Returns whether a pod failed by itself, and so has the cause in its log.

    A pod that some other container keeps running does not count, since it would hold its GPUs.
    """
    fault_times = [signal.time for signal in _signals(pod) if signal.is_fault]
    if not fault_times or is_deleting(pod):
        return False
    if is_gone(pod, clock):
        return True
    trainer_exited = state_of(pod, main_container(pod), "terminated") is not None
    return trainer_exited and not clock.passed(fault_times[0].isoformat(), _SECONDS_TO_FAIL)


def attempt_to_keep(earlier_pods: list[Object], clock: Clock) -> int | None:
    """Returns the last attempt that crashed and has no lost pod. Its Job is kept, for the logs."""
    lost = {attempt_of(pod) for pod in earlier_pods if is_lost(pod, clock)}
    crashed = {attempt_of(pod) for pod in earlier_pods if _has_crash_log(pod, clock)}
    return max(crashed - lost, default=None)
