"""FSDP2: each process keeps some rows of every weight, and gathers a layer for as long as it computes with it."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tunelet_trainer.model.filling import Filling
from tunelet_trainer.parallel.gang import Gang
from tunelet_trainer.parallel.native import Native
from tunelet_trainer.parallel.strategy import Strategy


def fsdp(filling: Filling, gang: Gang) -> Strategy:
    learner, mesh = filling.learner, init_device_mesh(gang.device.type, (gang.size,))
    # Under LoRA the frozen weights have their type already, and packed 4-bit ones must not be cast.
    gathered_as = learner.dtype if learner.spec.method == "full" else None
    policy = MixedPrecisionPolicy(param_dtype=gathered_as, reduce_dtype=torch.float32, cast_forward_inputs=False)
    experts = learner.divided_experts()
    for block in filling.blocks():
        sharded = fully_shard(block, mesh=mesh, mp_policy=policy, ignored_params=experts)
        # The loss is already divided by the global count of tokens. gloo can only sum.
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
    return Native(learner, gang)
