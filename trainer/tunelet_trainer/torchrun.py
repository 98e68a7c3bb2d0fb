"""Runs torchrun for one pod, with the process and thread counts taken from the pod instead of the node.

torch is imported late here, so that the workers are started first and import at the same time.
"""

import logging
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from tunelet_api.reasons import JobError, Reason
from tunelet_pod.process import deferring_gc, failure_of, log, start_logging
from tunelet_pod.workdir import WorkDir
from tunelet_trainer.launch.early_workers import WORKER, EarlyWorkers, await_steps, thread_count

if TYPE_CHECKING:
    from torch.distributed.launcher.api import LaunchConfig

# Another pod may still be downloading a very large model.
_RENDEZVOUS_SECONDS = 24 * 3600
_KEPT_LINES = 1000


def assign_gpus(work: WorkDir, visible: list[str]) -> list[str]:
    """Returns this pod's GPUs among those of a machine that all pods share. NCCL cannot put two ranks on one GPU."""
    share = work.gpu_share(len(visible))
    if not share:
        nodes = work.job.spec.parallel.nodes
        raise JobError(Reason.INVALID_SPEC, f"parallel.nodes is {nodes}, but this machine has {len(visible)} GPUs")
    first = work.placement.node * share
    return visible[first : first + share]


def _cpu_processes(work: WorkDir) -> int:
    """Returns how many processes train without a GPU. Under `tunelet run` it may wait for `stage` to choose."""
    if not work.chooses_cpu_processes:
        return 1
    await_steps(work)
    preflight = work.staged.preflight
    assert preflight, "pod 0 runs the preflight unless one has passed"
    processes = preflight.cpu_processes or 1
    if processes > 1:
        cores = work.placement.cpus
        log.info("Starting %d processes on %d cores; parallel.processesPerNode sets another number", processes, cores)
    return processes


def _configure(work: WorkDir, logs: str) -> "LaunchConfig":
    """Returns torchrun's configuration, and sets the environment variables that the workers inherit."""
    import torch
    from torch.distributed import run

    from tunelet_model import gpus

    placement = work.placement
    parallel = work.job.spec.parallel
    gpus.check(work)
    # The count comes from NVML, and is above 0 even if the driver is too old for torch.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count and placement.shared_host and parallel.nodes > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
        assigned = assign_gpus(work, visible.split(",")[:count])
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(assigned)
        count = len(assigned)
    processes = parallel.processes_per_node or count or _cpu_processes(work)
    if 0 < count < processes:
        raise JobError(Reason.INVALID_SPEC, f"parallel.processesPerNode is {processes}, but a node has {count} GPUs")
    os.environ.setdefault("OMP_NUM_THREADS", thread_count(work, processes))
    options = {
        "nnodes": parallel.nodes,
        "node-rank": placement.node,
        "nproc-per-node": processes,
        "master-addr": placement.master_address,
        "master-port": placement.master_port,
        "rdzv-conf": f"timeout={_RENDEZVOUS_SECONDS}",
        "log-dir": logs,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    config, _, _ = run.config_from_args(run.parse_args([*flags, "worker"]))
    return config


def _start_workers(early_workers: EarlyWorkers, config: "LaunchConfig") -> None:
    from torch.distributed.launcher.api import elastic_launch

    from tunelet_model.compat.torch import starting_workers_with

    with starting_workers_with(early_workers.start):
        elastic_launch(config, WORKER[0])(*WORKER[1:])


@contextmanager
def _tee_stderr(lines: deque[str]) -> Iterator[None]:
    """Forwards what this process and its children write to stderr, and keeps the last lines."""
    original = os.dup(2)
    reader, writer = os.pipe()

    def relay() -> None:
        with os.fdopen(reader, "rb") as source:
            for line in source:
                lines.append(line.decode(errors="replace"))
                os.write(original, line)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    os.dup2(writer, 2)
    os.close(writer)
    try:
        yield
    finally:
        os.dup2(original, 2)
        thread.join(timeout=1)  # A worker that cannot be killed still holds the pipe.


def _record_failure(work: WorkDir, error: Exception, stderr: list[str], has_peers: bool) -> None:
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from tunelet_trainer.launch import failures

    if isinstance(error, ChildFailedError):
        # A worker records its own errors, but cannot record that it was killed.
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                work.record_failure(failures.killed(rank, -failure.exitcode, stderr, has_peers))
    elif not isinstance(error, SignalException):
        work.record_failure(failure_of(failures.classify(error, "torchrun", has_peers), "torchrun"))


def _set_up_agent() -> None:
    with deferring_gc():
        from tunelet_model.compat.torch import disable_exit_barrier

    # The last checkpoint is already a barrier. In torchrun's own, pod 0 may close the store before the others have read
    # their answer from it, and they log a crash.
    disable_exit_barrier()
    # It would log a worker's bare exit code. The launcher logs the cause instead.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)


def launch(work: WorkDir, start_workers: Callable[["LaunchConfig"], None] | None = None) -> int:
    """Runs the workers until they exit, records any failure, and returns the exit code."""
    stderr: deque[str] = deque(maxlen=_KEPT_LINES)
    has_peers = work.job.spec.parallel.nodes > 1
    try:
        with TemporaryDirectory(dir=work.placement.work_dir) as logs, _tee_stderr(stderr), ExitStack() as stack:
            if start_workers is None:
                start_workers = partial(_start_workers, stack.enter_context(EarlyWorkers(work)))
            _set_up_agent()
            config = _configure(work, logs)
            has_peers |= config.nproc_per_node > 1
            start_workers(config)
    except Exception as error:
        _record_failure(work, error, list(stderr), has_peers)
        return 1
    return 0


def main() -> int:
    """Launches the workers of the pod that the environment describes, and returns the exit code."""
    return launch(WorkDir.from_environment())


if __name__ == "__main__":
    start_logging("torchrun")
    os._exit(main())
