"""What all object stores have in common: keys, listings, reads in parts, and the reason for each HTTP status."""

import hashlib
from abc import ABC, abstractmethod
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Storage
from tunelet_sidecar.storage.remote import RemoteFile
from tunelet_sidecar.storage.transfer import FileChangedError

_DENIED = {"AuthorizationHeaderMalformed", "ExpiredToken", "InvalidToken"}
# These have the status 400, but are transient.
_TRANSIENT = {
    *("BadDigest", "IncompleteBody", "InvalidPart", "RequestTimeout", "XAmzContentSHA256Mismatch"),
    *("SlowDown", "Throttling", "ThrottlingException", "TokenRefreshRequired", "InvalidBlockList"),
}


class NotFoundError(Exception):
    """The object to read does not exist."""


class RangeError(JobError):
    """The range to read starts beyond the end of the object."""

    def __init__(self, what: str) -> None:
        super().__init__(Reason.STORAGE_REFUSED, f"{what}: the object store answered 416 InvalidRange")


class PreconditionError(Exception):
    """A conditional write lost to another writer."""


def reason_of(status: int, code: str) -> Reason:
    """Returns the failure reason for an error response, given its status and the code in its body."""
    if status == 507 or "QuotaExceeded" in code:
        return Reason.STORAGE_FULL
    if code.startswith(("BlobImmutable", "RetentionPolicy")):  # Azure answers 409, and Google 403.
        return Reason.STORAGE_REFUSED
    if status in (401, 403) or code in _DENIED:
        return Reason.STORAGE_DENIED
    is_server_error = status >= 500 and status != 501
    if is_server_error or code in _TRANSIENT or status in (200, 404, 408, 409, 412, 429, 499):
        return Reason.STORAGE_UNAVAILABLE
    return Reason.STORAGE_REFUSED


def unconditional_writes_notice(uri: str) -> str:
    """Returns the notice for a bucket that ignores or refuses conditions."""
    return (
        f"{uri} has no conditional writes, so two jobs that start on it at the same moment, or a replaced pod that is "
        "still uploading, can overwrite each other's files; give each job an output of its own"
    )


class Stat(NamedTuple):
    """An object's size, and its ETag, which changes with the content but is not always a checksum of it."""

    size: int
    etag: str


class Bucket(ABC):
    """Implements the reading half of `ObjectStore` on three requests. A subclass adds those, and the writing half."""

    def __init__(self, uri: str, storage: Storage) -> None:
        self._scheme, _, path = uri.partition("://")
        self._bucket, _, prefix = path.partition("/")
        self._prefix = prefix.strip("/")
        self._storage = storage

    @abstractmethod
    def _list(self, folder: str) -> dict[str, Stat]:
        """Lists a folder recursively, by each file's path within it."""

    @abstractmethod
    def _stat(self, key: str) -> Stat | None:
        """Describes a file, or returns None if there is none."""

    @abstractmethod
    def _get_range(self, key: str, start: int, length: int) -> tuple[bytes, str] | None:
        """Returns a range that is not empty, and the file's ETag, or None if there is no such file.

        Both are empty if the range starts beyond the file's end.
        """

    def _key(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def uri(self, key: str = "") -> str:
        return f"{self._scheme}://{self._bucket}/{self._key(key)}"

    def sizes(self, folder: str) -> dict[str, int]:
        return {name: stat.size for name, stat in self._list(folder).items()}

    def versions(self, folder: str) -> dict[str, str]:
        return {name: file.version for name, file in self.files(folder).items()}

    def files(self, folder: str) -> dict[str, RemoteFile]:
        return {name: self._open(f"{folder}/{name}".lstrip("/"), stat) for name, stat in self._list(folder).items()}

    def _open(self, key: str, stat: Stat) -> RemoteFile:
        return RemoteFile(self.uri(key), stat.size, f"{stat.size} {stat.etag}", partial(self._fetch, key, stat.etag))

    def _fetch(self, key: str, etag: str, start: int, length: int) -> bytes:
        """Compares the ETag of the response instead of sending `If-Match`, which not every object store honours."""
        found = self._get_range(key, start, length)
        if found is None or found[1].strip('"') != etag.strip('"'):  # Azure quotes it in a header, not in a listing.
            raise FileChangedError(self.uri(key))
        content = found[0]
        if len(content) != length:
            raise JobError(Reason.STORAGE_UNAVAILABLE, f"Cannot read {self.uri(key)}: the response was cut short")
        return content

    def read_range(self, key: str, start: int, length: int) -> bytes | None:
        found = self._get_range(key, start, max(length, 1))  # HTTP has no empty range.
        return found[0][:length] if found else None

    def sha256(self, key: str) -> str | None:
        stat = self._stat(key)
        if stat is None:
            return None
        digest = hashlib.sha256()
        for part in self._open(key, stat).stream(0, stat.size):
            digest.update(part)
        return digest.hexdigest()

    def in_place(self, folder: str) -> None:
        return None

    def download(self, key: str, target: Path) -> bool:
        stat = self._stat(key) if self._key(key) else None
        if stat is None:
            return False
        self._open(key, stat).download(target)
        return True
