"""A URI as a store of files."""

from pathlib import Path

from tunelet_api.spec import Storage
from tunelet_sidecar.storage.directory import DirectoryStore
from tunelet_sidecar.storage.s3 import S3Store
from tunelet_sidecar.storage.store import Store


def open_store(uri: str, storage: Storage) -> Store:
    return S3Store(uri, storage) if uri.startswith("s3://") else DirectoryStore(Path(uri).expanduser())
