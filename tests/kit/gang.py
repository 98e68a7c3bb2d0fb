"""A whole job in a few seconds: stage and the sidecar's work happen here, and torchrun's agent forks the workers.

They are forked from a server that has imported everything, since imports are most of a tiny job's time.
"""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

from tests.kit.manifests import manifest
from tests.kit.work import placement
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import FineTuneJob
from tunelet_trainer.workdir import WorkDir, write

_FAMILIES = ("deepseek_v3", "granitemoe", "llama", "mixtral", "qwen3_moe")
# 23 rows in batches of 11 end an epoch with 1, which leaves every rank but one without an example.
TRAINING = {
    "maxSteps": 5,
    "globalBatchSize": 11,
    "microBatchTokens": 230,
    "learningRate": 1e-3,
    "warmupSteps": 0,
    "weightDecay": 0.1,
    "seed": 5,
}


def _worker(environment, before):
    import torch

    from tunelet_trainer import stopping, worker

    os.environ |= environment
    stopping._PARENT = os.getppid()
    torch.set_num_threads(1)
    if before:
        before()
    worker.main()


def staged(folder, model, data, /, **sections):
    """The output is `out` in `folder`, where a later job finds it."""
    from tunelet_sidecar.stage import stage

    folder.mkdir(exist_ok=True)
    inputs = {"model": {"uri": str(model)}, "data": {"train": [str(data)]}, "output": {"uri": str(folder / "out")}}
    merged = inputs | {name: inputs[name] | value if name in inputs else value for name, value in sections.items()}
    root = Path(tempfile.mkdtemp(dir=folder, prefix="work-"))
    (root / "job.json").write_text(json.dumps(FineTuneJob.model_validate(manifest(**merged)).for_pods()))
    work = WorkDir(placement(root).model_copy(update={"gang": root.name}))
    write(work.storage_file, stage(work))
    return work


def forks():
    programs = [
        "tunelet_trainer.worker",
        "tunelet_trainer.loop",
        *(f"tunelet_sidecar.{name}" for name in ("stage", "sidecar", "export")),
    ]
    models = [f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES]
    # With a GPU, importing these two starts CUDA, which no fork survives.
    slow = [] if shutil.which("nvidia-smi") else ["deepspeed", "bitsandbytes"]
    multiprocessing.set_forkserver_preload([*programs, *slow, "pytest", *models])
    return multiprocessing.get_context("forkserver")


def launch(work, before=None):
    """`before` is called in each worker."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    forks()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=work.job.spec.parallel.processes_per_node or 1,
        rdzv_backend="static",
        rdzv_endpoint=endpoint,
        rdzv_configs={"rank": 0},
        local_addr="127.0.0.1",
        run_id="test",
        max_restarts=0,
        start_method="forkserver",
    )
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        elastic_launch(config, _worker)(work.placement.environment(), before)
    except ChildFailedError:
        if failure := work.first_failure():
            raise JobError(Reason(failure.reason), failure.message) from None
        raise
    finally:  # The agent leaves its own, with which Ctrl-C would fail one test instead of ending pytest.
        for number, handler in handlers.items():
            signal.signal(number, handler)


def train(folder, model, data, /, before=None, **sections):
    """Gives the output's folder."""
    from tunelet_sidecar.output import Output
    from tunelet_sidecar.publish import Publisher
    from tunelet_sidecar.storage import open_store
    from tunelet_sidecar.upload import upload_checkpoint

    work = staged(folder, model, data, **{"checkpoint": {"export": "final"}, "training": TRAINING} | sections)
    launch(work, before)
    output = Output(open_store(work.job.spec.output.uri, work.job.spec.storage))
    publisher = Publisher(work, output)
    for step in work.waiting_checkpoints():
        upload_checkpoint(work, output, step)
        while publisher.advance(output.steps("checkpoints")):
            pass
    shutil.rmtree(work.placement.work_dir)
    return folder / "out"


def stop_after(step):
    """For `before`: as if the pod were evicted during that step."""
    from tunelet_trainer.loop import Trainer

    one_step = Trainer._train

    def watched(trainer, number):
        if number == step:
            trainer.work.stop_file.touch()
        return one_step(trainer, number)

    Trainer._train = watched


def layout(name, processes, **more):
    """`parallel` for names such as `fsdp`, `zero3+offload` and `fsdp+ep2`."""
    strategy, _, extra = name.partition("+")
    parallel = {"processesPerNode": processes, "strategy": strategy, **more}
    if strategy.startswith("zero"):
        stage, offload = int(strategy[-1]), extra == "offload"
        # Otherwise DeepSpeed would keep all of a tiny model's weights whole, and its buckets would hold all gradients.
        config = {"zero_optimization": {"stage3_param_persistence_threshold": 40, "reduce_bucket_size": 5000}}
        settings = {"stage": stage, "offloadOptimizer": offload, "offloadParams": offload and stage == 3}
        return parallel | {"strategy": "deepspeed", "deepspeed": settings | {"config": config}}
    return parallel | ({"expertParallel": int(extra[2:])} if extra else {})
