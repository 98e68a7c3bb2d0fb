"""Reads a cluster's objects, for the other modules here to check. It changes nothing on the cluster."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import NamedTuple

from tunelet import Client, ForbiddenError, NotFoundError
from tunelet.job import Object
from tunelet_api.defaults import JobDefaults
from tunelet_api.spec import Spec
from tunelet_cli.doctor import crd, installation, job, nodes, scheduling
from tunelet_cli.doctor.finding import Finding, Level
from tunelet_cli.doctor.installation import Operator
from tunelet_cli.manifest import UserError

_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_OPERATORS = "app.kubernetes.io/name=tunelet"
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


def _get_if_exists(cluster: Client, path: str) -> Object | None:
    try:
        return cluster.api.get(path)
    except NotFoundError:
        return None


def connect(cluster: Client) -> Connection:
    """Asks the API server for its version."""
    try:
        api = cluster.api
    except UserError as error:
        fix = "Name a cluster with KUBECONFIG, --kubeconfig or --context."
        return Connection(False, Finding(Level.ERROR, "Kubernetes", str(error), fix))
    fix = "Check the kubeconfig's server, your login and the network; `kubectl version` must work."
    try:
        git_version = api.get("/version")["gitVersion"]
    except ForbiddenError as error:
        return Connection(True, _request_failed("Kubernetes", error, "get /version"))
    except UserError as error:
        return Connection(False, Finding(Level.ERROR, "Kubernetes", str(error), fix))
    except (KeyError, TypeError, ValueError):
        return Connection(
            False, Finding(Level.ERROR, "Kubernetes", "the server that answers is not a Kubernetes API server", fix)
        )
    return Connection(True, installation.check_kubernetes(git_version))


def _crd(cluster: Client) -> Iterator[Finding]:
    try:
        yield from crd.check(_get_if_exists(cluster, f"{_CRDS}/{crd.NAME}"))
    except UserError as error:
        yield _request_failed("CRD", error, "get customresourcedefinitions")


def _list_operators(cluster: Client, namespace: str) -> list[Operator]:
    """Lists the operators' Deployments. A user who may not list them all may still see the one that serves them."""
    try:
        return [Operator.of(item) for item in cluster.api.list("/apis/apps/v1/deployments", _OPERATORS)]
    except ForbiddenError:
        visible: list[Operator] = []
        for candidate in dict.fromkeys((namespace, _DEFAULT_OPERATOR_NAMESPACE)):
            with suppress(ForbiddenError):
                path = cluster.api.path("deployments", group="apps/v1", namespace=candidate)
                visible += map(Operator.of, cluster.api.list(path, _OPERATORS))
        if not any(operator.serves(namespace) for operator in visible):
            raise
        return visible


def _leader(cluster: Client, operator: Operator) -> Finding:
    path = cluster.api.path("leases", operator.lease_name, group="coordination.k8s.io/v1", namespace=operator.namespace)
    try:
        lease = _get_if_exists(cluster, path)
    except UserError as error:
        return _request_failed("leader election", error, f"get leases in the namespace {operator.namespace}")
    return installation.check_lease(operator, lease, datetime.now(UTC))


def _nodes(cluster: Client, trainer_image: str | None, spec: Spec | None) -> Iterator[Finding]:
    try:
        items = cluster.api.list("/api/v1/nodes")
    except UserError as error:
        yield _request_failed("GPU nodes", error, "list nodes")
        return
    yield from nodes.check(items, trainer_image)
    if spec:
        yield from scheduling.check(spec, items)


def _secrets(cluster: Client, spec: Spec, namespace: str) -> Iterator[Finding]:
    for use in job.secret_uses(spec):
        try:
            yield job.check_secret(use, _get_if_exists(cluster, cluster.api.path("secrets", use.name)), namespace)
        except UserError as error:
            yield _request_failed(f"Secret {use.name}", error, f"get secrets in the namespace {namespace}")


def job_defaults(cluster: Client) -> JobDefaults | None:
    """Returns the defaults that a new job would get, or None if the operator's Deployment cannot be read."""
    namespace = cluster.api.namespace
    try:
        operators = _list_operators(cluster, namespace)
    except UserError:
        return None
    return next((operator.job_defaults for operator in operators if operator.serves(namespace)), None)


def findings(cluster: Client, spec: Spec | None) -> Iterator[Finding]:
    """Checks the CRD, the operator and the nodes of a cluster that answers, and what the job needs of it."""
    namespace = cluster.api.namespace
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
