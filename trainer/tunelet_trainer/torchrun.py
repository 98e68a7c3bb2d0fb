"""torchrun for one pod, with the process and thread counts taken from the pod instead of the node."""

import os
import signal

import torch
from torch.distributed import run
from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Failure
from tunelet_trainer.parallel.gang import talking_to_peers
from tunelet_trainer.process import failure_of
from tunelet_trainer.workdir import WorkDir

# Another pod may still be downloading a very large model.
_RENDEZVOUS_SECONDS = 24 * 3600


def own_gpus(visible: list[str], node: int, nodes: int) -> list[str]:
    """This node's share, where all nodes run on one machine. NCCL cannot put two ranks on one GPU."""
    share = len(visible) // nodes
    if not share:
        raise JobError(Reason.INVALID_SPEC, f"parallel.nodes is {nodes}, but this machine has {len(visible)} GPUs")
    return visible[node * share : (node + 1) * share]


def _run(work: WorkDir) -> None:
    placement, parallel = work.placement, work.job.spec.parallel
    # The count comes from the driver's tools, and is above 0 also where the driver is too old for torch.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus and not placement.shared_host and work.job.spec.resources.gpus:
        raise JobError(Reason.GPU_UNUSABLE, f"The pod was given a GPU that torch {torch.__version__} cannot use")
    if gpus and placement.shared_host:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
        own = own_gpus(visible.split(",")[:gpus], placement.node, parallel.nodes)
        os.environ["CUDA_VISIBLE_DEVICES"], gpus = ",".join(own), len(own)
    processes = parallel.processes_per_node or gpus or 1
    if 0 < gpus < processes:
        raise JobError(Reason.INVALID_SPEC, f"parallel.processesPerNode is {processes}, but a node has {gpus} GPUs")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, placement.cpus // processes)))
    options = {
        "nnodes": parallel.nodes,
        "node-rank": placement.node,
        "nproc-per-node": processes,
        "master-addr": placement.master_address,
        "master-port": placement.master_port,
        "rdzv-conf": f"timeout={_RENDEZVOUS_SECONDS}",
    }
    # The last checkpoint is already a barrier. In torchrun's own, pod 0 may close the store before the others have read
    # their answer from it, and they log a crash.
    SimpleElasticAgent._exit_barrier = lambda self: None  # type: ignore[method-assign]
    with talking_to_peers():
        run.run(run.parse_args([*(f"--{k}={v}" for k, v in options.items()), "--module", "tunelet_trainer.worker"]))


def main() -> int:
    work = WorkDir.from_environment()
    try:
        _run(work)
    except SignalException:
        return 1
    except ChildFailedError as error:
        # A worker records its own errors, but cannot record that it was killed.
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                cause = f"Rank {rank} was killed by {failure.signal_name()}"
                # NCCL's watchdog aborts a process whose peer has gone, without an exception to catch.
                by_nccl = failure.exitcode == -signal.SIGABRT and torch.cuda.is_available()
                work.record_failure(Failure.because(Reason.PEER_LOST if by_nccl else Reason.CRASHED, cause))
        return 1
    except Exception as error:
        work.record_failure(failure_of(error, "torchrun"))
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())
