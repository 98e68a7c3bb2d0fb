"""A whole job in a few seconds: the programs of its gang of pods, in processes that have done the imports.

torchrun's agent forks the workers instead of starting them. Only the launcher's and the sidecar's loops are left out.
"""

import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.kit import programs
from tests.kit.manifests import job_manifest
from tests.kit.servers import free_ports
from tests.kit.work import placement
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import FineTuneJob
from tunelet_pod.environment import merges_quantized
from tunelet_pod.process import needs_bitsandbytes
from tunelet_pod.workdir import WorkDir, write
from tunelet_sidecar.sidecar.range_server import RangeServer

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

_SET_BY_TESTS = ("SIMULATED_", "CUDA_VISIBLE_DEVICES", "TUNELET_TEST_")


def work_dirs(folder, model, data, sections, memory=None):
    """Returns each node's work directory. The output is `out` in `folder`, where a later job finds it."""
    folder.mkdir(exist_ok=True)
    job = FineTuneJob.model_validate(job_manifest(model, data, folder / "out", sections))
    roots = [Path(tempfile.mkdtemp(dir=folder, prefix="work-")) for _ in range(job.spec.parallel.nodes)]
    for root in roots:
        (root / "job.json").write_text(json.dumps(job.for_pods()))
    shared = {"gang": roots[0].name, "master_port": free_ports(1)[0]}
    if memory:
        shared["memory"] = memory
    return [WorkDir(placement(root, node).model_copy(update=shared)) for node, root in enumerate(roots)]


def _stage(pod_placement):
    from tunelet_sidecar.stage.program import stage

    work = WorkDir(pod_placement)
    write(work.storage_file, stage(work))


def staged(folder, model, data, /, **sections):
    """Runs `stage` in this process, where a test can read its log or patch it. Returns the work directory."""
    work = work_dirs(folder, model, data, sections)[0]
    _stage(work.placement)
    return work


def _worker(environment, before):
    import torch

    from tunelet_pod import signals
    from tunelet_trainer import worker

    for name in [name for name in os.environ if name.startswith(_SET_BY_TESTS)]:
        del os.environ[name]  # The fork server has the values of whichever test started it.
    os.environ |= environment
    signals._PARENT = os.getppid()
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))  # OpenMP read it when the fork server started.
    programs.choose_matmuls()
    if before:
        before()
    worker.main()


def _fork_workers(before, config):
    from torch.distributed.launcher import elastic_launch

    config.start_method = "forkserver"
    elastic_launch(config, _worker)(dict(os.environ), before)


def _torchrun(pod_placement, before):
    from tunelet_trainer import torchrun

    os.environ |= pod_placement.environment()
    os.environ["NCCL_HOSTID"] = f"node-{pod_placement.node}"  # So that the nodes can share a GPU.
    return torchrun.launch(WorkDir(pod_placement), partial(_fork_workers, before))


def launch(work, before=None):
    """Trains in a staged work directory, and raises the job's failure. `before` is called in each worker."""
    bitsandbytes = needs_bitsandbytes(work.job.spec, work.staged.model_dir)
    with RangeServer(work):
        code = programs.call("trainer", bitsandbytes, _torchrun, work.placement, before, node=work.placement.node)
    failure = work.first_failure()
    if failure:
        raise JobError(Reason(failure.reason), failure.message)
    assert code == 0, "a worker failed, and left no cause"


def _publish(placements):
    from tunelet_sidecar.output.folders import Output
    from tunelet_sidecar.sidecar.publish import Publisher
    from tunelet_sidecar.sidecar.upload import upload_checkpoint
    from tunelet_sidecar.stage.model_files import stage_model
    from tunelet_sidecar.storage import open_store

    pods = [WorkDir(pod_placement) for pod_placement in placements]
    spec = pods[0].job.spec
    output = Output(open_store(spec.output.uri, spec.storage))
    if pods[0].reads_model_by_range():
        stage_model(pods[0], pods[0].staged.provenance.model_revision)
    if pods[0].has_scores():
        output.publish(pods[0].scores, "scores", pods[0].last_step(), pods[0].staged.provenance, lambda: None)
    publisher = Publisher(pods[0], output)
    for step in pods[0].waiting_checkpoints():
        for work in pods:
            upload_checkpoint(work, output, step)
        while publisher.advance(output.steps("checkpoints")):
            pass


def _in_sidecar(pods, function, *arguments):
    return programs.call("sidecar", merges_quantized(pods[0].job.spec), function, *arguments)


def stage_and_launch(pods, before=None):
    for work in pods:
        _in_sidecar(pods, _stage, work.placement)
    with ThreadPoolExecutor() as threads:
        others = [threads.submit(launch, work, before) for work in pods[1:]]
        launch(pods[0], before)
        for other in others:
            other.result()


def publish(pods):
    _in_sidecar(pods, _publish, [work.placement for work in pods])


def run(folder, model, data, /, before=None, memory=None, **sections):
    """Stages, trains and publishes a job, in pods with `memory` bytes. Returns the last report of pod 0."""
    pods = work_dirs(folder, model, data, {"checkpoint": {"export": "final"}, "training": TRAINING} | sections, memory)
    stage_and_launch(pods, before)
    publish(pods)
    report = pods[0].report()
    for work in pods:
        shutil.rmtree(work.placement.work_dir)
    return report


def train(folder, model, data, /, before=None, **sections):
    """Runs a job, and returns its output folder."""
    run(folder, model, data, before, **sections)
    return folder / "out"


def before_step(step, action):
    """In a worker: has `action(trainer)` called before that step."""
    from tunelet_trainer.loop import register_step_pre_hook

    def hook(trainer, number):
        if number == step:
            action(trainer)

    register_step_pre_hook(hook)


def stop_after(step):
    """For `before`: stops the job as if the pod were evicted during that step."""
    before_step(step, lambda trainer: trainer.work.request_stop())


def layout(name, processes, **more):
    """Returns the section `parallel` for a name such as `fsdp`, `zero3+offload` or `fsdp+ep2+cp2`."""
    strategy, *extras = name.split("+")
    parallel = {"processesPerNode": processes, "strategy": strategy, **more}
    for extra in set(extras) - {"offload"}:
        parallel[{"ep": "expertParallel", "cp": "contextParallel"}[extra[:2]]] = int(extra[2:])
    if strategy.startswith("zero"):
        stage = int(strategy[-1])
        offload = "offload" in extras
        # Otherwise DeepSpeed would shard none of a tiny model's weights, release none between forward and backward,
        # and reduce all gradients in one bucket.
        sizes = {"stage3_param_persistence_threshold": 40, "stage3_max_reuse_distance": 5000}
        config = {"zero_optimization": sizes | {"reduce_bucket_size": 5000}}
        settings = {"stage": stage, "offloadOptimizer": offload, "offloadParams": offload and stage == 3}
        return parallel | {"strategy": "deepspeed", "deepspeed": settings | {"config": config}}
    return parallel
