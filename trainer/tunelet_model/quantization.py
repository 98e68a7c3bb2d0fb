"""Quantization for QLoRA: swaps loaded linear layers for bitsandbytes', the same layers as transformers would."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunelet_api.spec import Quantization
from tunelet_model.compat import bitsandbytes as bitsandbytes_compat
from tunelet_model.compat import peft as peft_compat
from tunelet_model.compat.torch import patch_forward
from tunelet_model.compat.transformers import kept_in_float32, kept_unquantized


def quantizable(model: PreTrainedModel) -> set[nn.Module]:
    """Returns the frozen linear layers, except the head, `modulesToSave` and those that the model keeps in float32."""
    excluded = set(model.get_output_embeddings().modules())
    for module in model.modules():
        if peft_compat.is_saved_module(module):
            excluded.update(module.modules())
    excluded_names = set(kept_unquantized(model))
    return {
        module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and module not in excluded
        and not module.weight.requires_grad
        and excluded_names.isdisjoint(name.split("."))
    }


def dequantized(layer: nn.Module) -> Tensor:
    """Returns the weight that a linear layer multiplies with, whether bitsandbytes has quantized it or not.

    On a CPU, peft's function for this replaces the parameter with a copy. The copy of an 8-bit weight has lost its
    scales, and ZeRO-3 does not know the copy of a 4-bit one.
    """
    weight = bitsandbytes_compat.dequantize_weight(layer)
    if weight is None:
        weight = peft_compat.dequantize_weight(layer)
    return weight.detach()


def _dora_forward(dora: nn.Module, inputs: Tensor, *, base_layer: Any, **arguments: Any) -> Tensor:
    return peft_compat.dora_update(dora, inputs, dequantized(base_layer), base_layer.bias, **arguments)


def patch_dora(model: nn.Module) -> None:
    """Makes DoRA read the base layers' weights through `dequantized`."""
    for module in model.modules():
        if peft_compat.is_dora(module):
            patch_forward(module, partial(_dora_forward, module))


class _FourBitMatmul(torch.autograd.Function):
    """Saves the layer for the backward pass. bitsandbytes saves the weight, which under ZeRO-3 is the gathered one."""

    @staticmethod
    def forward(ctx: Any, layer: Any, inputs: Tensor) -> Tensor:
        ctx.layer = layer
        with torch.autocast(inputs.device.type, enabled=False):  # It would override `computeDtype`.
            outputs: Tensor = type(layer).forward(layer, inputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor]:
        dtype = ctx.layer.compute_dtype
        grad_inputs = grad_output.to(dtype) @ dequantized(ctx.layer).to(dtype)
        return None, grad_inputs.to(grad_output.dtype)


class _DequantizingMatmul(torch.autograd.Function):
    """Multiplies with a layer's dequantized weight, and dequantizes it again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, layer: nn.Module, inputs: Tensor) -> Tensor:
        ctx.layer = layer
        return inputs @ dequantized(layer).to(inputs.dtype).T

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor]:
        return None, grad_output @ dequantized(ctx.layer).to(grad_output.dtype)


_dequantizing_matmul: Callable[[nn.Module, Tensor], Tensor] = _DequantizingMatmul.apply


def _stored_layer_forward(layer: Any, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    outputs = _dequantizing_matmul(layer, inputs.to(dtype))
    return outputs if layer.bias is None else outputs + layer.bias.to(dtype)


def patch_stored_layers(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Makes a bitsandbytes release whose layers stay packed compute what it does in a layout that dequantizes them.

    Their own forward pass has the release's compute dtype or, in 8 bits, depends on the rest of the batch.
    """
    packed = [module for module in model.modules() if type(module).__module__.startswith("bitsandbytes.")]
    if not packed:
        return
    for layer in packed:
        patch_forward(layer, partial(_stored_layer_forward, layer, dtype))
    # transformers leaves the other weights of such a release in their stored dtype, whatever it is asked for.
    packed_weights = {layer.weight for layer in packed}
    in_float32 = kept_in_float32(model, dtype)
    for name, parameter in model.named_parameters():
        if parameter not in packed_weights and not parameter.requires_grad:
            stays_float32 = any(part in name for part in in_float32)
            parameter.data = parameter.data.to(torch.float32 if stays_float32 else dtype)


def quantize_block(block: nn.Module, pending: set[nn.Module], settings: Quantization, dtype: torch.dtype) -> None:
    """Replaces the block's layers that are in `pending` with quantized ones, and removes them from `pending`."""
    paths = [path for path, module in block.named_modules() if module in pending]
    for path in paths:
        linear = block.get_submodule(path)
        pending.remove(linear)
        block.set_submodule(path, _quantized(linear, settings, dtype))
        if isinstance(linear, Conv1D):
            peft_compat.mark_untransposed(block, path)


def fake_quantize(weight: Tensor, settings: Quantization) -> Tensor:
    """Quantizes and dequantizes a weight, [outputs, inputs]: the values that its quantized layer multiplies with."""
    from bitsandbytes import functional as bnb

    restored: Tensor
    if settings.bits == 8:
        values, scales, _ = bnb.int8_vectorwise_quant(weight.contiguous().half())
        restored = bnb.int8_vectorwise_dequant(values, scales)
    else:
        options = {"compress_statistics": settings.double_quant, "quant_type": settings.type}
        values, quant_state = bnb.quantize_4bit(weight.contiguous(), **options)
        restored = bnb.dequantize_4bit(values, quant_state)
    return restored.view(weight.shape)


def _quantized(linear: Any, settings: Quantization, dtype: torch.dtype) -> nn.Module:
    from bitsandbytes import nn as bnb

    weight = linear.weight.T if isinstance(linear, Conv1D) else linear.weight
    weight = weight.detach().contiguous()
    outputs, inputs = weight.shape
    layer: nn.Module
    if settings.bits == 8:
        # With an outlier threshold, an example's result would depend on the others in its micro-batch.
        layer = bnb.Linear8bitLt(inputs, outputs, bias=False, has_fp16_weights=False, threshold=0.0, device="meta")
        layer.weight = bnb.Int8Params(weight.cpu(), requires_grad=False).to(weight.device)
    else:
        options = {
            "compress_statistics": settings.double_quant,
            "quant_type": settings.type,
            "quant_storage": getattr(torch, str(settings.storage_dtype)),
        }
        compute_dtype = getattr(torch, settings.compute_dtype) if settings.compute_dtype else dtype
        layer = bnb.Linear4bit(inputs, outputs, bias=False, compute_dtype=compute_dtype, device="meta", **options)
        layer.weight = bnb.Params4bit(weight, requires_grad=False, module=layer, **options).to(weight.device)
        patch_forward(layer, partial(_FourBitMatmul.apply, layer))
    layer.bias = linear.bias
    # It stays in training mode: otherwise, on a CPU, it uses kernels that are meant for inference.
    return layer
