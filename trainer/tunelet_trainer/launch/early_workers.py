"""Starts a pod's workers before torchrun would, so that their imports overlap with its own and with the rendezvous.

An early worker is a new interpreter, not a fork, since a library may start CUDA when it is imported. It gets the rest
of its environment on its standard input, at the moment when torchrun would have started it. Nothing here needs torch.
"""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

from tunelet_pod.workdir import WorkDir

WORKER = (sys.executable, "-u", "-m", "tunelet_trainer.worker")
EARLY_FLAG = "--early"

# Libraries may read these when they are imported.
_READ_ON_IMPORT = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
_POLL_SECONDS = 0.05


def thread_count(work: WorkDir, processes: int) -> str:
    """Returns the default of OMP_NUM_THREADS for each of the pod's workers."""
    return str(max(1, work.placement.cpus // processes))


class EarlyWorkers:
    """Starts as many workers as the job is expected to need. On exit, it kills those that torchrun has not taken."""

    def __init__(self, work: WorkDir) -> None:
        self._work = work
        self._waiting: list[tuple[dict[str, str], subprocess.Popen[bytes]]] = []

    def __enter__(self) -> Self:
        placement = self._work.placement
        parallel = self._work.job.spec.parallel
        processes = parallel.processes_per_node or placement.gpus or 1
        for local_rank in range(processes):
            ranks = {
                "RANK": str(placement.node * processes + local_rank),
                "LOCAL_RANK": str(local_rank),
                "WORLD_SIZE": str(parallel.nodes * processes),
            }
            environment = {"OMP_NUM_THREADS": thread_count(self._work, processes)} | dict(os.environ) | ranks
            command = [*WORKER, EARLY_FLAG]
            process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)
            self._waiting.append((environment, process))
        return self

    def __exit__(self, *_: object) -> None:
        self._kill_waiting()

    def _kill_waiting(self) -> None:
        while self._waiting:
            _, process = self._waiting.pop()
            process.kill()
            process.communicate()

    def start(self, environment: dict[str, str]) -> subprocess.Popen[bytes]:
        """Returns a worker that runs in this environment. Call it for each local rank, in order.

        The worker is a new one if torchrun starts more or fewer than were expected, as it may under `tunelet run`.
        """
        if self._waiting:
            expected, process = self._waiting[0]
            if all(expected.get(name) == environment.get(name) for name in _READ_ON_IMPORT):
                del self._waiting[0]
                assert process.stdin
                with suppress(BrokenPipeError), process.stdin:  # torchrun finds out how it has died.
                    process.stdin.write(json.dumps(environment).encode())
                return process
        self._kill_waiting()
        return subprocess.Popen(WORKER, env=environment, start_new_session=True)


def await_steps(work: WorkDir) -> None:
    """Waits for work to do. `tunelet run` starts the trainer beside `stage`, and ends it if there is none."""
    while not work.needs_workers():
        time.sleep(_POLL_SECONDS)


class Waiting:
    """What an early worker waits for. It exits the process if torchrun dies before it has sent the environment."""

    def __init__(self) -> None:
        self._environment: Future[dict[str, str]] = Future()
        threading.Thread(target=self._receive, daemon=True).start()

    def _receive(self) -> None:
        with os.fdopen(0, "rb", closefd=False) as pipe:
            message = pipe.read()
        try:
            self._environment.set_result(json.loads(message))
        except ValueError:
            os._exit(1)

    def for_torchrun(self) -> None:
        """Waits for the rendezvous, and takes on the environment that torchrun gives this worker."""
        os.environ.update(self._environment.result())
