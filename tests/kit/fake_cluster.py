"""Pods as Kubernetes writes them, and a fake cluster that applies the operator's plans."""

from datetime import UTC, datetime, timedelta

from tests.kit.manifests import manifest
from tunelet_api.report import Failure, Outcome, Report
from tunelet_operator.config import Config
from tunelet_operator.policy.decide import decide
from tunelet_operator.policy.events import events_for
from tunelet_operator.policy.observed import Observed
from tunelet_operator.resources import names

START = datetime(2030, 1, 1, tzinfo=UTC)


def at(second):
    """Returns the timestamp of that many seconds after `START`."""
    return (START + timedelta(seconds=second)).isoformat()


def ended(second, code=1, cause=None, report=None, **state):
    """Returns a container's terminated state, with a termination message if there is a cause or a report."""
    message = ""
    if cause or report:
        failure = Failure(reason=cause, message=cause) if cause else None
        message = Outcome(failure=failure, report=report or Report()).model_dump_json()
    return {"terminated": {"exitCode": code, "finishedAt": at(second), "message": message, **state}}


def pod(index, trainer=None, attempt=0, deleted=None, disrupted=None, more_conditions=(), **status):
    """Returns a pod that has staged and trains. `deleted` and `disrupted` are seconds, and `trainer` is a state."""
    metadata = {
        "name": f"pod-{index}",
        "uid": f"pod-{attempt}-{index}",
        "creationTimestamp": at(0),
        "labels": {names.ATTEMPT_LABEL: str(attempt)},
        "annotations": {names.INDEX_ANNOTATION: str(index)},
    }
    if deleted:
        metadata |= {"deletionTimestamp": at(deleted + 110), "deletionGracePeriodSeconds": 110}
    conditions = [{"type": "PodScheduled", "status": "True", "lastTransitionTime": at(0)}, *more_conditions]
    if disrupted:
        conditions.append({"type": "DisruptionTarget", "status": "True", "lastTransitionTime": at(disrupted)})
    containers = {
        "initContainerStatuses": [{"name": "stage", "state": ended(1, code=0)}],
        "containerStatuses": [{"name": "trainer", "state": trainer or {"running": {"startedAt": at(2)}}}],
    }
    sidecars = [{"name": name, "restartPolicy": "Always"} for name in ("sidecar", "mesh")]
    spec = {"initContainers": [{"name": "stage"}, *sidecars]}
    status = {"phase": "Running", "conditions": conditions, **containers, **status}
    return {"metadata": metadata, "spec": spec, "status": status}


def unscheduled(index):
    """Returns a pod that fits no node."""
    message = "0/3 nodes are available: 3 Insufficient nvidia.com/gpu. preemption: 0/3 nodes are available."
    refused = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    return pod(index, phase="Pending", conditions=[refused], initContainerStatuses=[], containerStatuses=[])


def unreachable(second):
    """Returns the conditions that the node controller sets on the pods of an unreachable node."""
    return [
        {"type": "Ready", "status": "False", "lastTransitionTime": at(second)},
        {"type": "ContainersReady", "status": "True"},
    ]


def staging(index, stage=None, **more):
    """Returns a pod whose first init container is in the state `stage`. By default it has run since second 1."""
    statuses = [{"name": "stage", "image": "trainer:1", "state": stage or {"running": {"startedAt": at(1)}}}]
    waiting = {"waiting": {"reason": "PodInitializing"}}
    return pod(index, waiting, **{"phase": "Pending", "initContainerStatuses": statuses} | more)


def running(status):
    """Returns the `Running` condition, which has the job's current reason."""
    return status.condition("Running")


class FakeCluster:
    """A fake cluster with one job of two nodes. A test supplies the pods, and each `step` is one reconcile."""

    def __init__(self, labels=None, defaults=None, **sections):
        self.defaults = defaults or {}
        self.owner = manifest(parallel={"nodes": 2}, **sections)
        self.owner["metadata"] |= {"namespace": "ml", "uid": "uid", "generation": 1, "labels": labels or {}}
        self.jobs = []
        self.events = []
        self.image = "trainer:1"
        self.second = 0
        self.shared_kinds = {"Service"}
        self.step()

    def step(self, *pods, after=1, report=None, deleted_pods=(), warnings=()):
        """Advances the clock by `after` seconds, reconciles with these pods, and returns the new status."""
        self.second += after
        now = START + timedelta(seconds=self.second)
        observed = Observed(
            owner=self.owner,
            now=now,
            shared_kinds=self.shared_kinds,
            jobs=self.jobs,
            pods=list(pods),
            report=report,
            warnings=list(warnings),
            deleted_pods=list(deleted_pods),
        )
        plan = decide(observed, Config(trainer_image=self.image, job_defaults=self.defaults))
        self.plan = plan
        for job in plan.create:
            job["metadata"]["uid"] = job["metadata"]["name"]
        self.jobs = [job for job in self.jobs if job not in plan.delete] + plan.create
        self.events += [event["reason"] for event in events_for(self.owner, plan.status, now)]
        self.owner["status"] = plan.status.plain()
        return plan.status

    def edit(self, **sections):
        """Replaces sections of the job's spec."""
        self.owner["spec"] |= sections
        self.owner["metadata"]["generation"] += 1

    @property
    def requeue_at(self):
        """The second of the next reconcile, if nothing else happens."""
        moment = self.plan.clock.requeue_at
        return (moment - START).total_seconds() if moment else None

    @property
    def attempts(self):
        """The attempts whose batch Jobs exist."""
        return [names.attempt_of(job) for job in self.jobs]
