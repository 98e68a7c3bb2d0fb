"""What Tunelet needs of a place that keeps files."""

from pathlib import Path
from typing import NamedTuple, Protocol


class Versioned(NamedTuple):
    content: bytes
    version: str


class Store(Protocol):
    """Keys are relative to the store's URI. A write appears whole or not at all. A fault is a `JobError`."""

    def uri(self, key: str = "") -> str: ...

    def sizes(self, folder: str) -> dict[str, int]:
        """Every file below `folder`, by its name within it."""

    def read(self, key: str) -> Versioned | None: ...

    def write(self, key: str, content: bytes) -> None: ...

    def swap(self, key: str, content: bytes, version: str | None) -> bool:
        """Writes only if the key still has that version or, given None, does not exist."""

    def upload(self, source: Path, key: str) -> None: ...

    def download(self, key: str, target: Path) -> bool:
        """False if there is no such file."""

    def delete(self, key: str) -> None:
        """A file that is already gone is no fault."""
