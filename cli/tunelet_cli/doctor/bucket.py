"""Checks a job's output through the storage code that its pods use. It writes and deletes only its probe objects."""

import uuid
from collections.abc import Iterator

from tunelet import Client
from tunelet_api import volumes
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec, Storage
from tunelet_cli.doctor.finding import Finding, Level
from tunelet_cli.results.fetch import UnconfirmedEndpointError, storage_of_job
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.storage import is_bucket, is_volume, local_path, open_store
from tunelet_sidecar.storage.store import Store


def _probe_name() -> str:
    return f".write-test-{uuid.uuid4().hex}"


def _prove_access(store: Store) -> None:
    """Lists, writes and deletes, or raises. The folder that it lists is empty, however much the output holds."""
    store.sizes(_probe_name())
    Output(store).prove_writable()


def _check_writes(store: Store) -> Iterator[Finding]:
    """Reports what a job's notices would say of conditional writes, versioning and Object Lock."""
    try:
        notices = store.notices()
    except JobError as error:
        yield Finding(Level.ERROR, "writes", str(error), error.reason.fix)
        return
    for notice in notices:
        yield Finding(Level.WARNING, "writes", notice, "Jobs run all the same. The manual's page on storage has more.")
    if not notices:
        yield Finding(Level.OK, "conditional writes", "the object store honours them")


def _failure_from_outside(error: JobError, has_job_keys: bool, endpoint: str | None) -> Finding:
    """Reports a failure for a job on a cluster. It is a warning if the job's pods may well be unaffected."""
    if error.reason is Reason.STORAGE_UNAVAILABLE and not endpoint:
        fix = (
            "If only the cluster can reach the object store, forward its port with kubectl and name that in --endpoint."
        )
        return Finding(Level.WARNING, "bucket", str(error), fix)
    if error.reason is Reason.STORAGE_DENIED and not has_job_keys:
        fix = "Your own credentials were tried, not the job's. Log in with an identity that has the job's permissions."
        return Finding(Level.WARNING, "bucket", str(error), fix)
    return Finding(Level.ERROR, "bucket", str(error), error.reason.fix)


def _check_bucket(spec: Spec, cluster: Client | None, endpoint: str | None) -> Iterator[Finding]:
    try:
        storage, has_job_keys = storage_of_job(cluster, spec.output.uri, spec.storage.plain(), endpoint)
    except UnconfirmedEndpointError:
        message = "not checked: your own login would go to an object store that the job names"
        yield Finding(Level.WARNING, "bucket", message, f"To agree, give --endpoint {spec.storage.endpoint}")
        return
    store = open_store(spec.output.uri, storage)
    try:
        _prove_access(store)
    except JobError as error:
        if cluster:
            yield _failure_from_outside(error, has_job_keys, endpoint)
        else:
            yield Finding(Level.ERROR, "bucket", str(error), error.reason.fix)
        return
    credentials = f"the keys of the Secret {storage.secret_name}" if has_job_keys else "your own credentials"
    yield Finding(Level.OK, "bucket", f"{store.uri()} is reachable and writable, with {credentials}")
    yield from _check_writes(store)


def _check_directory(uri: str) -> Finding:
    """Probes the nearest directory that exists, so that none is left behind."""
    try:
        path = local_path(uri).resolve()
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        _prove_access(open_store(str(nearest), Storage()))
    except (JobError, OSError) as error:
        return Finding(Level.ERROR, "output", str(error), "Set output.uri to a directory that you may write to.")
    return Finding(Level.OK, "output", f"{path} is writable")


def findings(spec: Spec, cluster: Client | None, endpoint: str | None) -> Iterator[Finding]:
    """Checks `output.uri`, for a job on `cluster` or else on this machine."""
    uri = spec.output.uri
    if is_bucket(uri):
        yield from _check_bucket(spec, cluster, endpoint)
    elif cluster is None:
        yield _check_directory(uri)
    elif is_volume(uri):
        claim, _ = volumes.split(uri)
        fix = f"`kubectl get pvc {claim}` must show it; pods on several nodes need ReadWriteMany."
        yield Finding(Level.WARNING, "output", f"not checked: only the job's pods mount {uri}", fix)
