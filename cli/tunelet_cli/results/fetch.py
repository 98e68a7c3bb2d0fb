"""`tunelet pull`: finds a result by its job's name or its URI, downloads it and verifies its checksums."""

import base64
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from pydantic import ValidationError

from tunelet import Client, FineTuneJob
from tunelet.job import Object, without_resource_type
from tunelet_api import volumes
from tunelet_api.defaults import as_run
from tunelet_api.reasons import JobError, Reason
from tunelet_api.schema import explain
from tunelet_api.spec import Storage
from tunelet_api.stored import EXPORTS, FINAL, GGUF, MANIFEST, MERGED, REJECTED, Manifest, step_folder, step_of
from tunelet_cli.manifest import UserError
from tunelet_cli.results.folder import scratch_beside
from tunelet_cli.results.volume import VolumeStore, job_for
from tunelet_cli.secret_keys import SecretKeys, keys_for
from tunelet_sidecar.export.format import all_formats
from tunelet_sidecar.output.folders import open_folder
from tunelet_sidecar.output.reader import OutputReader, manifest_digest
from tunelet_sidecar.output.records import decode
from tunelet_sidecar.storage import (
    BUCKET_SCHEMES,
    is_bucket,
    is_path,
    is_volume,
    split_folder,
)
from tunelet_sidecar.storage.store import Store


class UnconfirmedEndpointError(UserError):
    """The user's own credentials would be sent to an endpoint that only the job names."""


def storage_at(endpoint: str | None, /, **settings: object) -> Storage:
    """Validates `storage` settings, with `--endpoint` overriding their endpoint."""
    if endpoint:
        if not endpoint.startswith(("http://", "https://")):
            raise UserError("--endpoint must begin with http:// or https://")
        settings["endpoint"] = endpoint
    try:
        return Storage.model_validate(settings)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def _load_credentials(cluster: Client, secret_name: str, keys: SecretKeys) -> bool:
    """Copies one cloud's keys from a Secret into the environment, and returns whether it had them.

    No other variable is copied, because that would let the job's author control this process.
    """
    try:
        data = cluster.api.get(cluster.api.path("secrets", secret_name)).get("data", {})
    except UserError as error:
        logging.warning("The job's own keys cannot be read: %s", error)
        return False
    if not any(data.get(variable) for variable in keys.one_of):
        return False
    for variable in [variable for variable in os.environ if variable.startswith(keys.replaces)]:
        del os.environ[variable]
    for variable in data.keys() & {*keys.one_of, *keys.others}:
        os.environ[variable] = base64.b64decode(data[variable]).decode(errors="replace").strip()
    return True


def storage_of_job(cluster: Client | None, uri: str, settings: Object, endpoint: str | None) -> tuple[Storage, bool]:
    """Sets up the credentials for a job's bucket, and returns its `storage` settings as they apply on this machine.

    The second value says whether the keys are those of the job's Secret. Without a cluster they never are.
    """
    storage = storage_at(endpoint, **settings)
    has_job_keys = False
    if cluster and storage.secret_name:
        has_job_keys = _load_credentials(cluster, storage.secret_name, keys_for(uri))
    if not has_job_keys and storage.endpoint and not endpoint:
        raise UnconfirmedEndpointError(
            f"your own login would go to the endpoint in the job; to agree, give --endpoint {storage.endpoint}"
        )
    if cluster and storage.ca_bundle and "-----BEGIN" not in storage.ca_bundle:  # It is a path in the pod.
        storage = storage.model_copy(update={"ca_bundle": None})
    return storage, has_job_keys


@dataclass(frozen=True)
class Result:
    """A stored folder to download: `final/`, an output format's folder, or a step's export."""

    parent: OutputReader
    folder: str
    """The folder's name in `parent`."""
    storage: Storage
    digest: str | None = None
    """The digest that the folder manifest must have, from the job's status."""

    @property
    def uri(self) -> str:
        return self.parent.store.uri(self.folder)

    def _unreadable(self) -> UserError:
        return UserError(f"{self.uri} has no readable {MANIFEST}, so it is not a complete result")

    def _missing(self) -> UserError:
        rejected = self.parent.manifest(REJECTED)
        if rejected and not self.parent.manifest(FINAL):
            export = self.parent.store.uri(step_folder(EXPORTS, rejected.step))
            return UserError(f"{self.uri} does not exist, because the gate has rejected the model. It is in {export}")
        output_format = all_formats().get(self.folder)
        if output_format:
            return UserError(f"{self.uri} is not there; {output_format.hint_if_missing}")
        if step_of(self.folder):
            steps = ", ".join(str(step) for step in self.parent.complete_steps(""))
            return UserError(f"{self.uri} is not there; the steps beside it are: {steps or 'none'}")
        return self._unreadable()

    def fetch(self, target: Path) -> Manifest:
        """Downloads the folder to `target` and verifies it. If `target` is the stored folder, it is only verified."""
        stored = self.parent.store.read(f"{self.folder}/{MANIFEST}")
        if stored is None:
            raise self._missing()
        manifest = decode(stored.content, Manifest, self.uri)
        if manifest is None:
            raise self._unreadable()
        if self.digest not in (None, manifest_digest(stored.content)):
            raise UserError(f"{self.uri} is no longer what this job wrote; give that URI to take it as it is now")
        try:
            self.parent.fetch(self.folder, manifest, manifest.files, target)
        except JobError as error:
            if error.reason != Reason.CHECKPOINT_INVALID:
                raise
            raise UserError(str(error)) from None
        if not (target / MANIFEST).exists():
            (target / MANIFEST).write_bytes(stored.content)
        return manifest


