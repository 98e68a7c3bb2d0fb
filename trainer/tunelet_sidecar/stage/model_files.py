"""Finds the base model's files. A directory is read in place; anything else is downloaded, or found in the cache."""

import errno
import fcntl
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tunelet_api import identity
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_sidecar.storage import HUB_SCHEME, for_each, hub, is_bucket, is_hub, is_path, local_path, open_bucket

_CONFIG_AND_TOKENIZER = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_WEIGHTS = ("*.safetensors",)
# Repositories also hold their weights in other frameworks' layouts.
_IGNORED = ("*/*", "consolidated*")
# The one subfolder that is part of the model: its templates other than the default, such as that for tools.
_NAMED_TEMPLATES = ("additional_chat_templates/*.jinja",)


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
    repo = hub.path_of(spec.model.uri)
    folder = hub.snapshot(repo, revision or spec.model.revision, wanted, _IGNORED, Reason.MODEL_NOT_FOUND, cache)
    # Patterns cannot ignore all subfolders but one. config.json is named, as huggingface_hub warns if nothing matches.
    hub.snapshot(repo, folder.name, ("config.json", *_NAMED_TEMPLATES), (), Reason.MODEL_NOT_FOUND, cache)
    return ModelSource(folder, repo, folder.name)


def _from_bucket(spec: Spec, wanted: Sequence[str], cache: Path) -> ModelSource:
    """Downloads into a folder that is named after the files' versions, so that the cache never serves a stale model."""
    store = open_bucket(spec.model.uri, spec.storage)
    versions = {name: version for name, version in store.versions("").items() if _is_model_file(name)}
    folder = cache / identity.digest([store.uri(), versions]).replace(":", "-")
    folder.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Of the pods that share a cache, one downloads.
        for path in list(folder.rglob("*")):
            if path.is_file() and path.relative_to(folder).as_posix() not in versions:
                path.unlink()  # A killed pod's partial download.
        missing = [name for name in versions if _matches(name, wanted) and not (folder / name).exists()]
        for_each(lambda name: store.download(name, folder / name), missing)
    return ModelSource(folder, spec.model.uri, version=folder.name)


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
        raise JobError(Reason.MODEL_INVALID, f"{uri} has no safetensors weights, and pickled ones are not loaded")
    return source
