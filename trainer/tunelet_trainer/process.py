"""What each of a pod's programs does about logging, being told to stop, and errors that nobody foresaw."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Failure

log = logging.getLogger("tunelet")


def start_logging(name: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {name} %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S")
    # Ours alone: at lower levels the HTTP clients log signed URLs.
    log.setLevel(logging.INFO)


def on_stop(action: Callable[[], object]) -> None:
    """Calls `action` at SIGTERM, and when the parent dies, so that a killed `tunelet run` leaves nothing behind."""
    signal.signal(signal.SIGTERM, lambda *_: action())
    parent = os.getppid()

    def watch_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        action()

    threading.Thread(target=watch_parent, daemon=True).start()


def failure_of(error: BaseException, where: str) -> Failure:
    """Only an error whose cause is unknown has its traceback logged."""
    if not isinstance(error, JobError):
        log.error("%s crashed", where, exc_info=error)
        error = JobError(Reason.CRASHED, f"{where} raised {type(error).__name__}: {error}")
    return Failure.of(error)
