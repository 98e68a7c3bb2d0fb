"""A simulated NVIDIA GPU for the CPU build of torch. docs/gpus.md says what it shows, and what it cannot.

Tensors really are on the device `cuda`, so autocast, FSDP2, DeepSpeed and transformers take their GPU branches, and
the code under test needs to know nothing. The bytes are in host memory, and CPU kernels compute the values.

| file | holds |
|---|---|
| `device.cpp`, `device.py` | what torch's C++ asks of a device: an allocator, a current device, streams |
| `build.py` | compiles that, once for each torch |
| `host.py` | what the host sees: counters, synchronization, copies that have not arrived yet |
| `operators.py` | runs each operator that has a CUDA kernel upstream, under a GPU's rules |
| `kernels.py` | the kernels that only CUDA has, or that behave differently there |
| `triton_interpreter.py` | runs Triton's kernels, in a process that has `triton` on its path |
| `runtime.py` | the functions of `torch.cuda` |
| `nccl.py` | gloo instead of NCCL |

The machine is described by variables. They are read at each use, so a forked process can have another machine.

| variable | default | is |
|---|---|---|
| `SIMULATED_GPUS` | 1 | the number of GPUs; `CUDA_VISIBLE_DEVICES` hides some, as usual |
| `SIMULATED_CAPABILITY` | 90 | the compute capability, as in `sm_90` |
| `SIMULATED_MEMORY` | 80 GiB | each GPU's memory, in bytes |
| `SIMULATED_DRIVER` | 13000 | the newest CUDA that the driver runs, as `cuDriverGetVersion` returns it |
"""

import importlib.util
import os
import sys
from functools import partial
from importlib import import_module


def _load_torch(execute, module):
    """Loads the native library before torch, which looks for CUDA's hooks once, and the Python side after it."""
    import_module(f"{__name__}.device")
    execute(module)
    for part in ("operators", "runtime", "nccl"):
        import_module(f"{__name__}.{part}").install()


def _load_triton(execute, module):
    os.environ["TRITON_INTERPRET"] = "1"
    execute(module)
    import_module(f"{__name__}.triton_interpreter").install()


_LOADERS = {"torch": _load_torch, "triton": _load_triton}


class _Finder:
    """Has `_LOADERS` load their packages."""

    def find_spec(self, name, path=None, target=None):
        if name not in _LOADERS:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # The caller may only have asked whether the package is installed.
        if spec:
            spec.loader.exec_module = partial(_LOADERS[name], spec.loader.exec_module)
        return spec


def install():
    """Gives this process the device. Programs that never import torch pay nothing for it."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if "torch" in sys.modules:
        raise RuntimeError("The simulated GPU must be installed before torch is imported")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # What torch.compile generates needs a real driver.
    sys.meta_path.insert(0, _Finder())
