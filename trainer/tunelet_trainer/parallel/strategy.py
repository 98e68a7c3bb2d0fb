"""`Strategy`: what the training step asks of DDP, FSDP and ZeRO alike, and the optimizer that they share."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from tunelet_model.checkpoint.flat_shard import FlatShard
from tunelet_model.train_model import TrainModel

T = TypeVar("T")


class Strategy(Protocol):
    """It is built from a `LayerwiseLoader` and the `World`. All ranks make every call together."""

    def forward(self, compute: Callable[[], T]) -> T:
        """Runs `compute` as the forward pass of the `TrainModel`, with its sharded weights gathered as needed."""

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Accumulates one micro-batch's gradient. `loss` is already divided by the global batch's normalizer.

        `is_last` says that `step` comes next, so that the gradients may be summed over the ranks during this pass.
        """

    def discard_gradients(self) -> None:
        """Forgets all passes since the last step. The last may have raised, at a different point on each rank."""

    def step(self, learning_rate: float) -> float | None:
        """Sums the gradients over all ranks, clips them and updates the weights. Returns the norm before clipping.

        None means that nothing was updated and the step must be repeated, as when float16 has overflowed.
        """

    def state(self) -> dict[str, FlatShard]:
        """Returns this rank's shards of a checkpoint, named by `reader.key`. Loading one writes into them."""

    def resume_at(self, step: int) -> None:
        """Sets the optimizer's step count, once a checkpoint has been loaded into `state()`."""


def adamw(tensors: Mapping[str, Tensor], train_model: TrainModel) -> torch.optim.AdamW:
    """Returns a fused AdamW with weight decay on matrices only, not on biases and norms."""
    groups: dict[bool, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        is_matrix = len(train_model.trainable[name].shape) > 1 and not name.endswith("_bias")  # Experts stack theirs.
        weight_decay = train_model.spec.training.weight_decay if is_matrix else 0.0
        group = groups.setdefault(is_matrix, {"params": [], "weight_decay": weight_decay})
        group["params"].append(tensor)
    return torch.optim.AdamW(list(groups.values()), fused=True)


def init_moments(optimizer: torch.optim.Optimizer, tensor: Tensor) -> None:
    """Allocates Adam's state for a tensor. AdamW would do so at its first step, too late to load a checkpoint into."""
    optimizer.state[tensor] = {
        "step": torch.zeros((), device=tensor.device),
        "exp_avg": torch.zeros_like(tensor),
        "exp_avg_sq": torch.zeros_like(tensor),
    }
