"""Parallel ranged reads of one version of a file, wherever it is stored."""

import os
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from tunelet_pod.space import require_space
from tunelet_sidecar.storage.transfer import CONCURRENT_PARTS, PART_BYTES, retrying

_READ_AHEAD = CONCURRENT_PARTS // 2  # For one stream.

# The parts that the whole process may hold in memory, beyond one for each thread that reads.
_read_ahead_slots = threading.Semaphore(CONCURRENT_PARTS)
_download_slots = threading.Semaphore(CONCURRENT_PARTS)


@dataclass(frozen=True)
class RemoteFile:
    """One version of a stored file. It is thread-safe, and never returns bytes of another version."""

    uri: str
    size: int
    version: str
    fetch: Callable[[int, int], bytes]
    """Makes one request for `length` bytes from `start`, all within the file. Raises `FileChangedError` if need be."""
    fetch_chunks: Callable[[int, int], Iterable[bytes]] | None = None
    """Like `fetch`, but yields the bytes as they arrive. A download then needs no buffer for a whole part."""

    def _parts(self, start: int, length: int) -> list[tuple[int, int]]:
        """Cuts a range, up to the file's end, at the multiples of `PART_BYTES`. Returns each start and length."""
        end = min(start + length, self.size)
        parts = []
        while start < end:
            part_end = min(start - start % PART_BYTES + PART_BYTES, end)
            parts.append((start, part_end - start))
            start = part_end
        return parts

    def _fetch_part(self, start: int, length: int, has_ended: threading.Event) -> bytes:
        return retrying(lambda: self.fetch(start, length), has_ended.is_set)

    def read(self, start: int, length: int) -> bytes:
        """Returns a range, which is shorter where the file ends first."""
        return b"".join(self.stream(start, length))

    def stream(self, start: int, length: int) -> Iterator[bytes]:
        """Yields a range in parts, in order. The next parts are fetched in parallel, as far as memory allows."""
        waiting = deque(self._parts(start, length))
        ahead: deque[Future[bytes]] = deque()
        has_ended = threading.Event()
        pool = ThreadPoolExecutor(_READ_AHEAD)

        def read_ahead() -> None:
            while waiting and len(ahead) < _READ_AHEAD and _read_ahead_slots.acquire(blocking=False):
                ahead.append(pool.submit(self._fetch_part, *waiting.popleft(), has_ended))

        try:
            while waiting or ahead:
                if ahead:
                    part = ahead[0].result()
                    ahead.popleft()
                    _read_ahead_slots.release()
                    read_ahead()
                else:  # In this thread, so that a stream advances even while others hold every slot.
                    first = waiting.popleft()
                    read_ahead()
                    part = self._fetch_part(*first, has_ended)
                yield part
        finally:
            has_ended.set()
            pool.shutdown(wait=False, cancel_futures=True)
            for future in ahead:
                future.add_done_callback(lambda _: _read_ahead_slots.release())

    def download(self, target: Path) -> None:
        """Copies the file to `target`, which appears only once it is whole."""
        target.parent.mkdir(parents=True, exist_ok=True)
        require_space(target.parent, self.size, self.uri)
        partial = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.part")
        try:
            with partial.open("wb") as file:
                self._write_parts(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _write_parts(self, descriptor: int) -> None:
        """Writes each part at its offset as it arrives, so that a slow one delays no other."""
        has_ended = threading.Event()

        def copy(start: int, length: int) -> None:
            chunks = self.fetch_chunks(start, length) if self.fetch_chunks else [self.fetch(start, length)]
            for chunk in chunks:
                written = 0
                while written < len(chunk):  # A write that fills the disk is short, and only the next one raises.
                    written += os.pwrite(descriptor, memoryview(chunk)[written:], start + written)
                start += written

        def write_part(start: int, length: int) -> None:
            with _download_slots:
                if not has_ended.is_set():
                    retrying(lambda: copy(start, length), has_ended.is_set)

        with ThreadPoolExecutor(CONCURRENT_PARTS) as pool:
            try:
                for future in as_completed([pool.submit(write_part, *part) for part in self._parts(0, self.size)]):
                    future.result()
            finally:
                has_ended.set()
