"""Checks the version of Kubernetes, and the operator by its Deployment and its Lease."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from pydantic import ValidationError

from tunelet.job import Object
from tunelet_api.defaults import JobDefaults
from tunelet_api.schema import Record
from tunelet_cli.doctor.finding import Finding, Level, listed

OLDEST_KUBERNETES = (1, 29)
"""The chart's kubeVersion."""
# A Lease is renewed every few seconds. The rest allows for this machine's clock.
_STALE_SECONDS = 60
_UPGRADE_CHART = "Upgrade the chart and its images (docs/install.md#upgrading)."


class _Config(Record):
    """The part of the operator's TUNELET_CONFIG that is checked."""

    trainer_image: str | None = None
    namespaces: list[str] = []
    own_name: str = ""
    job_defaults: JobDefaults = JobDefaults()


def _config(deployment: Object) -> _Config:
    for container in deployment["spec"]["template"]["spec"]["containers"]:
        for variable in container.get("env", ()):
            if variable["name"] == "TUNELET_CONFIG":
                with suppress(ValidationError):
                    return _Config.model_validate_json(variable.get("value", ""))
    return _Config()


@dataclass(frozen=True)
class Operator:
    """One release of the chart, as its Deployment shows it."""

    namespace: str
    name: str
    version: str | None
    image: str
    replicas: int
    ready_replicas: int
    lease_name: str
    trainer_image: str | None
    served_namespaces: list[str]
    """Empty means all."""
    job_defaults: JobDefaults

    @classmethod
    def of(cls, deployment: Object) -> Self:
        """Reads the operator's settings and state from its Deployment."""
        metadata = deployment["metadata"]
        config = _config(deployment)
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            version=metadata.get("labels", {}).get("app.kubernetes.io/version"),
            image=deployment["spec"]["template"]["spec"]["containers"][0]["image"],
            replicas=deployment["spec"].get("replicas", 1),
            ready_replicas=deployment.get("status", {}).get("readyReplicas", 0),
            lease_name=config.own_name or metadata["name"],
            trainer_image=config.trainer_image,
            served_namespaces=config.namespaces,
            job_defaults=config.job_defaults,
        )

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def serves(self, namespace: str) -> bool:
        """Returns whether the operator watches the namespace."""
        return not self.served_namespaces or namespace in self.served_namespaces


def _release(version: str) -> tuple[int, ...]:
    """Reads (1, 34, 3) from a version such as v1.34.3-eks-1. It is empty if the text starts with no number."""
    match = re.match(r"v?(\d+(\.\d+)*)", version)
    return tuple(map(int, match[1].split("."))) if match else ()


def check_kubernetes(git_version: str) -> Finding:
    """Checks that the API server has native sidecars and podReplacementPolicy."""
    release = _release(git_version)
    if release and release < OLDEST_KUBERNETES:
        oldest = ".".join(map(str, OLDEST_KUBERNETES))
        fix = f"Upgrade the cluster to {oldest} or later."
        return Finding(Level.ERROR, "Kubernetes", f"{git_version} is too old for a job's pods", fix)
    return Finding(Level.OK, "Kubernetes", git_version)


def check_namespace(operators: list[Operator], namespace: str) -> Finding:
    """Checks that exactly one operator serves the namespace."""
    if not operators:
        return Finding(Level.ERROR, "operator", "no Deployment found", "Install the chart (docs/install.md).")
    serving = [str(operator) for operator in operators if operator.serves(namespace)]
    if not serving:
        served = sorted({name for operator in operators for name in operator.served_namespaces})
        message = f"none serves the namespace {namespace}, only {listed(served)}"
        fix = f"Name one of those with --namespace, or add {namespace} to the chart's value `namespaces`."
        return Finding(Level.ERROR, "operator", message, fix)
    if len(serving) > 1:
        message = f"more than one serves the namespace {namespace}: {listed(serving)}"
        fix = "Uninstall all releases but one, or give each its own `namespaces`."
        return Finding(Level.ERROR, "operator", message, fix)
    return Finding(Level.OK, "operator", f"{serving[0]} serves the namespace {namespace}")


def check_version(operator: Operator, command_version: str) -> Finding:
    """Compares the chart's appVersion with this command's version."""
    subject = "operator version"
    operator_release = _release(operator.version or "")
    command_release = _release(command_version)
    if not operator_release:
        message = f"{operator} has no version in its label app.kubernetes.io/version"
        return Finding(Level.WARNING, subject, message, _UPGRADE_CHART)
    if operator_release < command_release:
        message = f"{operator.version} is older than this command, {command_version}"
        return Finding(Level.WARNING, subject, message, _UPGRADE_CHART)
    if operator_release > command_release:
        message = f"{operator.version} is newer than this command, {command_version}"
        return Finding(Level.WARNING, subject, message, f"Upgrade this command to {operator.version}.")
    return Finding(Level.OK, subject, f"{operator.version}, from the image {operator.image}")


def check_replicas(operator: Operator) -> Finding:
    """Checks that the replicas are ready. One is enough to run jobs."""
    subject = "operator replicas"
    if not operator.replicas:
        fix = "Set the chart's operator.replicas to 1 or more."
        return Finding(Level.ERROR, subject, f"{operator} is scaled to 0", fix)
    message = f"{operator.ready_replicas} of {operator.replicas} ready"
    if operator.ready_replicas >= operator.replicas:
        return Finding(Level.OK, subject, message)
    fix = f"`kubectl describe pods -n {operator.namespace} -l app.kubernetes.io/name=tunelet` shows why."
    return Finding(Level.WARNING if operator.ready_replicas else Level.ERROR, subject, message, fix)


def check_lease(operator: Operator, lease: Object | None, now: datetime) -> Finding:
    """Checks that a replica is the leader, and still renews its Lease."""
    subject = "leader election"
    logs = f"`kubectl logs -n {operator.namespace} deployment/{operator.name}`"
    spec = lease.get("spec", {}) if lease else {}
    holder = spec.get("holderIdentity")
    if not holder or not spec.get("renewTime"):
        message = f"no replica holds the Lease {operator.lease_name}, so no job starts or restarts"
        return Finding(Level.ERROR, subject, message, f"If the operator has not just started, read {logs}.")
    age = (now - datetime.fromisoformat(spec["renewTime"])).total_seconds()
    if age > _STALE_SECONDS:
        message = f"{holder} last renewed the Lease {operator.lease_name} {age:.0f} s ago"
        return Finding(Level.WARNING, subject, message, f"If this machine's clock is right, read {logs}.")
    return Finding(Level.OK, subject, f"{holder} holds the Lease")


def check_trainer_image(operator: Operator) -> Finding:
    """Names the image that new jobs get."""
    if not operator.trainer_image:
        fix = "Upgrade the release with the value trainer.image (docs/install.md#upgrading)."
        return Finding(Level.ERROR, "trainer image", f"the TUNELET_CONFIG of {operator} names none", fix)
    return Finding(Level.OK, "trainer image", operator.trainer_image)
