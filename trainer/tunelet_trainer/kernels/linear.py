"""Plain linear layers through oneDNN, and the dtype that a matmul runs in."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tunelet_model.compat.torch import patch_forward
from tunelet_model.onednn import matmul


def working_dtype(inputs: Tensor) -> torch.dtype:
    """Returns the dtype that a matmul with `inputs` would run in: autocast's if that is on."""
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return matmul(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        flat_grad = grad_output.reshape(-1, len(weight))
        grad_inputs = matmul(grad_output, weight.T) if needs_inputs else None
        grad_weight = matmul(flat_grad.T, inputs.reshape(-1, weight.shape[1]).T) if needs_weight else None
        grad_bias = flat_grad.sum(0) if needs_bias else None
        return grad_inputs, grad_weight, grad_bias


onednn_linear: Callable[..., Tensor] = _OneDnnLinear.apply
"""`torch.nn.functional.linear` through oneDNN, forward and backward."""


def _onednn_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return onednn_linear(inputs, layer.weight, layer.bias)


def patch_onednn(model: nn.Module) -> None:
    """Switches the linear layers of a float32 model to `onednn_linear`."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            patch_forward(layer, partial(_onednn_forward, layer))
