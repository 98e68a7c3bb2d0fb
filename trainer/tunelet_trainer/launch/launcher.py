"""The trainer container's first process, which runs torchrun and writes the termination message.

torchrun alone turns every exit code into 1, and kills its workers 30 s after SIGTERM, in mid-save if need be. So it
never sees that signal: the workers are asked to stop through a file, and the root cause becomes the outcome.
"""

import math
import os
import subprocess
import sys
import threading
import time

from tunelet_api.reasons import Reason
from tunelet_api.report import Failure
from tunelet_pod.environment import trainer_environment
from tunelet_pod.process import failure_of, finish, start_logging
from tunelet_pod.signals import is_orphan, on_stop
from tunelet_pod.workdir import WorkDir
from tunelet_trainer.launch.watchdog import Watchdog
from tunelet_trainer.parallel import nccl

_POLL_SECONDS = 0.1
# The Job keeps the first pod that fails and deletes the others, so a pod without the root cause waits this long.
_PEER_LOST_SECONDS = 15
# The time for torchrun to find out how a worker died.
_DIAGNOSIS_SECONDS = 2
_SCORING_FAILURES = (Reason.GRADER_FAILED, Reason.GPU_OUT_OF_MEMORY)


def _train(work: WorkDir, stop: threading.Event) -> int:
    """Runs torchrun, and returns its exit code.

    A recorded failure requests a graceful stop, as SIGTERM does. After a worker's failure, torchrun ends the other
    workers by itself. After the sidecar's, they can still save a checkpoint.
    """
    torchrun = subprocess.Popen([sys.executable, "-m", "tunelet_trainer.torchrun"], env=trainer_environment(os.environ))
    watchdog = Watchdog(work)
    deadline = math.inf
    terminated = False
    while torchrun.poll() is None:
        if watchdog.check():
            return 1  # torchrun would wait forever for a worker that not even SIGKILL reaches.
        has_failed = work.has_failed()
        if stop.is_set() or has_failed:
            work.request_stop()
        is_training = work.training_started()
        if has_failed:  # No kubelet enforces a grace period on this stop.
            seconds = work.job.spec.run.grace_period_seconds if is_training else _DIAGNOSIS_SECONDS
            deadline = min(deadline, time.monotonic() + seconds)
        nothing_to_save = stop.is_set() and not is_training
        if not terminated and (nothing_to_save or time.monotonic() > deadline):
            torchrun.terminate()
            terminated = True
        time.sleep(_POLL_SECONDS)
    return torchrun.returncode


def _await_last_upload(work: WorkDir) -> Failure:
    """After a stop, waits for the last step's upload so that the outcome can report it. Returns the stop's cause.

    It waits for half the grace period at most. The sidecar continues after this container has exited.
    """
    deadline = time.monotonic() + work.job.spec.run.grace_period_seconds / 2
    progress = work.report().progress
    step = progress.step if progress else 0
    while work.has_released_checkpoint() and time.monotonic() < deadline:
        if work.has_failed() or is_orphan():
            break
        stored = work.report().checkpoint
        if stored and stored.step == step:
            break
        time.sleep(_POLL_SECONDS)
    return work.first_failure() or Failure.because(Reason.INTERRUPTED, f"Stopped after step {step}")


def _await_last_checkpoint(work: WorkDir, stop: threading.Event) -> None:
    """After scoring has failed, waits until the last step is stored, which may take longer than the grace period."""
    deadline = time.monotonic() + work.placement.stall_seconds
    while time.monotonic() < deadline and not stop.wait(_POLL_SECONDS):
        stored = work.report().checkpoint
        if stored and stored.step == work.last_step():
            return


def _await_result(work: WorkDir, stop: threading.Event) -> None:
    """Waits until the sidecar has finished or failed, or the pod is stopped."""
    while not (work.is_finished() or work.has_failed() or stop.is_set()):
        stop.wait(_POLL_SECONDS)


def _run(work: WorkDir, stop: threading.Event) -> Failure | None:
    """Trains and waits for the sidecar. Returns None once the pod has finished, else the cause of the failure."""
    work.reserve_failure()
    code = 0 if work.is_trained() and not work.needs_workers() else _train(work, stop)
    nccl.repeat_warnings(sorted(work.nccl_logs.glob("*.log")))
    if code == 0 and work.is_trained():
        _await_result(work, stop)
    if work.is_finished():
        return None
    failure = work.first_failure()
    if failure:
        if failure.reason == Reason.PEER_LOST:
            stop.wait(_PEER_LOST_SECONDS)
        elif failure.reason in _SCORING_FAILURES and work.is_trained():
            _await_last_checkpoint(work, stop)
        return failure
    if code != 0 and not stop.is_set():
        return Failure.because(Reason.CRASHED, f"torchrun ended with code {code}")
    work.request_stop()  # If it was another pod that was stopped, this pod's sidecar does not know yet.
    failure = _await_last_upload(work)
    stop.wait(_PEER_LOST_SECONDS)  # Unless this pod was told to stop, another pod requested it and has the cause.
    return failure


def main() -> None:
    """Runs the `trainer` container, and exits with its termination message written."""
    work = WorkDir.from_environment()
    stop = threading.Event()
    start_logging(f"trainer {work.placement.node}")
    on_stop(stop.set)
    try:
        failure = _run(work, stop)
    except Exception as error:
        failure = work.first_failure() or failure_of(error, "the launcher")
    finish(work, failure)
