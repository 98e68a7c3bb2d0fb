"""How much memory is free now, on the device and on the host."""

import os
import resource
import sys
from collections.abc import Callable

import numpy as np
import psutil
import torch

from tunelet_trainer.data.chat import Example

# The rest is for the gaps between allocations, and for experts that get more than their share.
USABLE = 0.75


def fullest(tokens: int, longest: int, vocabulary: int) -> list[Example]:
    """The micro-batch of that size that takes the most memory: long examples, wholly trained, that share nothing."""
    ids = np.random.RandomState(0).randint(vocabulary, size=tokens).astype(np.int32)
    parts = np.split(ids, range(longest, tokens - 1, longest))
    return [Example(part, np.arange(len(part)) > 0) for part in parts]


def share_of_room(work: Callable[[], object], device: torch.device) -> float:
    """What `work` takes at its peak, of the GPU's memory that it could have."""
    torch.cuda.reset_peak_memory_stats(device)
    work()
    held = torch.cuda.memory_allocated(device)
    room = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - held
    taken = torch.cuda.max_memory_allocated(device) - held
    torch.cuda.reset_peak_memory_stats(device)  # The peak that status shows is training's.
    return taken / (USABLE * room)


def host_can_spare(size: int, limit: int | None) -> bool:
    """For each process of this pod, beyond the most that it has needed so far. `limit` is the pod's memory."""
    processes, host = int(os.environ["LOCAL_WORLD_SIZE"]), psutil.virtual_memory()
    share = (limit or host.total) / processes
    # A small part is granted whatever the peak, which counts the mapped files of the model too.
    return size < min(host.available / processes / 2, max(share / 20, (share - peak_on_host()) / 2))


def peak_on_host() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
