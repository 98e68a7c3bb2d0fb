"""The trainer container's first process.

torchrun alone turns every exit code into 1, and kills its workers 30 s after SIGTERM, in mid-save if need be. So it
never sees that signal: the workers are asked to stop through a file, and the first real cause becomes the outcome.
"""

import os
import subprocess
import sys
import threading
import time

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Failure
from tunelet_trainer.process import log, on_stop, start_logging
from tunelet_trainer.workdir import WorkDir

_POLL_SECONDS = 0.1
# The first pod to fail stays to be read, and the Job deletes the others. That should be the one with the real cause.
_PEER_LOST_SECONDS = 15
_QUIET_AND_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


def _train(work: WorkDir, stop: threading.Event) -> int:
    torchrun = subprocess.Popen(
        [sys.executable, "-P", "-m", "tunelet_trainer.torchrun"], env=_QUIET_AND_OFFLINE | dict(os.environ)
    )
    ended = False
    while torchrun.poll() is None:
        if stop.is_set():
            work.stop_file.touch()
        nothing_to_save = stop.is_set() and not work.training_file.exists()
        if not ended and (nothing_to_save or work.first_failure()):
            ended = True
            # With a moment for torchrun to find out by itself how a worker died.
            threading.Timer(0 if nothing_to_save else 2, torchrun.terminate).start()
        time.sleep(_POLL_SECONDS)
    return torchrun.returncode


def _is_trained(work: WorkDir) -> bool:
    progress = work.report().progress
    return progress is not None and progress.step == progress.total_steps


def _run(work: WorkDir, stop: threading.Event) -> Failure | None:
    code = 0 if _is_trained(work) else _train(work, stop)
    if code == 0 and _is_trained(work):
        while not (work.report().artifact or work.first_failure() or stop.wait(_POLL_SECONDS)):
            pass
    if work.report().artifact:
        return None
    failure = work.first_failure()
    if failure and failure.reason == Reason.PEER_LOST:
        stop.wait(_PEER_LOST_SECONDS)
    if failure is None and code != 0 and not stop.is_set():
        failure = Failure.of(JobError(Reason.CRASHED, f"torchrun ended with code {code}"))
    progress = work.report().progress
    return failure or Failure.of(JobError(Reason.INTERRUPTED, f"Stopped at step {progress.step if progress else 0}"))


def main() -> int:
    work, stop = WorkDir.from_environment(), threading.Event()
    start_logging(f"trainer {work.placement.node}")
    on_stop(stop.set)
    failure = _run(work, stop)
    work.write_outcome(failure)
    if failure and not work.placement.shared_host:
        log.error("%s: %s", failure.reason, failure.message)
    # Also after an orderly stop: a pod that exits 0 counts as done.
    return 1 if failure else 0


if __name__ == "__main__":
    os._exit(main())
