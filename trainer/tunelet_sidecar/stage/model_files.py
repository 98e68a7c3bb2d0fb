"""Finds the base model's files. A directory and `model.cache` are read in place.

Of a model in a bucket or on the Hub, a pod downloads the configuration and the tokenizer, and mounts the weights.
"""

import errno
import fcntl
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from tunelet_api import identity
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import CLAIM
from tunelet_pod.mounts import mount
from tunelet_pod.space import require_space
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.storage import HUB_SCHEME, for_each, is_bucket, is_hub, is_path, local_path, open_bucket
from tunelet_sidecar.storage.remote import RemoteFile
from tunelet_sidecar.storage.transfer import FileChangedError

_CONFIG_AND_TOKENIZER = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_WEIGHTS = ("*.safetensors",)
# Repositories also hold their weights in other frameworks' layouts.
_IGNORED = ("*/*", "consolidated*")
# The one subfolder that is part of the model: its templates other than the default, such as that for tools.
_NAMED_TEMPLATES = ("additional_chat_templates/*.jinja",)
# A download under way writes far more often than this.
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class ModelSource:
    """The base model's local folder, and where it came from."""

    folder: Path
    name: str
    """As the user knows it."""
    revision: str | None = None
    """The commit of a model on the Hub."""
    version: str | None = None
    """A digest of the listing of a model in a bucket. It changes with any file, and may change with none."""


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_model_file(name: str) -> bool:
    is_named_template = name.count("/") == 1 and _matches(name, _NAMED_TEMPLATES)
    return is_named_template or not _matches(name, _IGNORED)


def _from_hub(spec: Spec, revision: str | None, wanted: Sequence[str], cache: Path | None) -> ModelSource:
    from tunelet_sidecar.storage import hub  # Other jobs need not wait for the import of its client.

    repo = hub.path_of(spec.model.uri)
    folder = hub.snapshot(repo, revision or spec.model.revision, wanted, _IGNORED, Reason.MODEL_NOT_FOUND, cache)
    # Patterns cannot ignore all subfolders but one. config.json is named, as huggingface_hub warns if nothing matches.
    hub.snapshot(repo, folder.name, ("config.json", *_NAMED_TEMPLATES), (), Reason.MODEL_NOT_FOUND, cache)
    return ModelSource(folder, repo, folder.name)


def _list_bucket(spec: Spec) -> tuple[str, dict[str, RemoteFile]]:
    """Returns the version of a model in a bucket, and its files."""
    store = open_bucket(spec.model.uri, spec.storage)
    listed = {name: file for name, file in store.files("").items() if _is_model_file(name)}
    # The job's output may have the same prefix.
    files = {name: listed[name] for name in listed.keys() - {CLAIM} if _matches(name, _CONFIG_AND_TOKENIZER + _WEIGHTS)}
    versions = {name: file.version for name, file in files.items()}
    return identity.digest([store.uri(), versions]).replace(":", "-"), files


def _delete_abandoned(folder: Path, files: Mapping[str, RemoteFile]) -> None:
    """Deletes the partial downloads of killed pods. A recent one may be that of a pod on another node."""
    for path in list(folder.rglob("*")):
        if not path.is_file() or path.relative_to(folder).as_posix() in files:
            continue
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()


def _download_once(file: RemoteFile, target: Path) -> None:
    """Keeps the copy that another pod has finished meanwhile: on NFS, replacing a file fails those who read it."""
    if target.exists():
        return
    own = target.with_name(f".{uuid.uuid4().hex}.part")
    file.download(own)
    if target.exists():
        own.unlink()
    else:
        own.replace(target)


def _from_bucket(spec: Spec, wanted: Sequence[str], cache: Path) -> ModelSource:
    """Downloads into a folder that is named after the files' versions, so that the cache never serves a stale model."""
    version, files = _list_bucket(spec)
    folder = cache / version
    folder.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("ab") as lock:
        # Of the pods that share a cache, one downloads. Where a lock holds on one node only, one on each node does.
        fcntl.flock(lock, fcntl.LOCK_EX)
        _delete_abandoned(folder, files)
        names = [name for name in files if _matches(name, wanted) and not (folder / name).exists()]
        require_space(folder, sum(files[name].size for name in names), spec.model.uri)
        for_each(lambda name: _download_once(files[name], folder / name), names)
    return ModelSource(folder, spec.model.uri, version=version)


