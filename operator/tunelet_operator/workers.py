"""One task for each unfinished job, so that its passes never overlap.

kopf's own timers would do the same, but add a finalizer, which blocks deletion while the operator is down.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tunelet_operator.kube import ApiError

log = logging.getLogger("tunelet")

Key = tuple[str, str]


class Workers:
    def __init__(self, reconcile: Callable[[str, str], Awaitable[float | None]]) -> None:
        self._reconcile = reconcile
        self._running: dict[Key, tuple[asyncio.Task[None], asyncio.Event]] = {}

    def wake(self, namespace: str, name: str) -> None:
        key = (namespace, name)
        if key not in self._running:
            woken = asyncio.Event()
            self._running[key] = asyncio.create_task(self._work(key, woken)), woken
        self._running[key][1].set()

    async def _work(self, key: Key, woken: asyncio.Event) -> None:
        faults = 0
        while True:
            woken.clear()
            try:
                pause, faults = await self._reconcile(*key), 0
            except Exception as error:
                pause, faults = min(0.2 * 2 ** min(faults, 10), 30), faults + 1
                if not isinstance(error, ApiError) or error.code not in (404, 409):  # Those only mean: look again.
                    log.exception("%s/%s could not be reconciled", *key)
            if pause is None and not woken.is_set():
                del self._running[key]
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), pause)

    def close(self) -> None:
        for task, _ in self._running.values():
            task.cancel()
