"""Data parallelism: every process holds the model, and gradients are summed once per step.

All gradients are views of one buffer, whose last element carries the loss. torch's DistributedDataParallel would
average instead of sum, broadcast the frozen weights, and stall on a parameter that one rank's tokens did not reach.
"""

import torch
from torch import Tensor, nn

from tunelet_api.spec import Training
from tunelet_trainer.checkpoint import MOMENTS, PARAMETERS, key
from tunelet_trainer.parallel.gang import Gang


class DataParallel:
    def __init__(self, parameters: dict[str, nn.Parameter], training: Training, gang: Gang) -> None:
        self._parameters, self._gang, self._max_norm = parameters, gang, training.max_grad_norm
        sizes = [parameter.numel() for parameter in parameters.values()]
        self._buffer = torch.zeros(sum(sizes) + 1, device=gang.device)
        self._gradient, self._loss = self._buffer[:-1], self._buffer[-1]
        self._optimizer = torch.optim.AdamW(parameters.values(), weight_decay=training.weight_decay, foreach=True)
        for parameter, gradient in zip(parameters.values(), self._gradient.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
            # AdamW would make these at its first step, too late to load a checkpoint into.
            moments = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
            self._optimizer.state[parameter] = {"step": torch.tensor(0.0), **moments}

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        self._loss += loss.detach()

    def step(self, learning_rate: float) -> tuple[float, float]:
        self._gang.add_up(self._buffer)
        # In float64, as a float32 sum over millions of values drifts.
        loss, norm = self._loss.item(), torch.linalg.vector_norm(self._gradient, dtype=torch.float64).item()
        if 0 < self._max_norm < norm:
            self._gradient *= self._max_norm / (norm + 1e-6)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self._buffer.zero_()
        return loss, norm

    def state(self) -> dict[str, Tensor]:
        state = {}
        for name, parameter in self._parameters.items():
            state[key(PARAMETERS, name)] = parameter.detach()
            state |= {key(moment, name): self._optimizer.state[parameter][moment] for moment in MOMENTS}
        return state

    def resume_at(self, step: int) -> None:
        for state in self._optimizer.state.values():
            state["step"].fill_(step)
