"""FSDP2: each rank keeps a shard of every weight, and all-gathers a layer for as long as it computes with it."""

import torch
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from tunelet_model.compat.torch import discard_unreduced_gradients
from tunelet_model.loader import LayerwiseLoader
from tunelet_trainer.parallel.data_parallel import DataParallel
from tunelet_trainer.parallel.strategy import Strategy
from tunelet_trainer.parallel.world import World


class _FullySharded(DataParallel):
    def discard_gradients(self) -> None:
        assert isinstance(self._train_model, FSDPModule)
        self._train_model.reset_iter_state()
        discard_unreduced_gradients(self._train_model)
        super().discard_gradients()

    def resume_at(self, step: int) -> None:
        assert isinstance(self._train_model, FSDPModule)
        self._train_model.reshard()  # After a pass without gradients, the root still has its earlier weights gathered.
        super().resume_at(step)


def fsdp(loader: LayerwiseLoader, world: World) -> Strategy:
    """Loads the model, and shards each layer as soon as it is materialized."""
    train_model = loader.train_model
    # Under LoRA the frozen weights have their dtype already, and packed 4-bit ones must not be cast.
    param_dtype = train_model.dtype if train_model.spec.method == "full" else None
    policy = MixedPrecisionPolicy(param_dtype=param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    experts = train_model.sharded_expert_parameters()
    for block in loader.blocks():
        sharded = fully_shard(block, mesh=world.dp_mesh, mp_policy=policy, ignored_params=experts)
        # The loss is already normalized over the global batch. gloo can only sum.
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
    return _FullySharded(train_model, world)
