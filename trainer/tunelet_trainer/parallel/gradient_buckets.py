"""`GradientBuckets`: all-reduces the gradients of `ddp` a layer at a time, during a step's last backward pass.

torch's DistributedDataParallel starts a bucket when its last gradient arrives. That moment differs between ranks where
one rank's tokens did not reach a parameter. The bucket would then fall between other collectives of the pass (those of
expert and context parallelism) on each rank, and they would wait for each other. So buckets start only where the
backward pass enters a decoder layer, which all ranks do equally often.

The first step shows after how many layers each bucket is complete. If a gradient ever arrives later than that, the
schedule is corrected and the step is repeated.
"""

from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tunelet_model.base import layers_of
from tunelet_model.train_model import TrainModel
from tunelet_trainer.parallel.world import World


@dataclass
class _Bucket:
    grads: Tensor
    group: dist.ProcessGroup | None
    last_arrival: int = 0
    """The most layers that a backward pass had entered when a gradient of this bucket arrived, on this rank."""
    work: dist.Work | None = None


class GradientBuckets:
    """All ranks make every call together."""

    def __init__(self, train_model: TrainModel, world: World) -> None:
        self._world = world
        self._buckets: list[_Bucket] = []
        self._schedule: list[int] = []
        """The `last_arrival` of each bucket over all ranks. It is empty during the first step."""
        self._layers_entered = 0
        self._is_last_pass = False
        self._came_late = False
        layers = layers_of(train_model).values()
        self._layer_of = {id(parameter): layer for layer in layers for parameter in layer.parameters()}
        for layer in layers:
            layer.register_forward_hook(self._watch_output)

    def add(self, parameters: list[nn.Parameter], grads: Tensor, group: dist.ProcessGroup | None) -> None:
        """Cuts `grads`, the flat buffer of the parameters' gradients, into buckets that are summed over `group`."""
        start = 0
        for _layer, members in groupby(parameters, lambda parameter: self._layer_of.get(id(parameter))):
            of_layer = list(members)
            size = sum(parameter.numel() for parameter in of_layer)
            bucket = _Bucket(grads[start : start + size], group)
            self._buckets.append(bucket)
            for parameter in of_layer:
                parameter.register_post_accumulate_grad_hook(partial(self._note_arrival, bucket))
            start += size

    def before_backward(self, is_last: bool) -> None:
        self._layers_entered = 0
        self._is_last_pass = is_last

    def _watch_output(self, _layer: nn.Module, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        hidden_states = output if isinstance(output, Tensor) else output[0]
        if hidden_states.requires_grad:
            hidden_states.register_hook(self._enter_layer)

    def _enter_layer(self, _grad: Tensor) -> None:
        if self._is_last_pass and self._schedule:
            for bucket, last_arrival in zip(self._buckets, self._schedule, strict=True):
                if last_arrival == self._layers_entered:
                    self._start(bucket)
        self._layers_entered += 1

    def _note_arrival(self, bucket: _Bucket, _parameter: Tensor) -> None:
        bucket.last_arrival = max(bucket.last_arrival, self._layers_entered)
        if bucket.work is not None:
            self._came_late = True

    def _start(self, bucket: _Bucket) -> None:
        bucket.work = dist.all_reduce(bucket.grads, group=bucket.group, async_op=True)

    def finish(self) -> bool:
        """Sums the remaining buckets. Returns False if a gradient has missed its bucket, so that the sums are wrong."""
        for bucket in self._buckets:
            if bucket.work is None:
                self._start(bucket)
        came_late = self._world.any_rank(self._came_late)
        self.wait()
        if came_late or not self._schedule:
            last_arrivals = torch.tensor([bucket.last_arrival for bucket in self._buckets])
            dist.all_reduce(last_arrivals, dist.ReduceOp.MAX)
            self._schedule = last_arrivals.tolist()
        return not came_late

    def wait(self) -> None:
        """Waits for the buckets that have started, after which the buffers may be written again."""
        for bucket in self._buckets:
            if bucket.work is not None:
                bucket.work.wait()
            bucket.work = None
        self._came_late = False
