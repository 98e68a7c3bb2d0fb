"""The layout: which process holds and computes what."""

from typing import Literal

from pydantic import Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.values import Count, FreeForm


class DeepSpeed(Section):
    stage: Literal[1, 2, 3] = 2
    """What ZeRO divides among the processes: 1 the optimizer's state, 2 the gradients too, 3 the weights too."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in host memory, and update it there."""
    offload_params: bool = False
    """Keep the weights in host memory between their uses."""
    config: FreeForm = {}
    """Your own DeepSpeed configuration to merge in: its content, not a path. A key that contradicts the rest of the
    spec is refused."""

    rules = (
        Rule(
            "!self.offloadParams || self.stage == 3",
            lambda deepspeed: not deepspeed.offload_params or deepspeed.stage == 3,
            "offloadParams needs stage: 3",
        ),
    )


class Parallel(Section):
    nodes: int = Field(1, ge=1, le=1024)
    """Pods that train together."""
    processes_per_node: Count | None = None
    """Training processes in each pod. Default: one for each of its GPUs, else 1."""
    strategy: Literal["ddp", "deepspeed", "fsdp"] = "ddp"
    """With `ddp` each process holds the whole model; `fsdp` (FSDP2) divides it among them; `deepspeed` is ZeRO."""
    deepspeed: DeepSpeed | None = None
    """Settings of `strategy: deepspeed`."""
    expert_parallel: Count = 1
    """Number of processes among which each layer's routed experts are divided. It must divide the number of experts,
    and `nodes` times `processesPerNode`."""
    experts_on_cpu: bool = False
    """Keep the frozen routed experts in host memory and compute them there, with the rest on the GPU."""

    rules = (
        Rule(
            "!has(self.deepspeed) || self.strategy == 'deepspeed'",
            lambda parallel: parallel.deepspeed is None or parallel.strategy == "deepspeed",
            "deepspeed needs strategy: deepspeed",
        ),
        Rule(
            # The API server tries each rule on the section's default, before the fields' own are filled in.
            "!has(self.expertParallel) || "
            "self.nodes * (has(self.processesPerNode) ? self.processesPerNode : 1) % self.expertParallel == 0",
            lambda parallel: parallel.nodes * (parallel.processes_per_node or 1) % parallel.expert_parallel == 0,
            "expertParallel must divide nodes times processesPerNode; set processesPerNode to a pod's GPUs",
        ),
    )

    @property
    def zero_stage(self) -> int:
        return (self.deepspeed or DeepSpeed()).stage if self.strategy == "deepspeed" else 0

    @property
    def name(self) -> str:
        strategy = f"ZeRO-{self.zero_stage}" if self.zero_stage else self.strategy
        return strategy + f", expertParallel {self.expert_parallel}" * (self.expert_parallel > 1)

    @property
    def divides_weights(self) -> bool:
        return self.strategy == "fsdp" or self.zero_stage == 3 or self.expert_parallel > 1
