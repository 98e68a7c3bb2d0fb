"""Folders whose large files stay in their store, and are read by range.

The small files of a model or a checkpoint are on disk, where transformers expects them. Its weights are mounted into
that folder, for this process only: from the store if the process has credentials, and otherwise from the sidecar.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

MAX_READ_BYTES = 8 * 2**20
"""The most that one request asks for."""
MAX_REQUESTS = 32
"""The most requests that a pod has under way."""


class RangeFile(Protocol):
    """A file that many threads can read by range."""

    @property
    def size(self) -> int: ...

    def read(self, start: int, length: int) -> bytes:
        """Returns `length` bytes from `start`, which must be within the file."""


RangeFiles = Mapping[str, RangeFile]
"""By name."""


class ByteRange(NamedTuple):
    file: str
    start: int
    length: int

    def split(self, max_length: int) -> Iterator["ByteRange"]:
        """Yields the consecutive parts of the range."""
        for offset in range(0, self.length, max_length):
            yield ByteRange(self.file, self.start + offset, min(max_length, self.length - offset))


@dataclass(frozen=True)
class LocalFile:
    path: Path
    size: int

    def read(self, start: int, length: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(length)


_mounts: dict[Path, Callable[[], RangeFiles]] = {}


def mount(folder: Path, list_files: Callable[[], RangeFiles]) -> None:
    """Adds files to a folder, in place of any earlier mount. They are listed when they are first needed."""
    _mounts[folder] = cache(list_files)


def unmount(folder: Path) -> None:
    """Removes a folder's mount, if it has one."""
    _mounts.pop(folder, None)


def is_mounted(folder: Path) -> bool:
    return folder in _mounts


def files_in(folder: Path) -> dict[str, RangeFile]:
    """Returns the files at the top of a folder: those on disk, and those that are mounted and not on disk."""
    files = dict(_mounts[folder]()) if is_mounted(folder) else {}
    for path in folder.glob("*"):
        if path.is_file():
            files[path.name] = LocalFile(path, path.stat().st_size)
    return files


def read_ahead(files: RangeFiles, ranges: Iterable[ByteRange], requests: int = MAX_REQUESTS) -> Iterator[bytes]:
    """Yields the content of each range, in order, while `requests` threads fetch the next ones.

    It is never more than `requests * MAX_READ_BYTES` ahead of the caller, apart from one longer range.
    """
    pending: deque[tuple[Future[bytes], int]] = deque()
    pending_bytes = 0
    pool = ThreadPoolExecutor(requests, "read-ahead")
    try:
        for file, start, length in ranges:
            while pending and pending_bytes + length > requests * MAX_READ_BYTES:
                pending_bytes -= pending[0][1]
                yield pending.popleft()[0].result()
            pending.append((pool.submit(files[file].read, start, length), length))
            pending_bytes += length
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
