"""`ParallelDims`: how many ranks each form of parallelism uses."""

from dataclasses import dataclass
from typing import Self

from tunelet_api.spec import Parallel


@dataclass(frozen=True)
class ParallelDims:
    """The sizes of the device mesh's dimensions, named as in torchtitan. `World` builds the mesh from them."""

    dp_replicate: int
    """Data-parallel ranks that hold the same parameters and optimizer state: all under DDP, one a node under HSDP."""
    dp_shard: int
    """Data-parallel ranks that shard the optimizer state and, under FSDP and ZeRO-3, the parameters."""
    ep: int = 1
    """Ranks that a layer's experts are sharded over. They are data-parallel ranks too, so this adds none."""
    cp: int = 1
    """Ranks that share each sequence. They shard weights and sum gradients like any others, so this adds none."""

    @classmethod
    def of(cls, parallel: Parallel, world_size: int) -> Self:
        shards = 1 if parallel.strategy == "ddp" else world_size
        if parallel.hybrid_shard:
            shards //= parallel.nodes
        return cls(world_size // shards, shards, ep=parallel.expert_parallel, cp=parallel.context_parallel_size)

    @property
    def dp(self) -> int:
        """The number of ranks that gradients are summed over."""
        return self.dp_replicate * self.dp_shard

    @property
    def batch(self) -> int:
        """The number of parts that a global batch is split into: one for each `cp` consecutive ranks."""
        return self.dp // self.cp

    @property
    def ep_replicate(self) -> int:
        """The number of ranks that hold the same experts under expert parallelism."""
        return self.dp // self.ep


@dataclass(frozen=True)
class Sharding:
    """How FSDP lays out the model, as the planner has chosen."""

    replicas: int
    """The number of nodes if each has the whole model (HSDP), else 1."""
    shards: int
    reduces_once: bool
    """Each rank accumulates unsharded gradients, so that only a step's last micro-batch reduce-scatters them."""

    def describe(self) -> str:
        """Says so for the log and for `tunelet plan`."""
        mesh = f"across all {self.shards} ranks"
        if self.replicas > 1:
            mesh = f"within each of {self.replicas} nodes (HSDP)"
        if self.reduces_once:
            return f"{mesh}; gradients are reduced once in a step"
        return f"{mesh}; gradients are reduce-scattered after each micro-batch"
