"""What a program sets up before it imports transformers, which reads most of this once, on import.

The test kit calls the same functions, so that its forked processes differ from a pod's in nothing but their start.
"""

import logging
import os
import sys
from collections.abc import Mapping

from tunelet_api.spec import Spec
from tunelet_pod.process import disable_bitsandbytes

ONEDNN_CACHE_CAPACITY = 128
"""How many of oneDNN's kernels a trainer keeps. Each shape of a matmul has one, of up to 1 MB. The default is 1,024."""

_TRAINER_DEFAULTS = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # torch would compile Triton kernels of its own, as for Mamba's outer products, and fail without a C compiler.
    "TORCH_DISABLE_NATIVE_JIT": "1",
    # A kernel is freed once it has left both oneDNN's own cache and that of ideep, torch's wrapper around it.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": str(ONEDNN_CACHE_CAPACITY),
    "LRU_CACHE_CAPACITY": str(ONEDNN_CACHE_CAPACITY),
}
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# An idle OpenMP thread spins 300,000 times before it sleeps. On a busy machine it so takes the core from the thread
# that it waits for. A hundredth of that still spans the gap between two operations.
_SPINS = "3000"


def trainer_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment of torchrun and its workers. Variables that the user has set take precedence."""
    environment = _TRAINER_DEFAULTS | dict(inherited)
    if environment.keys().isdisjoint(_ALLOCATOR_VARIABLES):
        # No two micro-batches have the same length, which fragments segments of a fixed size.
        environment[_ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"
    if "OMP_WAIT_POLICY" not in environment:
        environment.setdefault("GOMP_SPINCOUNT", _SPINS)
    return environment


def disable_hub_kernels() -> None:
    """Keeps transformers and bitsandbytes from downloading compiled kernels from the Hub, and running them.

    The variable turns off transformers' default. bitsandbytes ignores it, and a model's config.json can name a kernel
    too, so the package that fetches them is hidden as well.
    """
    os.environ["USE_HUB_KERNELS"] = "NO"
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It would advise installing that.


def set_up_libraries(bitsandbytes: bool) -> None:
    """Decides which optional libraries this process can import."""
    disable_hub_kernels()
    if not bitsandbytes:
        disable_bitsandbytes()


def use_huge_pages() -> None:
    """Has torch allocate large tensors in huge pages. Page faults otherwise take longer than filling them."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def merges_quantized(spec: Spec) -> bool:
    """Whether `stage` and the sidecar need bitsandbytes: merging rounds the base model as training did."""
    merges = spec.output.merged or spec.output.gguf is not None
    return merges and spec.model.quantization is not None
