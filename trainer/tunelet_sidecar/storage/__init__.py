"""Opens a URI as a `Store`. No other package tells URI schemes apart: callers ask the predicates here.

A URI names a prefix in a bucket, a path on a PersistentVolumeClaim, a repository on the Hugging Face Hub (read only,
see `hub`), or a local path. To add an object store, subclass `Bucket` in a new module and list it in
`_OBJECT_STORES`. The schemes that a job manifest accepts are validated in `tunelet_api.spec.values`.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from pkgutil import resolve_name
from typing import TypeVar

from tunelet_api import volumes
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Storage
from tunelet_sidecar.storage.directory import DirectoryStore
from tunelet_sidecar.storage.store import ObjectStore, Store

T = TypeVar("T")

# Each restart waits for a store's client library to be imported, so only those that the job uses are.
_OBJECT_STORES = {
    "s3://": "tunelet_sidecar.storage.s3:S3Store",
    "gs://": "tunelet_sidecar.storage.cloud:CloudStore",
    "az://": "tunelet_sidecar.storage.cloud:CloudStore",
}
_CONCURRENT_FILES = 4

BUCKET_SCHEMES = ", ".join(_OBJECT_STORES)
"""The schemes of the object stores, as text for messages."""
HUB_SCHEME = "hf://"


def is_bucket(uri: str) -> bool:
    """Whether the URI names a key or a prefix in an object store."""
    return uri.startswith(tuple(_OBJECT_STORES))


def is_hub(uri: str) -> bool:
    """Whether the URI names a repository on the Hugging Face Hub, or a path in one."""
    return uri.startswith(HUB_SCHEME)


def is_volume(uri: str) -> bool:
    """Whether the URI names a path on a PersistentVolumeClaim."""
    return uri.startswith(volumes.SCHEME)


def is_path(uri: str) -> bool:
    """Whether the URI is a plain path, without a scheme."""
    return "://" not in uri


def is_unmounted_volume(uri: str) -> bool:
    """Whether the URI names a PersistentVolumeClaim while this process runs outside a pod, where none is mounted."""
    return is_volume(uri) and not Path(volumes.MOUNTS).is_dir()


def local_path(uri: str) -> Path:
    """Returns where a plain path, or a path on a mounted volume, is in this process's file system."""
    if not is_volume(uri):
        return Path(uri).expanduser()
    claim, path = volumes.split(uri)
    if not Path(volumes.MOUNTS, claim).is_dir():
        raise JobError(Reason.INVALID_SPEC, f"{uri} is mounted only in a job's pods; on this machine, give a path")
    return Path(volumes.MOUNTS, claim, path)


def location(uri: str) -> PurePosixPath:
    """Returns the canonical form of a URI in a bucket or on a disk, so that two URIs can be compared."""
    if is_bucket(uri):
        return PurePosixPath(uri)
    return PurePosixPath(local_path(uri).resolve())


def split_folder(uri: str) -> tuple[str, str]:
    """Returns the URI of a folder's parent, and the folder's name."""
    absolute = str(local_path(uri).resolve()) if is_path(uri) else uri.rstrip("/")
    parent, _, name = absolute.rpartition("/")
    if parent.endswith(":/"):  # The root of a bucket or a volume.
        raise JobError(Reason.INVALID_SPEC, f"{uri} names no folder")
    return parent or "/", name


def open_bucket(uri: str, storage: Storage) -> ObjectStore:
    """Returns the object store at a URI for which `is_bucket` holds."""
    scheme, separator, _ = uri.partition("://")
    store_class: Callable[[str, Storage], ObjectStore] = resolve_name(_OBJECT_STORES[scheme + separator])
    return store_class(uri, storage)


def open_store(uri: str, storage: Storage) -> Store:
    """Returns the store at a URI in a bucket, on a volume or on this machine. It sends no request."""
    if is_bucket(uri):
        return open_bucket(uri, storage)
    return DirectoryStore(local_path(uri), name=None if is_path(uri) else uri)


def for_each(transfer: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
    """Calls `transfer` for several file names at a time, and returns the results by name."""
    names = list(names)
    with ThreadPoolExecutor(_CONCURRENT_FILES) as pool:
        return dict(zip(names, pool.map(transfer, names), strict=True))
