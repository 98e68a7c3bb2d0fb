"""Checks this machine: torch, the driver, the GPUs, the fused kernels, and an all-reduce."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator

import torch

from tunelet_cli.doctor.finding import Finding, Level
from tunelet_model import gpus
from tunelet_pod.space import gibibytes
from tunelet_trainer.kernels import self_check
from tunelet_trainer.launch.failures import is_gpu_out_of_memory
from tunelet_trainer.parallel.nccl import Transport

_ALL_REDUCE_SECONDS = 120
_FREE_THE_GPU = "end the processes that `nvidia-smi` lists on it"


def _driver_version() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, timeout=60)
    return result.stdout.partition("\n")[0] if result.returncode == 0 else None


def _gpu(device: torch.device) -> Finding:
    subject = f"GPU {device.index}"
    properties = torch.cuda.get_device_properties(device)
    name = f"{properties.name}, sm_{properties.major}{properties.minor}"
    try:
        free, total = torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return Finding(Level.ERROR, subject, f"{name}: {cause}", "see what `nvidia-smi` says of it")
    message = f"{name}, {gibibytes(free)} of {gibibytes(total)} free"
    if free < 0.8 * total:
        return Finding(Level.WARNING, subject, message, _FREE_THE_GPU)
    if not gpus.has_bfloat16(device):
        fix = "set model.dtype: float16, since auto is float32 on this GPU"
        return Finding(Level.WARNING, subject, f"{message}; it has no bfloat16", fix)
    return Finding(Level.OK, subject, message)


def _kernels(device: torch.device) -> Iterator[Finding]:
    """Compares each fused kernel with plain torch, in the dtype that `model.dtype: auto` selects on the device."""
    dtype = torch.bfloat16 if gpus.has_bfloat16(device) else torch.float32
    faults = {}
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        for name in self_check.applicable(device, dtype):
            faults[name] = self_check.fault(name, self_check.Widths(), device, dtype)
    where = f"{str(dtype).removeprefix('torch.')} on {device}"
    correct = [name for name, fault in faults.items() if not fault]
    if correct:
        yield Finding(Level.OK, "kernels", f"match plain torch, in {where}: {', '.join(correct)}")
    for name, fault in faults.items():
        if fault:
            hint = "Triton needs gcc and Python's headers" if "Liger" in name else "try another driver, and report it"
            yield Finding(Level.WARNING, "kernels", f"{name}, in {where}: it {fault}", f"jobs turn it off; {hint}")


def _all_reduce(ranks: int) -> Finding:
    """Checks an all-reduce in subprocesses, which can be killed if NCCL hangs."""
    fix = "run it again with NCCL_DEBUG=INFO; if NCCL_P2P_DISABLE=1 fixes it, turn off PCIe ACS, or set that for jobs"
    command = [sys.executable, "-P", "-m", "tunelet_cli.doctor.all_reduce", str(ranks), str(_ALL_REDUCE_SECONDS)]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    result = json.loads(output.splitlines()[-1])
    over = f"over {ranks} GPUs" if ranks > 1 else "on the one GPU"
    if result["error"]:
        return Finding(Level.ERROR, "all-reduce", f"{over}: {result['error']}", fix)
    message = f"correct {over}"
    if ranks > 1:
        message += f", at {result['bytes_per_second'] / 1e9:,.1f} GB/s of bus bandwidth"
        if result["transport"]:
            message += f"; {Transport(**result['transport']).describe(nodes=1)}"
    return Finding(Level.OK, "all-reduce", message)


def findings(asked: int = 0) -> Iterator[Finding]:
    """Checks this machine. `asked` is the number of GPUs that a job requests, over all its nodes."""
    problem = gpus.problem()
    if problem:
        level = Level.ERROR if problem.has_gpu or asked else Level.WARNING
        yield Finding(level, "GPUs", f"none is usable. {problem.cause}", problem.fix)
        yield from _kernels(torch.device("cpu"))
        return
    yield Finding(Level.OK, "torch", f"{torch.__version__}, for {' '.join(torch.cuda.get_arch_list())}")
    yield Finding(Level.OK, "driver", f"{_driver_version() or 'it'} is compatible with this torch")
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    gpu_findings = list(map(_gpu, devices))
    yield from gpu_findings
    if len(devices) < asked:
        message = f"the job asks for {asked}, and this machine has {len(devices)}"
        yield Finding(Level.WARNING, "GPUs", message, "lower resources.limits, and see whether `tunelet plan` agrees")
    if any(finding.level is Level.ERROR for finding in gpu_findings):
        return
    first_of_each_model = {torch.cuda.get_device_name(device): device for device in reversed(devices)}
    for device in first_of_each_model.values():
        try:
            yield from _kernels(device)
        except RuntimeError as error:
            if not is_gpu_out_of_memory(error):
                raise
            yield Finding(Level.ERROR, "kernels", f"not checked, as {device} is out of memory", _FREE_THE_GPU)
    yield _all_reduce(len(devices))
