"""`ParallelDims`: how many ranks each form of parallelism uses."""

from dataclasses import dataclass
from typing import Self

from tunelet_api.spec import Parallel


@dataclass(frozen=True)
class ParallelDims:
    """The sizes of the device mesh's dimensions, named as in torchtitan. `World` builds the mesh from them."""

    dp_replicate: int
    """Data-parallel ranks that each hold all parameters and optimizer state, as under DDP."""
    dp_shard: int
    """Data-parallel ranks that shard the optimizer state and, under FSDP and ZeRO-3, the parameters."""
    ep: int = 1
    """Ranks that a layer's experts are sharded over. They are data-parallel ranks too, so this adds none."""
    cp: int = 1
    """Ranks that share each sequence. They shard weights and sum gradients like any others, so this adds none."""

    @classmethod
    def of(cls, parallel: Parallel, world_size: int) -> Self:
        shards = 1 if parallel.strategy == "ddp" else world_size
        return cls(world_size // shards, shards, ep=parallel.expert_parallel, cp=parallel.context_parallel)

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
