"""What parallel transfers share: the size of a part, retries of one part, and bounds on memory.

Each transfer has threads of its own, so that one cannot queue behind another. The bounds are for the whole process.
"""

import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from tunelet_api.reasons import JobError, Reason

T = TypeVar("T")

PART_BYTES = 8 * 2**20
CONCURRENT_PARTS = 32
"""In each direction."""
RETRY_SECONDS = 60.0

_MAX_PARTS = 10_000  # S3's and Google Cloud Storage's limit for a file.
_POLL_SECONDS = 0.05


class AbandonedError(Exception):
    """An upload has stopped because its caller asked it to. Nothing of the unfinished file is stored."""


class RestartError(JobError):
    """A transfer has failed in a way that no retry of one part can fix."""

    def __init__(self, cause: str) -> None:
        super().__init__(Reason.STORAGE_UNAVAILABLE, cause)


class FileChangedError(RestartError):
    """A file was replaced or deleted while it was being read."""

    def __init__(self, uri: str) -> None:
        super().__init__(f"{uri} was replaced or deleted while it was being read")


@dataclass(frozen=True)
class UploadHooks:
    """Lets the caller of `Store.upload` see the bytes as they are sent, and stop the upload."""

    on_part: Callable[[bytes], None] = lambda _: None
    """Gets each part once, in order."""
    abandon: Callable[[], bool] = lambda: False

    def raise_if_abandoned(self) -> None:
        if self.abandon():
            raise AbandonedError


NO_HOOKS = UploadHooks()


class _Budget:
    """A semaphore that counts bytes. A part that is larger than the whole budget is admitted alone."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0
        self._changed = threading.Condition()

    def acquire(self, size: int, timeout: float) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._used or self._used + size <= self._limit, timeout):
                return False
            self._used += size
            return True

    def release(self, size: int) -> None:
        with self._changed:
            self._used -= size
            self._changed.notify_all()


_upload_budget = _Budget(CONCURRENT_PARTS * PART_BYTES)


def _release(size: int, _: object) -> None:
    _upload_budget.release(size)


def backoff(attempt: int) -> float:
    """Returns the seconds to wait after this many failures. They are jittered, so that pods do not retry in step."""
    return min(0.125 * 2.0**attempt, 4) * random.uniform(0.5, 1)


def retrying(request: Callable[[], T], is_unwanted: Callable[[], bool] = lambda: False) -> T:
    """Calls `request` again while the store is unavailable, until `RETRY_SECONDS` after its first failure."""
    deadline = None
    attempt = 0
    while True:
        try:
            return request()
        except JobError as error:
            is_outage = error.reason in (Reason.STORAGE_UNAVAILABLE, Reason.HUB_UNAVAILABLE)
            deadline = deadline or time.monotonic() + RETRY_SECONDS
            if not is_outage or isinstance(error, RestartError) or time.monotonic() >= deadline:
                raise
        attempt += 1
        time.sleep(backoff(attempt))
        if is_unwanted():
            raise AbandonedError


def part_size(file_size: int) -> int:
    """Returns the size of a file's parts. All but the last are equal, as some object stores require."""
    return PART_BYTES * (1 + file_size // (PART_BYTES * _MAX_PARTS))


def read_parts(source: Path, hooks: UploadHooks) -> Iterator[bytes]:
    """Yields a local file's parts, each after the hooks have seen it."""
    size = part_size(source.stat().st_size)
    with source.open("rb") as file:
        while True:
            hooks.raise_if_abandoned()
            part = file.read(size)
            if not part:
                return
            hooks.on_part(part)
            yield part


def send_parts(parts: Iterable[bytes], send: Callable[[int, bytes], T], hooks: UploadHooks) -> list[T]:
    """Calls `send` with each part and its number from 1, in parallel, and returns the results in order.

    A part that fails is retried while the others go on. An abandoned upload does not wait for the parts in flight.
    """
    has_ended = threading.Event()
    errors: list[BaseException] = []

    def send_part(number: int, part: bytes) -> T:
        try:
            return retrying(lambda: send(number, part), has_ended.is_set)
        except BaseException as error:
            errors.append(error)
            raise

    def raise_if_ended() -> None:
        hooks.raise_if_abandoned()
        if errors:
            raise errors[0]

    futures: list[Future[T]] = []
    pool = ThreadPoolExecutor(CONCURRENT_PARTS)
    try:
        for number, part in enumerate(parts, 1):
            raise_if_ended()
            while not _upload_budget.acquire(len(part), _POLL_SECONDS):
                raise_if_ended()
            future = pool.submit(send_part, number, part)
            future.add_done_callback(partial(_release, len(part)))
            futures.append(future)
        for future in futures:
            while wait([future], _POLL_SECONDS).not_done:
                raise_if_ended()
        return [future.result() for future in futures]
    finally:
        has_ended.set()
        pool.shutdown(wait=False, cancel_futures=True)
