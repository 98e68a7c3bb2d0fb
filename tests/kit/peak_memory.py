"""A job's planned peak memory, and the peak of a real run. benchmarks/plan.py compares them too."""

import json
import os
import random
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.kit import gang, gpus
from tunelet_pod.environment import trainer_environment

# A process inherits its parent's peak, so a small one starts the worker.
_WORKER_PEAK = (
    "import resource, subprocess, sys;"
    "subprocess.run([sys.executable, '-m', 'tunelet_trainer.worker'], check=True, stdout=sys.stderr);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


def save_rows(path, count, longest):
    """Writes texts of 3/4 to all of `longest` tokens, for the tokenizer of `tiny`."""
    rng = random.Random(0)
    lengths = [longest, *(rng.randint(3 * longest // 4, longest) for _ in range(count - 1))]
    texts = ["".join(rng.choices(string.ascii_letters, k=length - 2)) for length in lengths]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def planned(work, device):
    """Returns the bytes that `tunelet plan` expects a rank of a staged job to need."""
    from tunelet_data.token_store import open_examples
    from tunelet_model.base import trainable_meta_model
    from tunelet_model.train_model import TrainModel
    from tunelet_sidecar.stage.preflight import this_node
    from tunelet_trainer.planner.plan import Node, Plan
    from tunelet_trainer.planner.sizes import sizes_of

    spec = work.job.spec
    sizes = sizes_of(TrainModel(trainable_meta_model(work.staged.model_dir, spec), spec))
    node = this_node(work) if device == "cuda" else Node("cpu", spec.parallel.processes_per_node, work.staged.memory)
    need = Plan(spec, sizes, open_examples(work)[0], node).need
    if device == "cuda" and gpus.IS_SIMULATED:  # It has no cuBLAS, whose workspaces would hide a small job's error.
        return need.peak - round(need.runtime)
    return need.peak


def _in_float32(product):
    import torch

    def compute(*arguments, **options):
        if "out" in options or any(getattr(argument, "dtype", None) != torch.bfloat16 for argument in arguments):
            return product(*arguments, **options)
        return product(*(argument.float() for argument in arguments), **options).bfloat16()

    return compute


def _speed_up_matmuls():
    """Most CPUs emulate bfloat16, many times slower. What a simulated kernel holds on the host is not counted."""
    import torch
    from simulated_cuda import kernels

    kernels.OWN.setdefault("mm", _in_float32(torch.mm))
    kernels.OWN.setdefault("addmm", _in_float32(torch.addmm))


def _record_peaks(folder):
    """In a worker: writes down the GPU's peak whenever the trainer resets it, and at the end."""
    import torch

    from tunelet_pod import heartbeat

    def record_then(function, *arguments):
        with (folder / "peaks").open("a") as file:
            print(torch.cuda.max_memory_allocated(), file=file)
        function(*arguments)

    if gpus.IS_SIMULATED:
        _speed_up_matmuls()
    torch.cuda.reset_peak_memory_stats = partial(record_then, torch.cuda.reset_peak_memory_stats)
    heartbeat.unregister = partial(record_then, heartbeat.unregister)


def on_gpus(work):
    """Trains, and returns the most bytes that any rank has allocated, from loading to the last checkpoint."""
    folder = work.placement.work_dir
    gang.launch(work, partial(_record_peaks, folder))
    return max(map(int, (folder / "peaks").read_text().split()))


def on_cpus(work):
    """Trains, and returns the highest peak resident memory of any rank.

    Each is a new interpreter, since a forked one does not count the libraries' pages that it has not touched itself.
    """
    ranks = work.job.spec.parallel.processes_per_node
    shared = trainer_environment(os.environ) | work.placement.environment()
    shared |= {"MASTER_ADDR": work.placement.master_address, "MASTER_PORT": str(work.placement.master_port)}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    shared |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

    def peak(rank):
        environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        return int(subprocess.check_output([sys.executable, "-c", _WORKER_PEAK], env=environment))

    with ThreadPoolExecutor(ranks) as threads:
        return max(threads.map(peak, range(ranks)))
