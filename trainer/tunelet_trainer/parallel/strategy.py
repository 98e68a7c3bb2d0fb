"""What the loop asks of a way to share the work."""

from typing import Protocol

from torch import Tensor


class Strategy(Protocol):
    def backward(self, loss: Tensor) -> None:
        """Adds one micro-batch's gradient. `loss` is already divided by the global count of supervised tokens."""

    def step(self, learning_rate: float) -> tuple[float, float]:
        """Sums over all processes, clips and updates. Gives the global loss and the norm before clipping."""

    def state(self) -> dict[str, Tensor]:
        """The tensors of a checkpoint, named by `checkpoint.key`. Loading one writes into them."""

    def resume_at(self, step: int) -> None:
        """Called once a checkpoint has been loaded into `state()`."""
