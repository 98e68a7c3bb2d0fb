"""`DataParallel`: the optimizer step of `ddp` and `fsdp`, each with or without expert parallelism.

A trainable parameter's gradient is reduced in one of three ways:

- replicated: every rank has the parameter, and the gradients are summed over all ranks;
- sharded by expert parallelism: they are summed over the ranks that hold the same experts;
- sharded by FSDP: FSDP sums them itself.

The first two each have one flat gradient buffer. torch's DistributedDataParallel would average instead of sum,
broadcast the frozen weights, and stall on a parameter that one rank's tokens did not reach. An adapter's buffer is
summed after the last backward pass, and a whole model's during it, by `GradientBuckets`.
"""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tunelet_model.checkpoint.flat_shard import FlatShard
from tunelet_model.checkpoint.reader import MOMENTS, PARAMETERS, key
from tunelet_model.compat.torch import set_grad_scale
from tunelet_model.loader import LayerwiseLoader
from tunelet_model.train_model import TrainModel
from tunelet_trainer.parallel.gradient_buckets import GradientBuckets
from tunelet_trainer.parallel.strategy import Strategy, T, adamw, init_moments
from tunelet_trainer.parallel.world import World

_FIRST_SCALE = 2.0**16
_SCALE_GROWTH_INTERVAL = 200


def ddp(loader: LayerwiseLoader, world: World) -> Strategy:
    """Loads the model on every rank, whole except for the experts that expert parallelism shards."""
    loader.load_all()
    return DataParallel(loader.train_model, world)


def _flat_grad_buffer(parameters: list[nn.Parameter], device: torch.device) -> Tensor:
    """Returns a flat buffer of zeros, and makes each parameter's gradient a view of it."""
    sizes = [parameter.numel() for parameter in parameters]
    buffer = torch.zeros(sum(sizes), device=device)
    if parameters:
        for parameter, grad in zip(parameters, buffer.split(sizes), strict=True):
            parameter.grad = grad.view_as(parameter)
    return buffer


