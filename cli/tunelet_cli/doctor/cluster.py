"""Reads a cluster's objects through kubectl, for the other modules here to check. It changes nothing on the cluster."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import NamedTuple

from tunelet_api.defaults import JobDefaults
from tunelet_api.spec import Spec
from tunelet_cli.cluster.kubectl import Cluster, ForbiddenError, NotFoundError, Object
from tunelet_cli.doctor import crd, installation, job, nodes, scheduling
from tunelet_cli.doctor.finding import Finding, Level
from tunelet_cli.doctor.installation import Operator
from tunelet_cli.manifest import UserError

_OPERATORS = "--selector=app.kubernetes.io/name=tunelet"
_DEFAULT_OPERATOR_NAMESPACE = "tunelet"


class Connection(NamedTuple):
    """Whether the API server answered, and the finding about it."""

    reached: bool
    finding: Finding


def _request_failed(subject: str, error: UserError, permission: str) -> Finding:
    """Reports a request that failed. One that RBAC forbids says nothing against the cluster, and is a warning."""
    if isinstance(error, ForbiddenError):
        fix = f"Ask for the permission to {permission}, or have an administrator run this command."
        return Finding(Level.WARNING, subject, f"not checked: {error}", fix)
    return Finding(Level.ERROR, subject, f"not checked: {error}", "Check your login and the network, and try again.")


def _get_if_exists(cluster: Cluster, resource: str, name: str, *options: str) -> Object | None:
    try:
        return cluster.get(resource, *options, "--", name)
    except NotFoundError:
        return None


def connect(cluster: Cluster) -> Connection:
    """Asks the API server for its version."""
    try:
        cluster.resolve_namespace()
    except UserError as error:
        fix = "Have kubectl on PATH, and name a cluster with KUBECONFIG, --kubeconfig or --context."
        return Connection(False, Finding(Level.ERROR, "Kubernetes", str(error), fix))
    fix = "Check the kubeconfig's server, your login and the network; `kubectl version` must work."
    try:
        git_version = json.loads(cluster.run("get", "--raw=/version"))["gitVersion"]
    except ForbiddenError as error:
        return Connection(True, _request_failed("Kubernetes", error, "get /version"))
    except UserError as error:
        return Connection(False, Finding(Level.ERROR, "Kubernetes", str(error), fix))
    except (KeyError, TypeError, ValueError):
        return Connection(
            False, Finding(Level.ERROR, "Kubernetes", "the server that answers is not a Kubernetes API server", fix)
        )
    return Connection(True, installation.check_kubernetes(git_version))


def _crd(cluster: Cluster) -> Iterator[Finding]:
    try:
        yield from crd.check(_get_if_exists(cluster, "customresourcedefinitions", crd.NAME))
    except UserError as error:
        yield _request_failed("CRD", error, "get customresourcedefinitions")


def _list_operators(cluster: Cluster, namespace: str) -> list[Operator]:
    """Lists the operators' Deployments. A user who may not list them all may still see the one that serves them."""
    try:
        return [Operator.of(item) for item in cluster.get("deployments", "--all-namespaces", _OPERATORS)["items"]]
    except ForbiddenError:
        visible: list[Operator] = []
        for candidate in dict.fromkeys((namespace, _DEFAULT_OPERATOR_NAMESPACE)):
            with suppress(ForbiddenError):
                deployments = cluster.get("deployments", f"--namespace={candidate}", _OPERATORS)["items"]
                visible += map(Operator.of, deployments)
        if not any(operator.serves(namespace) for operator in visible):
            raise
        return visible


def _leader(cluster: Cluster, operator: Operator) -> Finding:
    try:
        lease = _get_if_exists(cluster, "leases", operator.lease_name, f"--namespace={operator.namespace}")
    except UserError as error:
        return _request_failed("leader election", error, f"get leases in the namespace {operator.namespace}")
    return installation.check_lease(operator, lease, datetime.now(UTC))


def _nodes(cluster: Cluster, trainer_image: str | None, spec: Spec | None) -> Iterator[Finding]:
    try:
        items = cluster.get("nodes")["items"]
    except UserError as error:
        yield _request_failed("GPU nodes", error, "list nodes")
        return
    yield from nodes.check(items, trainer_image)
    if spec:
        yield from scheduling.check(spec, items)


def _secrets(cluster: Cluster, spec: Spec, namespace: str) -> Iterator[Finding]:
    for use in job.secret_uses(spec):
        try:
            yield job.check_secret(use, _get_if_exists(cluster, "secret", use.name), namespace)
        except UserError as error:
            yield _request_failed(f"Secret {use.name}", error, f"get secrets in the namespace {namespace}")


def job_defaults(cluster: Cluster) -> JobDefaults | None:
    """Returns the defaults that a new job would get, or None if the operator's Deployment cannot be read."""
    namespace = cluster.resolve_namespace()
    try:
        operators = _list_operators(cluster, namespace)
    except UserError:
        return None
    return next((operator.job_defaults for operator in operators if operator.serves(namespace)), None)


def findings(cluster: Cluster, spec: Spec | None) -> Iterator[Finding]:
    """Checks the CRD, the operator and the nodes of a cluster that answers, and what the job needs of it."""
    namespace = cluster.resolve_namespace()
    yield from _crd(cluster)

    operators = []
    try:
        operators = _list_operators(cluster, namespace)
    except UserError as error:
        yield _request_failed("operator", error, "list deployments in all namespaces")
    else:
        yield installation.check_namespace(operators, namespace)
    trainer_image = None
    for operator in operators:
        if operator.serves(namespace):
            yield installation.check_version(operator, version("tunelet"))
            yield installation.check_replicas(operator)
            yield _leader(cluster, operator)
            yield installation.check_trainer_image(operator)
            trainer_image = operator.trainer_image

    yield from _nodes(cluster, trainer_image, spec)
    if spec:
        yield from job.check_manifest(spec)
        yield from _secrets(cluster, spec, namespace)