class _ResultOnVolume(Result):
    """A result on a PersistentVolumeClaim, which is mounted only while it is fetched."""

    def fetch(self, target: Path) -> Manifest:
        with cast(VolumeStore, self.parent.store).mounted():
            return super().fetch(target)


def _result_on_volume(cluster: Client, job: FineTuneJob, uri: str, storage: Storage, digest: str | None) -> Result:
    parent, folder = split_folder(uri)
    store = cast(Store, VolumeStore(cluster, job, parent))
    return _ResultOnVolume(OutputReader(store), folder, storage, digest)


def _find_on_volume(cluster: Client, uri: str, folder: str, storage: Storage) -> Result:
    """Tells an output from one of its folders by the name, since looking would take a pod."""
    try:
        _, path = volumes.split(uri)
    except ValueError as error:
        raise UserError(str(error)) from None
    is_folder = path.name in (FINAL, *all_formats()) or step_of(path.name) is not None
    if folder != FINAL or not is_folder:
        uri = f"{uri.rstrip('/')}/{folder}"
    return _result_on_volume(cluster, job_for(cluster, uri), uri, storage, digest=None)


def _result_at(uri: str, storage: Storage, digest: str | None = None) -> Result:
    parent, folder = open_folder(uri, storage)
    return Result(parent, folder, storage, digest)


def _result_of_job(cluster: Client, name: str, folder: str, endpoint: str | None) -> Result:
    found = cluster.get(name)
    status = found.status
    if status.phase is None:  # It has no default output yet.
        raise UserError(f"{name} has no result: it is new")
    job = as_run(found.manifest)
    uri = job["spec"]["output"]["uri"].rstrip("/")
    # The export pod's job may have its result, and yet have failed to push it or be adding to it.
    if not status.artifact and not status.export and not folder.startswith(EXPORTS):
        message = f"{name} has no result: it is {status.phase}"
        if status.checkpoint and job["spec"]["checkpoint"]["export"] == "every":
            message += f"; --step {status.checkpoint.step} takes its last checkpoint"
        raise UserError(message)
    digest = status.artifact.digest if status.artifact and folder == FINAL else None
    if is_volume(uri):
        return _result_on_volume(cluster, found, f"{uri}/{folder}", storage_at(endpoint), digest)
    storage, _ = storage_of_job(cluster, uri, job["spec"].get("storage", {}), endpoint)
    return _result_at(f"{uri}/{folder}", storage, digest)


def _selected_folder(merged: bool, step: int | None, gguf: bool) -> str:
    """Returns the folder of an output that the flags `--merged`, `--step` and `--gguf` select."""
    if gguf and (merged or step):
        raise UserError("give --gguf without --merged and --step")
    if gguf:
        return GGUF
    if merged and step:
        raise UserError("give --merged or --step, not both")
    if merged:
        return MERGED
    if step:
        return step_folder(EXPORTS, step)
    return FINAL


def find(
    source: str, cluster: Client, merged: bool, step: int | None, endpoint: str | None, gguf: bool = False
) -> Result:
    """Locates a result. `source` is a job's name, an output, or one folder of an output, such as any format's."""
    folder = _selected_folder(merged, step, gguf)
    if is_volume(source):
        return _find_on_volume(cluster, source, folder, storage_at(endpoint))
    if not is_path(source) and not is_bucket(source):
        raise UserError(f"{source} must be a job's name, a path or {BUCKET_SCHEMES}, {volumes.SCHEME}")
    if "/" not in without_resource_type(source) and not Path(source).is_dir():
        return _result_of_job(cluster, source, folder, endpoint)
    storage = storage_at(endpoint)
    in_output = _result_at(f"{source.rstrip('/')}/{folder}", storage)
    if folder != FINAL or any(map(in_output.parent.manifest, (FINAL, REJECTED))):
        return in_output
    return _result_at(source, storage)


@contextmanager
def explain_unreachable_store() -> Iterator[None]:
    """Adds a hint about port forwarding to the error of a store that cannot be reached."""
    try:
        yield
    except JobError as error:
        if error.reason != Reason.STORAGE_UNAVAILABLE:
            raise
        hint = "If the object store is inside the cluster, forward its port with kubectl and name that in --endpoint"
        raise UserError(f"{str(error).rstrip('.')}. {hint}") from None


def pull(result: Result, out: Path) -> None:
    """Downloads a result into the new or empty folder `out`, which is left untouched if anything fails."""
    with scratch_beside(out) as scratch:
        manifest = result.fetch(scratch / "files")
        (scratch / "files").replace(out.resolve())
    mebibytes = sum(file.size for file in manifest.files.values()) / 2**20
    logging.getLogger("tunelet.cli").info(
        "Step %d from %s: %d files, %.1f MiB, checksums verified",
        manifest.step,
        result.uri,
        len(manifest.files),
        mebibytes,
    )
