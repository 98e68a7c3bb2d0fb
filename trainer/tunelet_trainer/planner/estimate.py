"""Estimates one rank's peak memory: what its strategy keeps, and the most that any moment of a step adds to that."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tunelet_api.spec import Spec
from tunelet_data.sampler import MICRO_BATCH_TOKENS, assign_to_ranks
from tunelet_model import onednn
from tunelet_pod.environment import ONEDNN_CACHE_CAPACITY
from tunelet_trainer.parallel.dims import ParallelDims
from tunelet_trainer.planner.activations import Step as Step
from tunelet_trainer.planner.activations import activations_of
from tunelet_trainer.planner.long_rows import NEITHER, LongRows
from tunelet_trainer.planner.rank import Rank
from tunelet_trainer.planner.sizes import Sizes
from tunelet_trainer.planner.state import state_of

_MIB = 2**20
# On a CPU, Python with its libraries and their workspaces. On a GPU, the workspaces of cuBLAS.
_RUNTIME = {"cpu": 500 * _MIB, "cuda": 64 * _MIB}
# DeepSpeed, and torch's compiler, which it imports.
_DEEPSPEED_ON_CPU = 100 * _MIB
# The kernels that oneDNN has compiled, at an average size. A few steps with different lengths fill its cache.
_ONEDNN_CACHE = ONEDNN_CACHE_CAPACITY * _MIB / 2
# The gaps between activations in glibc's heap, as a share of them. Plain `ddp` keeps them there, since that is faster.
_HEAP_GAPS = 1 / 3


@dataclass(frozen=True)
class Estimate:
    """One rank's memory, in bytes."""

    weights: float
    optimizer: float
    """Gradients and Adam's moments."""
    communication: float
    """What gathered layers, gradient buckets and the optimizer's step add to the peak."""
    activations: float
    runtime: float
    host: float
    """What a rank on a GPU offloads to host memory."""
    long_rows: LongRows = NEITHER

    @property
    def peak(self) -> int:
        """The total on the device."""
        return round(self.weights + self.optimizer + self.communication + self.activations + self.runtime)


def _micro_batches(rank: Rank, steps: list[Step]) -> Iterator[Step]:
    """Yields the micro-batches of all ranks in these steps. Context-parallel ranks have theirs in common."""
    max_tokens = rank.dims.cp * (rank.spec.training.micro_batch_tokens or MICRO_BATCH_TOKENS[rank.device])
    for step in steps:
        lengths = [length for length, _ in step]
        parts = min(rank.dims.batch, len(step))
        for of_part in assign_to_ranks(lengths, parts, max_tokens, rank.sizes.kernels.packing):
            for indices in filter(None, of_part):
                yield [step[index] for index in indices]


def _uses_onednn(rank: Rank) -> bool:
    """Whether the matmuls would go through oneDNN on this machine's CPU. In 16 bits, torch's own do."""
    device = torch.device(rank.device)
    if rank.dtype_bytes < 4:
        return onednn.is_faster(device, torch.bfloat16)
    return rank.spec.training.kernels != "none" and onednn.is_faster(device, torch.float32)


def estimate(
    sizes: Sizes, spec: Spec, device: str, world: int, steps: list[Step], shared: int = 0, long_rows: LongRows = NEITHER
) -> Estimate:
    """Estimates the peak of one of `world` ranks over these steps. All examples have a prefix of `shared` tokens."""
    rank = Rank(sizes, spec, device, ParallelDims.of(spec.parallel, world))
    state = state_of(rank)
    micro_batches = list(_micro_batches(rank, steps))
    most_tokens = max(micro_batches, key=lambda batch: sum(length for length, _ in batch))
    most_supervised = max(micro_batches, key=lambda batch: sum(supervised for _, supervised in batch))
    candidates = [activations_of(rank, batch, shared, long_rows) for batch in (most_tokens, most_supervised)]
    forward, backward, offloaded = map(max, *candidates)

    buffers = state.buffers
    added = max(forward + buffers.forward, backward + buffers.backward, buffers.alone)
    activations = max(forward, backward)
    runtime: float = _RUNTIME[device]
    if _uses_onednn(rank):
        runtime += _ONEDNN_CACHE
    if device == "cpu" and rank.zero_stage:
        runtime += _DEEPSPEED_ON_CPU
    elif device == "cpu" and not spec.parallel.divides_weights:
        runtime += _HEAP_GAPS * activations
    host = state.host + offloaded
    return Estimate(state.weights, state.optimizer, added - activations, activations, runtime, host, long_rows)
