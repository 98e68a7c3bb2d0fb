"""What a fork server does once, so that no process forked from it has to.

A fork server can only import modules, so each module here calls `preload` when it is imported.
"""

import gc
import os
import sys
from importlib import import_module
from pathlib import Path

from tunelet_pod.environment import set_up_libraries, trainer_environment

_FAMILIES = ("deepseek_v3", "gpt2", "granitemoe", "llama", "mixtral", "qwen3_moe")
_MODULES = [
    *(f"tunelet_trainer.{name}" for name in ("launch.launcher", "launch.failures", "torchrun", "worker", "loop")),
    *("torch.distributed.run", "torch.distributed.fsdp", "tunelet_model.gpus"),
    *(f"tunelet_sidecar.{name}" for name in ("stage.program", "stage.preflight", "sidecar.program", "export.exporter")),
    *(f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES),
    *("tunelet_cli.main", "tunelet_cli.local.run", "tests.kit.forked", "tests.kit.gang", "tests.kit.reference"),
]
# DeepSpeed imports Muon at each start.
_DEEPSPEED = "deepspeed.runtime.zero.muon.muon_optimizer"


def preload(bitsandbytes):
    """Sets up the libraries as the pods' programs do, and imports all of those programs."""
    gc.disable()
    os.environ.update(trainer_environment(os.environ))
    os.environ["OMP_NUM_THREADS"] = "1"  # A team of OpenMP threads does not survive a fork.
    set_up_libraries(bitsandbytes)
    modules = list(_MODULES)
    if not Path("/dev/nvidiactl").exists():  # With a real GPU these start CUDA, which no fork survives either.
        modules += [_DEEPSPEED, "bitsandbytes"] if bitsandbytes else [_DEEPSPEED]
    if "simulated_cuda" in sys.modules:  # On a GPU, DeepSpeed imports torch's compiler at each start.
        modules.append("deepspeed.compile.backend")
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:  # The server would skip it silently, and every job would be slow.
            raise RuntimeError(f"The fork server cannot import {module}") from error
    _fill_caches()
    gc.freeze()  # Or each collection in a fork would walk all of this, and so copy its pages.
    gc.enable()


def _fill_caches():
    """The first model that a process loads has transformers compile a thousand patterns for the weights' names."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")