def _local(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a tensor, detached."""
    if isinstance(tensor, DTensor):
        tensor = tensor.to_local()
    return tensor.detach()


def _squared_norm(grad: Tensor) -> Tensor:
    """Sums in float64, as a float32 sum over millions of values drifts, and in parts, as upcasting makes a copy."""
    parts = grad.flatten().split(2**22)
    return torch.stack([torch.linalg.vector_norm(part, dtype=torch.float64) for part in parts]).square().sum()


class DataParallel:
    """A `Strategy` with gradient clipping and, for float16, dynamic loss scaling."""

    def __init__(self, train_model: TrainModel, world: World) -> None:
        self._train_model = train_model
        self._world = world
        self._parameters: dict[str, nn.Parameter] = {}
        self._fsdp_parameters: dict[str, nn.Parameter] = {}
        replicated = []
        experts = []
        for name, trainable in train_model.trainable.items():
            parameter = train_model.get_parameter(trainable.path)
            self._parameters[name] = parameter
            if isinstance(parameter, DTensor):
                self._fsdp_parameters[name] = parameter
            elif trainable.experts:
                experts.append(parameter)
            else:
                replicated.append(parameter)
        self._replicated_grads = _flat_grad_buffer(replicated, world.device)
        self._expert_grads = _flat_grad_buffer(experts, world.device)
        self._buckets = None
        if train_model.spec.method == "full" and replicated and world.size > 1:
            self._buckets = GradientBuckets(train_model, world)
            self._buckets.add(replicated, self._replicated_grads, None)
            if experts and world.dims.ep_replicate > 1:
                self._buckets.add(experts, self._expert_grads, self._same_experts())
        # The optimizer gets plain tensors that share the parameters' memory.
        self._local_weights = {name: _local(parameter) for name, parameter in self._parameters.items()}
        self._optimizer = adamw(self._local_weights, train_model)
        for weight in self._local_weights.values():
            init_moments(self._optimizer, weight)
        # Small gradients underflow in float16, unless the loss is scaled up.
        self._scales_loss = train_model.dtype == torch.float16
        self._loss_scale = _FIRST_SCALE if self._scales_loss else 1.0
        self._steps_since_overflow = 0

    def forward(self, compute: Callable[[], T]) -> T:
        output: T = self._train_model(compute)
        return output

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if self._buckets:
            self._buckets.before_backward(is_last)
        (loss * self._loss_scale).backward()

    def step(self, learning_rate: float) -> float | None:
        for name, parameter in self._parameters.items():
            self._local_weights[name].grad = None if parameter.grad is None else _local(parameter.grad)
        is_complete = self._all_reduce_gradients()
        if not is_complete:
            self._zero_gradients()
            return None
        grad_norm = self._global_grad_norm() / self._loss_scale
        self._update(grad_norm, learning_rate)
        self._zero_gradients()
        # At a scale of 1, a gradient that is not finite is no overflow that scaling has caused.
        if not math.isfinite(grad_norm) and self._loss_scale > 1:
            self._loss_scale /= 2
            self._steps_since_overflow = 0
            return None
        self._steps_since_overflow += 1
        if self._scales_loss and self._steps_since_overflow % _SCALE_GROWTH_INTERVAL == 0:
            self._loss_scale *= 2
        return float(grad_norm)

    def _zero_gradients(self) -> None:
        self._replicated_grads.zero_()
        self._expert_grads.zero_()
        for name, parameter in self._fsdp_parameters.items():
            parameter.grad = None
            self._local_weights[name].grad = None

    def discard_gradients(self) -> None:
        if self._buckets:
            self._buckets.wait()
        self._zero_gradients()

    def _same_experts(self) -> dist.ProcessGroup:
        assert self._world.expert_mesh is not None
        return self._world.expert_mesh.get_group("ep_replicate")

    def _all_reduce_gradients(self) -> bool:
        """Returns whether the sums have every gradient."""
        if self._buckets:
            return self._buckets.finish()
        world = self._world
        if len(self._replicated_grads):
            world.all_reduce_sum(self._replicated_grads)
        if len(self._expert_grads):
            world.all_reduce_sum(self._expert_grads, self._same_experts())
        return True

    def _global_grad_norm(self) -> Tensor:
        """Returns the norm of the reduced gradient, in which each value counts once however many ranks hold it."""
        squared = _squared_norm(self._replicated_grads)
        if self._fsdp_parameters or len(self._expert_grads):
            of_experts = _squared_norm(self._expert_grads)
            of_fsdp = torch.zeros_like(of_experts)
            for name in self._fsdp_parameters:
                grad = self._local_weights[name].grad
                if grad is not None:
                    of_fsdp = of_fsdp + _squared_norm(grad)
            sharded = of_experts / self._world.dims.ep_replicate + of_fsdp / self._world.dims.dp_replicate
            squared = squared + self._world.all_reduce_sum(sharded)
        return squared.sqrt()

    def _update(self, grad_norm: Tensor, learning_rate: float) -> None:
        """Steps AdamW. Its kernel unscales and clips, or skips the step, so the host need not wait for the norm."""
        max_norm = self._train_model.spec.training.max_grad_norm or math.inf
        clip_divisor = ((grad_norm + 1e-6) / max_norm).clamp(min=1)
        grad_scale = (clip_divisor * self._loss_scale).float()
        set_grad_scale(self._optimizer, grad_scale, found_inf=(~grad_norm.isfinite()).float())
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()

    def _shard_start(self, name: str) -> int:
        """Returns the offset of this rank's part in the flattened parameter. Both shardings cut the first dimension."""
        trainable = self._train_model.trainable[name]
        first = 0
        if name in self._fsdp_parameters:
            shards = self._world.dims.dp_shard
            first = self._world.dp_rank % shards * math.ceil(trainable.shape[0] / shards)
        elif trainable.experts:
            first = trainable.experts.start
        return first * math.prod(trainable.shape[1:])

    def state(self) -> dict[str, FlatShard]:
        state = {}
        for name, weight in self._local_weights.items():
            shape = self._train_model.trainable[name].shape
            start = self._shard_start(name)
            state[key(PARAMETERS, name)] = FlatShard(shape, start, weight.view(-1))
            for moment in MOMENTS:
                state[key(moment, name)] = FlatShard(shape, start, self._optimizer.state[weight][moment].view(-1))
        return state

    def resume_at(self, step: int) -> None:
        for state in self._optimizer.state.values():
            state["step"].fill_(step)
