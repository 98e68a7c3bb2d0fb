"""Released functions that have no successor with the same arguments. `tunelet_api.deprecated` gives their old paths."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tunelet_api.reasons import JobError, Reason
from tunelet_trainer.kernels import liger
from tunelet_trainer.kernels.norm import rms_norms
from tunelet_trainer.launch.failures import classify
from tunelet_trainer.memory_usage import USABLE, gpu_capacity, peak_of


def patch_liger(model: torch.nn.Module) -> Iterator[str]:
    """Patches in Liger's kernels, and yields their names."""
    liger.require()
    liger.patch_norms(model)
    liger.patch_mlps(model)
    if rms_norms(model):
        yield "Liger's norms"
    if liger.gated_mlps(model):
        yield "Liger's SwiGLU"


def fraction_of_free_memory(work: Callable[[], object], device: torch.device) -> float:
    """Returns the peak GPU memory of `work`, as a fraction of what a micro-batch may take."""
    peak = peak_of(work)
    held = torch.cuda.memory_allocated(device)
    return (peak - held) / (USABLE * (gpu_capacity() - held))


def gpus_of_node(visible: list[str], node: int, nodes: int) -> list[str]:
    """Returns one node's GPUs among those of a machine that all nodes share."""
    count = len(visible) // nodes
    if not count:
        raise JobError(Reason.INVALID_SPEC, f"parallel.nodes is {nodes}, but this machine has {len(visible)} GPUs")
    return visible[node * count : (node + 1) * count]


def is_peer_lost(error: Exception) -> bool:
    classified = classify(error, "this process", has_peers=True)
    return isinstance(classified, JobError) and classified.reason == Reason.PEER_LOST


def peer_lost(error: Exception) -> JobError:
    return JobError(Reason.PEER_LOST, f"Contact with another training process was lost: {error}")


@contextmanager
def failing_as_peer_lost() -> Iterator[None]:
    """Reports a collective's RuntimeError as `PeerLost`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise peer_lost(error) from error