def _from_directory(uri: str) -> ModelSource:
    folder = local_path(uri).resolve()
    if not folder.is_dir():
        hint = f"; a Hugging Face name needs {HUB_SCHEME} in front" if is_path(uri) else ""
        raise JobError(Reason.MODEL_NOT_FOUND, f"There is no directory {uri}{hint}")
    return ModelSource(folder, str(folder) if is_path(uri) else uri)


def fetch_model(spec: Spec, downloads: Path, revision: str | None, weights: bool) -> ModelSource:
    """Finds or downloads the model's configuration and tokenizer and, with `weights`, its weights.

    `revision` pins a model on the Hub, in place of `model.revision`.
    """
    uri = spec.model.uri
    wanted = (*_CONFIG_AND_TOKENIZER, *_WEIGHTS) if weights else _CONFIG_AND_TOKENIZER
    cache = local_path(spec.model.cache).resolve() if spec.model.cache else None
    try:
        if is_hub(uri):
            source = _from_hub(spec, revision, wanted, cache)
        elif is_bucket(uri):
            source = _from_bucket(spec, wanted, cache or downloads)
        else:
            source = _from_directory(uri)
    except OSError as error:
        if not cache:
            raise
        reason = Reason.STORAGE_FULL if error.errno in (errno.EDQUOT, errno.ENOSPC) else Reason.STORAGE_DENIED
        raise JobError(reason, f"Cannot use model.cache {spec.model.cache}: {error.strerror}") from None
    if not (source.folder / "config.json").is_file():
        raise JobError(Reason.MODEL_NOT_FOUND, f"There is no config.json in {uri}")
    if weights and not any(source.folder.glob("*.safetensors")):
        raise _no_weights(uri)
    return source


def _no_weights(uri: str) -> JobError:
    return JobError(Reason.MODEL_INVALID, f"{uri} has no safetensors weights, and pickled ones are not loaded")


def _weights_among(files: Mapping[str, RemoteFile]) -> dict[str, RemoteFile]:
    return {name: file for name, file in files.items() if _matches(name, _WEIGHTS) and _is_model_file(name)}


def remote_weights(spec: Spec, revision: str | None, version: str | None) -> dict[str, RemoteFile]:
    """Returns the safetensors files of the model's commit on the Hub or, in a bucket, of its `version`."""
    uri = spec.model.uri
    if is_hub(uri):
        from tunelet_sidecar.storage import hub

        return _weights_among(hub.files(hub.path_of(uri), revision or spec.model.revision, Reason.MODEL_NOT_FOUND))
    found, files = _list_bucket(spec)
    if version not in (None, found):
        raise JobError(Reason.INPUTS_DIFFER, f"{uri} has changed since this attempt began")
    return {name: _ending_attempt_if_changed(file) for name, file in _weights_among(files).items()}


def _ending_attempt_if_changed(file: RemoteFile) -> RemoteFile:
    """No retry brings a replaced file back. The next attempt's `stage` finds out whether the weights are the same."""

    def fetch(start: int, length: int) -> bytes:
        try:
            return file.fetch(start, length)
        except FileChangedError as error:
            raise JobError(Reason.INPUTS_DIFFER, str(error)) from None

    return replace(file, fetch=fetch, fetch_chunks=None)


def stage_model(work: WorkDir, revision: str | None) -> ModelSource:
    """Makes the whole model readable in this process: in place if it can be, and otherwise by range.

    `tunelet run` keeps a model from the Hub in the user's Hugging Face cache, for the next run.
    """
    spec = work.job.spec
    uri = spec.model.uri
    is_remote = is_bucket(uri) or (is_hub(uri) and not work.placement.shared_host)
    if spec.model.cache or not is_remote:
        return fetch_model(spec, work.inputs, revision, weights=True)
    source = fetch_model(spec, work.inputs, revision, weights=False)
    if any(source.folder.glob("*.safetensors")):  # `podTemplate` has brought a Hugging Face cache.
        return fetch_model(spec, work.inputs, source.revision, weights=True)
    weights = remote_weights(spec, source.revision, source.version)
    if not weights:
        raise _no_weights(uri)
    mount(source.folder, lambda: weights)
    return source
