"""The interface that every storage backend implements."""

import hashlib
import uuid
from pathlib import Path
from typing import NamedTuple, Protocol

from tunelet_sidecar.storage.remote import RemoteFile
from tunelet_sidecar.storage.transfer import NO_HOOKS, PART_BYTES, UploadHooks


class Versioned(NamedTuple):
    """A file's content, and the version that `Store.swap` compares."""

    content: bytes
    version: str


def sha256_of(path: Path) -> str:
    """Returns the SHA-256 of a local file, in hex."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        # `hashlib.file_digest` reads 256 KiB at a time, and beside a busy thread waits for the GIL after each.
        buffer = memoryview(bytearray(min(path.stat().st_size + 1, PART_BYTES)))
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def temporary_name(folder: str, unique: str | None = None) -> str:
    """Returns a key at the top of a store, under which a file for that folder can be written before it is complete."""
    return f".tunelet-{folder}-{unique or uuid.uuid4().hex}.part"


class Store(Protocol):
    """The files under one URI, by keys that are relative to it.

    Every write is atomic. Every error is raised as a `JobError`.
    """

    def uri(self, key: str = "") -> str:
        """Returns the URI of a key, or of the store itself."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Lists a folder recursively: each file's size in bytes, by its path within the folder."""

    def files(self, folder: str) -> dict[str, RemoteFile]:
        """Lists a folder like `sizes`, and returns its files for ranged reads, each pinned to its present version."""

    def read(self, key: str) -> Versioned | None:
        """Reads a whole file, or returns None if there is none."""

    def read_range(self, key: str, start: int, length: int) -> bytes | None:
        """Reads `length` bytes from offset `start`, or returns None if there is no such file.

        As with `os.pread`, the result is shorter where the file ends first, and empty beyond its end.
        """

    def sha256(self, key: str) -> str | None:
        """Returns the SHA-256 of the stored bytes, which it reads back, or None if there is no such file."""

    def write(self, key: str, content: bytes) -> None:
        """Creates or replaces a file."""

    def swap(self, key: str, content: bytes, version: str | None) -> bool:
        """Compare-and-swap: writes only if the file still has that version or, given None, does not exist."""

    def upload(self, source: Path, key: str, hooks: UploadHooks = NO_HOOKS) -> bool:
        """Uploads a file, and never replaces one. Returns False if the key exists when the last byte arrives.

        Either way the hooks have seen all of it, unless it raises.
        """

    def in_place(self, folder: str) -> Path | None:
        """Returns the local path of a folder that can be read without a download, else None."""

    def download(self, key: str, target: Path) -> bool:
        """Copies a file to `target`. Returns False if there is no such file."""

    def delete(self, key: str) -> None:
        """Deletes a file, if it exists."""

    def abort_uploads(self, folders: tuple[str, ...]) -> None:
        """Frees the incomplete uploads that killed writers have left in these folders."""

    def notices(self) -> list[str]:
        """Returns what this store cannot guarantee or free, for a job that writes to it."""


class ObjectStore(Store, Protocol):
    """A store in a bucket, whose files must be downloaded and are therefore worth caching."""

    def versions(self, folder: str) -> dict[str, str]:
        """Lists a folder like `sizes`, with a value for each file that changes whenever its content does."""
