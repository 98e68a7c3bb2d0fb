"""Checks whether nodes offer the GPUs that a job requests, by the same filters as kube-scheduler.

It counts allocatable GPUs, in use or not: a job that only has to wait for its turn has nothing to fix.
"""

from collections.abc import Iterator
from typing import Literal

from pydantic import ValidationError

from tunelet.job import Object
from tunelet_api.schema import Record, explain
from tunelet_api.spec import Spec
from tunelet_cli.doctor.finding import Finding, Level, listed
from tunelet_cli.doctor.nodes import describe_gpus, gpu_counts, gpus_of, group_names, labels_of

_SUBJECT = "scheduling"


class _Toleration(Record):
    key: str | None = None
    operator: str | None = None
    value: str | None = None
    effect: str | None = None

    def tolerates(self, taint: Object) -> bool:
        if self.effect and self.effect != taint["effect"]:
            return False
        if self.key and self.key != taint["key"]:
            return False
        return self.operator == "Exists" or (self.value or "") == taint.get("value", "")


class _Requirement(Record):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: list[str] = []

    def matches(self, labels: dict[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("In", "NotIn"):
            return (value in self.values) == (self.operator == "In")
        if self.operator in ("Exists", "DoesNotExist"):
            return (value is not None) == (self.operator == "Exists")
        try:
            difference = int(value or "") - int(self.values[0])
        except (IndexError, ValueError):
            return False
        return difference > 0 if self.operator == "Gt" else difference < 0


class _Term(Record):
    match_expressions: list[_Requirement] = []
    match_fields: list[_Requirement] = []

    def matches(self, node: Object) -> bool:
        fields = {"metadata.name": node["metadata"]["name"]}
        results = [requirement.matches(labels_of(node)) for requirement in self.match_expressions]
        results += [requirement.matches(fields) for requirement in self.match_fields]
        return bool(results) and all(results)


class _NodeSelector(Record):
    node_selector_terms: list[_Term]


class _NodeAffinity(Record):
    required_during_scheduling_ignored_during_execution: _NodeSelector | None = None


class _Affinity(Record):
    node_affinity: _NodeAffinity | None = None


class _Resources(Record):
    limits: dict[str, str | int | float | None] = {}


class _Container(Record):
    name: str
    resources: _Resources = _Resources()


class _PodSpec(Record):
    """The fields of `podTemplate.spec` that decide which nodes can take the pod."""

    containers: list[_Container] = []
    node_selector: dict[str, str] | None = None
    affinity: _Affinity | None = None
    tolerations: list[_Toleration] | None = None

    def selects(self, node: Object) -> bool:
        if not (self.node_selector or {}).items() <= labels_of(node).items():
            return False
        affinity = self.affinity.node_affinity if self.affinity else None
        required = affinity.required_during_scheduling_ignored_during_execution if affinity else None
        return required is None or any(term.matches(node) for term in required.node_selector_terms)

    def untolerated(self, node: Object) -> list[Object]:
        """Finds the node's taints that keep the pod off it."""
        taints = [taint for taint in node.get("spec", {}).get("taints", ()) if taint["effect"] != "PreferNoSchedule"]
        return [taint for taint in taints if not any(each.tolerates(taint) for each in self.tolerations or ())]


class _PodTemplate(Record):
    spec: _PodSpec = _PodSpec()


def _requested(spec: Spec, pod: _PodSpec) -> dict[str, int]:
    """Counts each GPU resource of one pod. The trainer's limits in `podTemplate` win over `resources`."""
    limits = dict(spec.resources.limits)
    for container in pod.containers:
        if container.name == "trainer":
            limits |= {name: quantity or 0 for name, quantity in container.resources.limits.items()}
    return gpu_counts(limits)


def _pods_that_fit(nodes: list[Object], requested: dict[str, int]) -> int:
    return sum(min(gpus_of(node).get(name, 0) // count for name, count in requested.items()) for node in nodes)


def _is_schedulable(node: Object) -> bool:
    conditions = {condition["type"]: condition["status"] for condition in node["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and not node.get("spec", {}).get("unschedulable")


def _taint_text(taint: Object) -> str:
    value = f"={taint['value']}" if taint.get("value") else ""
    return f"{taint['key']}{value}:{taint['effect']}"


def _untolerated_taints(pod: _PodSpec, nodes: list[Object], requested: dict[str, int], pods: int) -> Finding:
    """Reports the taints without which the job would fit."""
    taints = [(taint, node) for node in nodes for taint in pod.untolerated(node)]
    groups = group_names((_taint_text(taint), node) for taint, node in taints)
    message = "the job does not tolerate " + "; ".join(f"{taint} on {names}" for taint, names in groups.items())
    fix = "Add a toleration to podTemplate.spec.tolerations"

    def is_tolerated_on_admission(taint: Object) -> bool:
        return taint["key"] in requested and taint["effect"] == "NoSchedule"

    admitted = [node for node in nodes if all(map(is_tolerated_on_admission, pod.untolerated(node)))]
    if _pods_that_fit(admitted, requested) >= pods:
        fix += ", unless the cluster's admission plugin ExtendedResourceToleration adds it."
        return Finding(Level.WARNING, _SUBJECT, message, fix)
    return Finding(Level.ERROR, _SUBJECT, message, f"{fix}.")


def _check_nodes(pod: _PodSpec, nodes: list[Object], requested: dict[str, int], pods: int) -> Finding:
    """Applies the filters in turn, and reports the first that leaves too few nodes."""
    noun = "pods" if pods > 1 else "pod"
    needs = f"the job needs {pods} {noun} with {describe_gpus(requested)}"

    large_enough = [node for node in nodes if _pods_that_fit([node], requested)]
    fitting = _pods_that_fit(large_enough, requested)
    if fitting < pods:
        fix = "Lower resources.limits or parallel.nodes, or add GPU nodes, unless an autoscaler adds them on demand."
        return Finding(Level.ERROR, _SUBJECT, f"{needs}, and the nodes can hold {fitting}", fix)

    selected = [node for node in large_enough if pod.selects(node)]
    fitting = _pods_that_fit(selected, requested)
    if fitting < pods:
        message = f"{needs}, and the nodes that match its nodeSelector and node affinity can hold {fitting}"
        return Finding(Level.ERROR, _SUBJECT, message, "Compare podTemplate with `kubectl get nodes --show-labels`.")

    schedulable = [node for node in selected if _is_schedulable(node)]
    if _pods_that_fit(schedulable, requested) < pods:
        names = [node["metadata"]["name"] for node in selected if not _is_schedulable(node)]
        message = f"{needs}, and these nodes are cordoned or not Ready: {listed(names)}"
        return Finding(Level.ERROR, _SUBJECT, message, "Uncordon or repair them; `kubectl describe node` shows why.")

    tolerated = [node for node in schedulable if not pod.untolerated(node)]
    fitting = _pods_that_fit(tolerated, requested)
    if fitting < pods:
        return _untolerated_taints(pod, schedulable, requested, pods)
    return Finding(Level.OK, _SUBJECT, f"{needs}, and the nodes can hold {fitting}")


def check(spec: Spec, nodes: list[Object]) -> Iterator[Finding]:
    """Checks that the nodes could hold all of the job's pods at once. A job without GPUs has no finding."""
    try:
        pod = _PodTemplate.model_validate(spec.pod_template).spec
        requested = _requested(spec, pod)
    except ValidationError as error:
        yield Finding(Level.ERROR, _SUBJECT, f"podTemplate.{explain(error, '; ')}", "Correct the manifest.")
        return
    except ValueError as error:
        yield Finding(Level.ERROR, _SUBJECT, f"a GPU limit: {error}", "Correct the manifest.")
        return
    if requested:
        yield _check_nodes(pod, nodes, requested, spec.parallel.nodes)
