"""The main program of one rank, as torchrun starts it."""

import gc
import os
import sys
from importlib import import_module

from tunelet_api.reasons import JobError, Reason
from tunelet_pod import heartbeat
from tunelet_pod.environment import set_up_libraries, use_huge_pages
from tunelet_pod.malloc import unmap_freed_buffers
from tunelet_pod.process import deferring_gc, failure_of, needs_bitsandbytes, start_logging
from tunelet_pod.signals import on_stop
from tunelet_pod.workdir import WorkDir
from tunelet_trainer.launch.early_workers import EARLY_FLAG, Waiting, await_steps
from tunelet_trainer.parallel import nccl


def _train(work: WorkDir, waiting: Waiting | None) -> None:
    # Such a job allocates and frees buffers for each layer's weights, gradients or routed tokens, in every pass.
    parallel = work.job.spec.parallel
    is_sharded = parallel.divides_weights or parallel.zero_stage > 0
    if is_sharded:
        use_huge_pages()
    with deferring_gc():
        # These take most of the time, and do not depend on what is staged.
        import_module("torch.distributed.fsdp")
        from tunelet_trainer.parallel.world import World
    if waiting or not work.is_staged():
        await_steps(work)
    set_up_libraries(bitsandbytes=needs_bitsandbytes(work.job.spec, work.staged.model_dir))
    with deferring_gc():
        from tunelet_trainer.loop import Trainer

        gc.freeze()  # Every full collection would scan the million objects of the imports.
    if waiting:
        waiting.for_torchrun()
    heartbeat.register(work, int(os.environ["RANK"]))
    nccl.log_to(work.nccl_logs / f"rank-{os.environ['RANK']}.log")
    world = World(int(os.environ["LOCAL_RANK"]), work.job.spec.parallel, work.placement.stall_seconds)
    if is_sharded and world.device.type == "cpu":
        unmap_freed_buffers(2**17)
    Trainer(work, world).run()
    world.destroy()
    heartbeat.unregister()


def main() -> None:
    """Trains, and records the cause of any failure in the work directory."""
    name = f"rank {os.environ['RANK']}"
    start_logging(name)
    # An orderly stop comes as a file. A signal means that the gang is already broken.
    on_stop(lambda: os._exit(1))
    work = WorkDir.from_environment()
    try:
        _train(work, Waiting() if EARLY_FLAG in sys.argv else None)
    except Exception as raised:
        from tunelet_trainer.launch.failures import classify

        error = classify(raised, name, has_peers=int(os.environ["WORLD_SIZE"]) > 1)
        if isinstance(error, JobError) and error.reason == Reason.GPU_OUT_OF_MEMORY:
            from tunelet_trainer.planner.advice import with_advice

            error = with_advice(error, work)
        work.record_failure(failure_of(error, name))
        os._exit(1)  # An orderly exit would wait for peers that are waiting for us.


if __name__ == "__main__":
    main()
    os._exit(0)  # torch's teardown would take a second of an eviction's grace period.
