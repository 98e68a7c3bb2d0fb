"""Fused RMSNorm, for the families that have Llama's. It takes fewer passes, and saves no float32 activations."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tunelet_model.compat.torch import patch_forward


def _bytecode(function: object) -> object:
    code = getattr(function, "__code__", None)
    return None if code is None else (code.co_code, code.co_names, code.co_consts)


def modules_like(module_class: type[nn.Module], model: nn.Module) -> list[Any]:
    """Returns the modules whose `forward` has the same bytecode as that of `module_class`.

    transformers copies a module's code from family to family, so the code shows what the class's name cannot.
    """
    wanted = _bytecode(module_class.forward)
    return [module for module in model.modules() if _bytecode(type(module).forward) == wanted]


class _CpuRmsNorm(torch.autograd.Function):
    """RMSNorm for a CPU, where torch has no fused kernel."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        upcast = hidden.float()
        mean_square = torch.linalg.vector_norm(upcast, dim=-1, keepdim=True).square_().div_(len(weight))
        inverse_rms = mean_square.add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, inverse_rms)
        output: Tensor = (upcast * inverse_rms).to(hidden.dtype) * weight
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        normed = hidden.float() * inverse_rms
        grad_output = grad_output.float()
        grad_weight_by_token = (grad_output * normed).flatten(0, -2)
        # Normalizing removes the gradient's component along `normed`.
        along_normed = (grad_weight_by_token * weight.float()).mean(-1).view_as(inverse_rms)
        grad_hidden = (grad_output * weight.float()).addcmul_(normed, along_normed, value=-1).mul_(inverse_rms)
        grad_weight = grad_weight_by_token.sum(0) if ctx.needs_input_grad[1] else None
        return grad_hidden, grad_weight, None


_cpu_rms_norm: Callable[..., Tensor] = _CpuRmsNorm.apply


def _cpu_forward(module: Any, hidden: Tensor) -> Tensor:
    return _cpu_rms_norm(hidden, module.weight, module.variance_epsilon)


def _gpu_forward(module: Any, hidden: Tensor) -> Tensor:
    weight: Tensor = module.weight
    with torch.autocast(hidden.device.type, enabled=False):
        if hidden.dtype == weight.dtype:
            return torch.rms_norm(hidden, weight.shape, weight, module.variance_epsilon)
        return weight * torch.rms_norm(hidden, weight.shape, None, module.variance_epsilon)


def forward_on(device: torch.device) -> Callable[[Any, Tensor], Tensor]:
    """Returns the device's fused forward pass, which takes the module and its input, [..., width]."""
    return _cpu_forward if device.type == "cpu" else _gpu_forward


def rms_norms(model: nn.Module) -> list[Any]:
    """Returns the modules that compute what `LlamaRMSNorm` does."""
    return [module for module in modules_like(LlamaRMSNorm, model) if module.weight.ndim == 1]


class Float32Norm(NamedTuple):
    """An RMSNorm that multiplies by `offset + weight` in float32, as Gemma's and OLMo 2's do."""

    module: Any
    epsilon: float
    offset: float


def _as_float32_norm(module: Any) -> Float32Norm | None:
    """Runs a copy of the module on the host, with a random weight, and returns the description that fits it."""
    epsilon = getattr(module, "eps", getattr(module, "variance_epsilon", None))
    if not isinstance(epsilon, float):
        return None
    has_only_weight = [name for name, _ in module.named_parameters()] == ["weight"] and module.weight.ndim == 1
    forward = type(module).forward
    if not has_only_weight or len(inspect.signature(forward).parameters) != 2:
        return None
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(module.weight.shape, generator=generator)
    hidden = torch.randn(1, 2, len(weight), generator=generator) * epsilon**0.5  # So small that epsilon matters.
    stand_in = copy.copy(module)
    vars(stand_in)["weight"] = weight
    try:
        output = forward(stand_in, hidden)
        keeps_dtype = forward(stand_in, hidden.bfloat16()).dtype == torch.bfloat16
    except Exception:  # It needs another input, so it is no such norm.
        return None
    for offset in (0.0, 1.0):
        expected = torch.rms_norm(hidden, weight.shape, offset + weight, epsilon)
        if keeps_dtype and output.shape == hidden.shape and torch.allclose(output, expected, atol=1e-5):
            return Float32Norm(module, epsilon, offset)
    return None


def float32_norms(model: nn.Module) -> list[Float32Norm]:
    """Returns the model's `Float32Norm`s. torch's own `RMSNorm` is left out, since it is fused already."""
    modules = [module for module in model.modules() if not isinstance(module, nn.RMSNorm)]
    return [norm for norm in map(_as_float32_norm, modules) if norm]


def patch_norms(model: nn.Module, device: torch.device) -> None:
    """Switches the model's RMSNorms to the fused kernel."""
    for module in rms_norms(model):
        patch_forward(module, partial(forward_on(device), module))
