"""DeepSpeed's ZeRO. A checkpoint reads and writes its partitions in place, so nothing is gathered for it."""

import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.spec.deepspeed_config import users_part
from tunelet_model.checkpoint.flat_shard import FlatShard
from tunelet_model.checkpoint.reader import MOMENTS, PARAMETERS, key
from tunelet_model.compat.deepspeed import (
    copy_master_weights_to_model,
    disable_compiled_ops,
    locate_fragment,
    master_weights,
    reset_engine,
)
from tunelet_model.loader import LayerwiseLoader
from tunelet_trainer.parallel.strategy import T, adamw, init_moments
from tunelet_trainer.parallel.unrounded import UnroundedWeights
from tunelet_trainer.parallel.world import World


def engine_config(spec: Spec, bfloat16: bool) -> dict[str, Any]:
    """Returns DeepSpeed's config: our settings, overlaid with the user's `parallel.deepspeed.config`."""
    settings = spec.parallel.deepspeed
    assert settings, "the spec is resolved"
    config: dict[str, Any] = {
        # Steps have any number of micro-batches, of any size, and end when `step` is called.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": spec.training.max_grad_norm,
        "bf16": {"enabled": bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        # torch's fused AdamW needs no compiler in the image, as DeepSpeed's would.
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": settings.stage,
            # The defaults would take 2 GB each, however small the adapter.
            "reduce_bucket_size": 2**25,
            "allgather_bucket_size": 2**25,
            # DeepSpeed treats some MoE blocks as leaves, and loses a leaf's gradients if its input needs none.
            "leaf_module": {"classes": []},
            "offload_optimizer": {"device": "cpu" if settings.offload_optimizer else "none"},
            "offload_param": {"device": "cpu" if settings.offload_params else "none"},
        },
    }
    for dotted, value in users_part(spec).items():
        *parents, name = dotted.split(".")
        section = config
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return config


def _start_deepspeed(config: dict[str, Any], world: World) -> Any:
    """Imports and initializes DeepSpeed, validates the config, and returns the module."""
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    import deepspeed

    deepspeed.logger.setLevel(logging.WARNING)
    deepspeed.logger.addFilter(lambda record: "leaf module configuration" not in record.getMessage())
    warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)
    # We use none of its compiled ops. It would probe the compiler for each, warn of a missing CUDA toolkit, and build
    # the one for shared memory, which serves inference alone.
    disable_compiled_ops()
    deepspeed.init_distributed("nccl" if world.device.type == "cuda" else "gloo", verbose=False)
    try:
        deepspeed.DeepSpeedConfig(config)
    except (AssertionError, TypeError, ValueError) as error:
        raise JobError(Reason.INVALID_SPEC, f"DeepSpeed refuses parallel.deepspeed.config: {error}") from error
    return deepspeed


class Zero:
    """The `Strategy` of `parallel.strategy: deepspeed`, at any ZeRO stage."""

    def __init__(self, loader: LayerwiseLoader, world: World) -> None:
        train_model = loader.train_model
        spec = train_model.spec
        self._train_model = train_model
        self._world = world
        # DeepSpeed's bfloat16 would round an adapter too, and at stage 1 brings another optimizer with other
        # partitions. Those cases use only the autocast of `TrainModel`.
        bfloat16 = spec.method == "full" and train_model.dtype == torch.bfloat16 and spec.parallel.zero_stage > 1
        config = engine_config(spec, bfloat16)
        deepspeed = _start_deepspeed(config, world)
        unrounded = UnroundedWeights(loader, world)
        for block in loader.blocks():
            if bfloat16:
                unrounded.keep(block)
                for parameter in block.parameters():
                    parameter.data = parameter.data.bfloat16()
            if spec.parallel.zero_stage == 3:
                deepspeed.zero.Init(module=block, config_dict_or_path=config)
        self._parameters = {
            name: train_model.get_parameter(trainable.path) for name, trainable in train_model.trainable.items()
        }
        self._adamw = adamw(self._parameters, train_model)
        self._engine, *_ = deepspeed.initialize(model=train_model, optimizer=self._adamw, config=config)
        for master in master_weights(self._engine):
            init_moments(self._adamw, master)
        if bfloat16:  # DeepSpeed has made its float32 master weights from the rounded ones.
            state = self.state()
            for name in unrounded.names():
                state[key(PARAMETERS, name)].copy_from(unrounded.pop(name))

    def forward(self, compute: Callable[[], T]) -> T:
        output: T = self._engine(compute)
        return output

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self._engine.backward(loss * self._world.dims.dp)  # DeepSpeed averages over the ranks.

    def discard_gradients(self) -> None:
        reset_engine(self._engine)

    def step(self, learning_rate: float) -> float:
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        return float(self._engine.get_global_grad_norm())

    def state(self) -> dict[str, FlatShard]:
        state = {}
        for name, parameter in self._parameters.items():
            shape = self._train_model.trainable[name].shape
            master, in_master, start = locate_fragment(self._engine, parameter, self._world.dp_rank)
            state[key(PARAMETERS, name)] = FlatShard(shape, start, master.detach()[in_master])
            for moment in MOMENTS:
                state[key(moment, name)] = FlatShard(shape, start, self._adamw.state[master][moment][in_master])
        return state

    def resume_at(self, step: int) -> None:
        for master in master_weights(self._engine):
            self._adamw.state[master]["step"].fill_(step)
        copy_master_weights_to_model(self._engine)
