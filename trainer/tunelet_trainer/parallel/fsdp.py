"""FSDP2: each rank keeps a shard of every weight, and all-gathers a layer for as long as it computes with it.

On a two-dimensional mesh (HSDP) the shards are gathered within a node. Only the gradients cross between nodes, in a
step's last backward pass.
"""

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from tunelet_model.compat.torch import discard_unreduced_gradients
from tunelet_model.loader import LayerwiseLoader
from tunelet_model.train_model import TrainModel
from tunelet_trainer.parallel.data_parallel import DataParallel
from tunelet_trainer.parallel.dims import Sharding
from tunelet_trainer.parallel.strategy import Strategy
from tunelet_trainer.parallel.world import World


class _FullySharded(DataParallel):
    def __init__(self, train_model: TrainModel, world: World, reduces_once: bool) -> None:
        super().__init__(train_model, world)
        self._reduces_once = reduces_once
        self._holds_unsharded_gradients = False
        # FSDP cannot put off the reduction of a layer that has never run, such as one that only images reach.
        self._have_run: set[nn.Module] = set()
        for module in train_model.modules():
            if isinstance(module, FSDPModule):
                module.register_forward_pre_hook(lambda block, _inputs: self._have_run.add(block))

    def backward(self, loss: Tensor, is_last: bool) -> None:
        reduce_scatters = is_last or not self._reduces_once
        for block in self._have_run:
            assert isinstance(block, FSDPModule)
            block.set_requires_gradient_sync(reduce_scatters, recurse=False)
            block.set_requires_all_reduce(is_last, recurse=False)
        if not reduce_scatters:
            self._holds_unsharded_gradients = True
        super().backward(loss, is_last)

    def step(self, learning_rate: float) -> float | None:
        self._holds_unsharded_gradients = False
        return super().step(learning_rate)

    def discard_gradients(self) -> None:
        """A pass has run out of memory. If unsharded gradients had a part in that, they are not kept again."""
        ran_out_with_gradients = self._world.any_rank(self._holds_unsharded_gradients)
        if ran_out_with_gradients:
            self._reduces_once = False
        self._holds_unsharded_gradients = False
        assert isinstance(self._train_model, FSDPModule)
        self._train_model.reset_iter_state()
        discard_unreduced_gradients(self._train_model)
        super().discard_gradients()

    def resume_at(self, step: int) -> None:
        assert isinstance(self._train_model, FSDPModule)
        self._train_model.reshard()  # After a pass without gradients, the root still has its earlier weights gathered.
        super().resume_at(step)


def fsdp(loader: LayerwiseLoader, world: World, sharding: Sharding) -> Strategy:
    """Loads the model, and shards each layer as soon as it is materialized."""
    train_model = loader.train_model
    # Under LoRA the frozen weights have their dtype already, and packed 4-bit ones must not be cast.
    param_dtype = train_model.dtype if train_model.spec.method == "full" else None
    policy = MixedPrecisionPolicy(param_dtype=param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    experts = train_model.sharded_expert_parameters()
    mesh = world.shard_over(sharding.shards)
    for block in loader.blocks():
        sharded = fully_shard(block, mesh=mesh, mp_policy=policy, ignored_params=experts)
        # The loss is already normalized over the global batch. gloo can only sum.
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
    return _FullySharded(train_model, world, sharding.reduces_once)
