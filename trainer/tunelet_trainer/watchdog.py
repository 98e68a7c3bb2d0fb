"""Turns a hang into a failure. Workers give a sign of life with each piece of work, and the launcher listens.

It listens from outside, since a worker that hangs in a driver, or holds the interpreter's lock, can run no thread of
its own. For the same reason the stacks come from faulthandler, which is a signal handler in C.
"""

import faulthandler
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

from tunelet_api.reasons import Reason
from tunelet_api.report import Failure
from tunelet_trainer.process import log
from tunelet_trainer.workdir import WorkDir

_SECONDS_TO_ANSWER = 1
_own: list[Path] = []


def enlist(work: WorkDir, rank: int) -> None:
    """In a worker. Its file tells its process id by name, its last sign of life by date, and takes its stack."""
    work.pulses.mkdir(exist_ok=True)
    draft, pulse = work.pulses / f".{rank}", work.pulses / f"{rank}-{os.getpid()}"
    faulthandler.register(signal.SIGUSR1, draft.open("a"))
    _own[:] = [draft.rename(pulse)]


def beat() -> None:
    for pulse in _own:
        os.utime(pulse)


def leave() -> None:
    _own.pop().unlink()


class Watchdog:
    def __init__(self, work: WorkDir) -> None:
        self._work, self._seconds = work, work.job.spec.run.stall_seconds
        self._heard: object = None
        self._since, self._warned = time.monotonic(), False

    def _pulses(self) -> dict[Path, int]:
        with suppress(FileNotFoundError):  # A worker has just left.
            return {path: path.stat().st_mtime_ns for path in sorted(self._work.pulses.glob("[0-9]*"))}
        return {}

    def check(self) -> Failure | None:
        """Ends the workers if they have stalled."""
        if not (pulses := self._pulses()) or pulses != self._heard:
            self._heard, self._since, self._warned = pulses, time.monotonic(), False
        silence = time.monotonic() - self._since
        # Also at half time: the pod whose clock runs out first takes the others with it.
        if silence < (self._seconds if self._warned else self._seconds / 2):
            return None
        places, self._warned = self._log_stacks(list(pulses), round(silence)), True
        if silence < self._seconds:
            return None
        cause = f"No process of pod {self._work.placement.node} has got on for {self._seconds} seconds: {places}"
        self._work.record_failure(failure := Failure.because(Reason.STALLED, cause))
        self._signal(list(pulses), signal.SIGKILL)
        return failure

    def _signal(self, pulses: list[Path], number: int) -> None:
        for pulse in pulses:
            with suppress(ProcessLookupError):
                os.kill(int(pulse.name.partition("-")[2]), number)

    def _log_stacks(self, pulses: list[Path], silence: int) -> str:
        """Gives where each rank stands, in a few words."""
        self._signal(pulses, signal.SIGUSR1)
        time.sleep(_SECONDS_TO_ANSWER)
        parts, places = [], []
        for pulse in filter(Path.exists, pulses):
            rank, stack = pulse.name.partition("-")[0], pulse.read_text(encoding="utf-8", errors="replace")
            os.truncate(pulse, 0)
            # The main thread comes last.
            tops = re.findall(r'first\):\n +File "(?:.*/)?(.*)", line (\d+) in (.*)', stack)
            places.append(f"rank {rank} " + ("is in {2} ({0}:{1})".format(*tops[-1]) if tops else "does not answer"))
            parts.append(f"After {silence} s without progress, {places[-1]}\n{stack}".rstrip())
            log.warning("%s", parts[-1])
        with self._work.stacks.open("a", encoding="utf-8") as file:
            file.writelines(f"{part}\n\n" for part in parts)
        self._heard = self._pulses()  # Answering is no progress.
        return "; ".join(places)
