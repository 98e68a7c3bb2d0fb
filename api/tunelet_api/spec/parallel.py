"""`spec.parallel`: the layout, which is the number of ranks and how the model is sharded among them."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.values import Count, FreeForm


class DeepSpeed(Section):
    """The ZeRO stage and its offloading."""

    stage: Literal[1, 2, 3] = 2
    """What ZeRO shards across the ranks: 1 the optimizer state, 2 the gradients too, 3 the weights too."""
    offload_optimizer: bool = False
    """Keep the optimizer state in host memory, and update it there."""
    offload_params: bool = False
    """Keep the weights in host memory between their uses."""
    config: FreeForm = {}
    """Your own DeepSpeed configuration, as content and not as a path. A key that contradicts the rest of the spec is
    rejected."""

    rules = (
        Rule(
            "!self.offloadParams || self.stage == 3",
            lambda deepspeed: not deepspeed.offload_params or deepspeed.stage == 3,
            "offloadParams needs stage: 3",
        ),
    )


def _divides_ranks(field: str, size_of: Callable[[Any], int]) -> Rule:
    """Returns the rule that the ranks can be split into groups of the field's size."""
    return Rule(
        # The API server runs each rule on the section's default, before the fields' defaults are filled in.
        f"!has(self.{field}) || "
        f"self.nodes * (has(self.processesPerNode) ? self.processesPerNode : 1) % self.{field} == 0",
        lambda parallel: parallel.nodes * (parallel.processes_per_node or 1) % size_of(parallel) == 0,
        f"{field} must divide nodes times processesPerNode; set processesPerNode to a pod's GPUs",
    )


class Parallel(Section):
    """The number of nodes and ranks, and the parallelism strategy."""

    nodes: int = Field(1, ge=1, le=1024)
    """Pods that train together."""
    processes_per_node: Count | None = None
    """Training processes (ranks) in each pod. Default: one for each of its GPUs, else 1. On a CPU, `tunelet run`
    starts up to one for each core."""
    strategy: Literal["ddp", "deepspeed", "fsdp"] = "ddp"
    """With `ddp` each rank has the whole model; `fsdp` (FSDP2) shards it across the ranks; `deepspeed` is ZeRO."""
    hybrid_shard: bool | None = None
    """Under `fsdp`, shard the model within each node and replicate it across the nodes (HSDP), instead of sharding it
    across all ranks. Default: yes, if by estimate that leaves a third of the memory free."""
    deepspeed: DeepSpeed | None = None
    """Settings of `strategy: deepspeed`."""
    expert_parallel: Count = 1
    """Number of ranks across which each layer's routed experts are sharded. It must divide the number of experts,
    and `nodes` times `processesPerNode`."""
    context_parallel: Count | None = None
    """Number of ranks that share each sequence, for rows too long for one device. It must divide `nodes` times
    `processesPerNode`. Default: 1."""
    experts_on_cpu: bool = False
    """Keep the frozen routed experts in host memory and compute them there, with the rest on the GPU."""

    rules = (
        Rule(
            "!has(self.deepspeed) || self.strategy == 'deepspeed'",
            lambda parallel: parallel.deepspeed is None or parallel.strategy == "deepspeed",
            "deepspeed needs strategy: deepspeed",
        ),
        Rule(
            "!has(self.hybridShard) || self.strategy == 'fsdp'",
            lambda parallel: parallel.hybrid_shard is None or parallel.strategy == "fsdp",
            "hybridShard needs strategy: fsdp",
        ),
        _divides_ranks("expertParallel", lambda parallel: parallel.expert_parallel),
        _divides_ranks("contextParallel", lambda parallel: parallel.context_parallel_size),
    )

    @property
    def context_parallel_size(self) -> int:
        """`contextParallel`, which has no default in the CRD because an older operator would not know the field."""
        return self.context_parallel or 1

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage, or 0 without DeepSpeed."""
        if self.strategy != "deepspeed":
            return 0
        return (self.deepspeed or DeepSpeed()).stage

    @property
    def name(self) -> str:
        """The strategy as messages name it, such as `ZeRO-3` or `fsdp, expertParallel 4`."""
        parts = [f"ZeRO-{self.zero_stage}" if self.zero_stage else self.strategy]
        if self.expert_parallel > 1:
            parts.append(f"expertParallel {self.expert_parallel}")
        if self.context_parallel_size > 1:
            parts.append(f"contextParallel {self.context_parallel_size}")
        return ", ".join(parts)

    @property
    def divides_weights(self) -> bool:
        """Whether the weights are sharded across ranks."""
        return self.strategy == "fsdp" or self.zero_stage == 3 or self.expert_parallel > 1
