"""The observed state of one job, and accessors for the fields of its pods."""

from dataclasses import dataclass, field
from datetime import datetime

from tunelet_api.report import Outcome, Report
from tunelet_operator.resources import names
from tunelet_operator.resources.names import Object


@dataclass(frozen=True)
class Observed:
    """Everything that `decide` knows about a job."""

    owner: Object
    """The FineTuneJob."""
    now: datetime
    shared_kinds: set[str] = field(default_factory=set)
    """Which of the children that all attempts share (Service, NetworkPolicy) exist."""
    jobs: list[Object] = field(default_factory=list)
    """The batch Jobs of all attempts."""
    pods: list[Object] = field(default_factory=list)
    """The pods of all attempts."""
    report: Report | None = None
    """The live report of the current attempt's pod 0, if it answered."""
    warnings: list[Object] = field(default_factory=list)
    """Warning Events about the Jobs and pods."""
    deleted_pods: list[Object] = field(default_factory=list)
    """The most recently deleted pod 0, in its final state."""


def index_of(pod: Object) -> int:
    """Returns a pod's completion index, which is its node rank."""
    return int(pod["metadata"]["annotations"][names.INDEX_ANNOTATION])


def condition_of(obj: Object, condition_type: str) -> Object:
    """Returns an object's condition of that type, or an empty dict."""
    conditions = obj.get("status", {}).get("conditions") or ()
    return next((condition for condition in conditions if condition["type"] == condition_type), {})


def container_statuses(pod: Object) -> list[Object]:
    """Returns the statuses of a pod's init containers and containers."""
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def state_of(pod: Object, container: str, state: str) -> Object | None:
    """Returns the details of a container's `state` (waiting, running or terminated), or None if it is in another."""
    return next((status["state"].get(state) for status in container_statuses(pod) if status["name"] == container), None)


def is_scheduled(pod: Object) -> bool:
    """Returns whether a pod is bound to a node."""
    return condition_of(pod, "PodScheduled").get("status") == "True"


def has_started(pod: Object) -> bool:
    """Returns whether a pod's first container of ours, stage or export, has started."""
    container = "export" if names.is_export(pod) else "stage"
    return any(state_of(pod, container, state) is not None for state in ("running", "terminated"))


def main_container(pod: Object) -> str:
    """Returns the name of the container whose termination message is the pod's outcome."""
    return "export" if names.is_export(pod) else "trainer"


def is_deleting(pod: Object) -> bool:
    """Returns whether a pod's deletion has been requested."""
    return "deletionTimestamp" in pod["metadata"]


def is_terminal(pod: Object) -> bool:
    """Returns whether a pod has succeeded or failed."""
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def unreachable_since(pod: Object) -> str | None:
    """Returns when the node controller marked the pod not ready, if it has. A kubelet would have set a reason."""
    ready = condition_of(pod, "Ready")
    marked = ready.get("status") == "False" and not ready.get("reason")
    if marked and condition_of(pod, "ContainersReady").get("status") == "True":
        return str(ready.get("lastTransitionTime") or pod["metadata"]["creationTimestamp"])
    return None


def outcome_of(pod: Object, container: str) -> Outcome | None:
    """Parses a container's termination message. Returns None if there is none, or if it is not an outcome."""
    terminated = state_of(pod, container, "terminated") or {}
    try:
        return Outcome.from_termination_message(terminated.get("message", ""))
    except ValueError:
        return None
