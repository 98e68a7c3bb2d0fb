"""What Tunelet needs of a place that keeps files."""

import hashlib
from pathlib import Path
from typing import NamedTuple, Protocol


class Versioned(NamedTuple):
    content: bytes
    version: str


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Store(Protocol):
    """Keys are relative to the store's URI. A write appears whole or not at all. A fault is a `JobError`."""

    def uri(self, key: str = "") -> str: ...

    def sizes(self, folder: str) -> dict[str, int]:
        """Every file below `folder`, by its name within it."""

    def read(self, key: str) -> Versioned | None: ...

    def sha256(self, key: str) -> str | None:
        """Of the bytes as they are stored."""

    def write(self, key: str, content: bytes) -> None: ...

    def swap(self, key: str, content: bytes, version: str | None) -> bool:
        """Writes only if the key still has that version or, given None, does not exist."""

    def upload(self, source: Path, key: str) -> bool:
        """Never replaces a file: False if the key exists by the time that the last byte is there."""

    def in_place(self, folder: str) -> Path | None:
        """Where a folder can be read without downloading it."""

    def download(self, key: str, target: Path) -> bool:
        """False if there is no such file."""

    def delete(self, key: str) -> None:
        """A file that is already gone is no fault."""

    def abort_uploads(self, folders: tuple[str, ...]) -> None:
        """Frees what writers that were killed have left of their uploads to these folders."""
