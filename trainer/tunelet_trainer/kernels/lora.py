"""Fused LoRA: the linear layers that take one input, such as q, k and v, and their LoRA updates as one operation.

peft upcasts the input to float32, scales the update at its full width and adds it in a further pass, and the backward
pass mirrors each of these. Here the layers' A factors are multiplied together, only that [tokens, ranks] intermediate
is scaled, and every addition is part of a matmul.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunelet_model.base import layers_of
from tunelet_model.compat.peft import is_plain_lora, lora_parts
from tunelet_model.compat.torch import patch_forward
from tunelet_model.onednn import add_matmul, matmul
from tunelet_trainer.kernels.linear import working_dtype


class LoraWeights(NamedTuple):
    """The tensors of one layer."""

    weight: Tensor
    """[outputs, inputs], frozen, in the working dtype."""
    bias: Tensor | None
    lora_a: Tensor
    """[rank, inputs]"""
    lora_b: Tensor
    """[outputs, rank]"""


def cast_factors(layers: Sequence[LoraWeights], dtype: torch.dtype) -> list[Tensor]:
    """Returns the layers' A factors as one tensor, [ranks, inputs], and then each B factor, without gradients."""
    lora_as = [layer.lora_a.detach().to(dtype) for layer in layers]
    lora_bs = [layer.lora_b.detach().to(dtype) for layer in layers]
    return [torch.cat(lora_as) if len(layers) > 1 else lora_as[0], *lora_bs]


def _factor_gradient(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `left.T @ right`. A GPU writes it in the factor's dtype, which saves a cast and a rounding."""
    if left.is_cuda and dtype == torch.float32 and left.dtype != dtype:
        return torch.mm(left.T, right, out_dtype=dtype)
    if left.is_cpu and left.shape[1] > right.shape[1]:  # oneDNN copies its first operand if that is transposed.
        return matmul(right.T, left.T).T
    return matmul(left.T, right.T)


class _FusedLora(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, dropped: Tensor | None, scale: float, factors: list[Tensor], *tensors: Any
    ) -> tuple[Tensor, ...]:
        """`tensors` are the fields of each layer's `LoraWeights`."""
        weights = tensors[0::4]
        biases = tensors[1::4]
        lora_a, *lora_bs = factors
        flat_inputs = inputs.flatten(0, -2)
        lora_inputs = flat_inputs if dropped is None else dropped.flatten(0, -2)
        low_rank = matmul(lora_inputs, lora_a).mul_(scale)
        ctx.save_for_backward(lora_inputs, low_rank, lora_a, *weights, *lora_bs)
        ctx.scale = scale
        ctx.input_shape = inputs.shape
        ctx.has_dropout = dropped is not None
        ctx.factor_dtype = tensors[2].dtype
        ctx.ranks = [lora_b.shape[1] for lora_b in lora_bs]
        outputs = []
        for weight, bias, part, lora_b in zip(weights, biases, low_rank.split(ctx.ranks, 1), lora_bs, strict=True):
            output = matmul(flat_inputs, weight, None if bias is None else bias.to(inputs.dtype))
            output = add_matmul(output, part, lora_b)
            # Detached, since a view may not be changed in place, as OLMo does when it clips.
            outputs.append(output.view(*inputs.shape[:-1], len(weight)).detach())
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        lora_inputs, low_rank, lora_a, *others = ctx.saved_tensors
        weights = others[: len(grad_outputs)]
        lora_bs = others[len(grad_outputs) :]
        grads = [grad.flatten(0, -2).contiguous() for grad in grad_outputs]
        parts = [matmul(grad, lora_b.T) for grad, lora_b in zip(grads, lora_bs, strict=True)]
        grad_low_rank = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).mul_(ctx.scale)
        grad_inputs = None
        grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_inputs = matmul(grads[0], weights[0].T)
            for grad, weight in zip(grads[1:], weights[1:], strict=True):
                if grad.is_cuda:
                    grad_inputs.addmm_(grad, weight)
                else:  # With a large transposed weight, oneDNN's fused addition is slower.
                    grad_inputs += matmul(grad, weight.T)
            if ctx.has_dropout:
                grad_dropped = matmul(grad_low_rank, lora_a.T).view(ctx.input_shape)
            else:
                grad_inputs = add_matmul(grad_inputs, grad_low_rank, lora_a.T)
            grad_inputs = grad_inputs.view(ctx.input_shape)

        grad_lora_as = _factor_gradient(grad_low_rank, lora_inputs, ctx.factor_dtype).split(ctx.ranks)
        by_layer = zip(grads, low_rank.split(ctx.ranks, 1), grad_lora_as, ctx.needs_input_grad[5::4], strict=True)
        grad_tensors: list[Tensor | None] = []
        for grad, part, grad_lora_a, trains_bias in by_layer:
            grad_bias = grad.sum(0) if trains_bias else None
            grad_tensors += [None, grad_bias, grad_lora_a, _factor_gradient(grad, part, ctx.factor_dtype)]
        return grad_inputs, grad_dropped, None, None, *grad_tensors


_fused_lora: Callable[..., tuple[Tensor, ...]] = _FusedLora.apply


def fused_lora(
    inputs: Tensor, dropped: Tensor | None, layers: Sequence[LoraWeights], scale: float, factors: list[Tensor]
) -> tuple[Tensor, ...]:
    """Maps `inputs`, [..., inputs], to each layer's output, [..., outputs].

    `dropped` is `inputs` after dropout, or None. `factors` is what `cast_factors` returns for these layers.
    """
    return _fused_lora(inputs, dropped, scale, factors, *chain.from_iterable(layers))


class _Group:
    """Layers that are called with one input. The first computes all outputs, and the others collect theirs."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._layers = layers
        self._waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        """A layer's expected input, and its output."""
        self.casts: dict[torch.dtype, list[Tensor]] | None = None
        """Set while the factors cannot change."""

    def forward(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        first, *others = self._layers
        if layer is first:
            output, *other_outputs = self._compute(inputs)
            self._waiting = {other: (inputs, own) for other, own in zip(others, other_outputs, strict=True)}
            return output
        waiting = self._waiting.pop(layer, None)
        if waiting and waiting[0] is inputs:
            return waiting[1]
        return _Group([layer]).forward(layer, inputs)

    def discard_outputs(self, *_hook_arguments: object) -> None:
        """Frees the outputs that were not collected, as when a pass runs out of memory."""
        self._waiting.clear()

    def _compute(self, inputs: Tensor) -> tuple[Tensor, ...]:
        dtype = working_dtype(inputs)
        parts = [lora_parts(layer) for layer in self._layers]
        layers = [LoraWeights(p.base_layer.weight.to(dtype), p.base_layer.bias, p.lora_a, p.lora_b) for p in parts]
        casts = self.casts
        if casts is None or layers[0].lora_a.dtype == dtype:  # Those would be the parameters, which FSDP frees.
            casts = {}
        if dtype not in casts:
            casts[dtype] = cast_factors(layers, dtype)
        inputs = inputs.to(dtype)
        dropout = parts[0].dropout
        dropped = dropout(inputs) if isinstance(dropout, nn.Dropout) and dropout.training else None
        return fused_lora(inputs, dropped, layers, parts[0].scale, casts[dtype])


def fusable(model: nn.Module) -> list[nn.Module]:
    """Returns the LoRA layers that can be fused. peft still computes DoRA, quantized layers and GPT-2's `Conv1D`."""
    return [module for module in model.modules() if is_plain_lora(module)]


@contextmanager
def detect_shared_inputs(model: PreTrainedModel) -> Iterator[dict[nn.Module, list[list[nn.Module]]]]:
    """Watches a pass. The dict receives, for each module in a decoder layer, its children that can be computed as one.

    Those are LoRA layers that were called with the same tensor, and have the same scale and no dropout.
    """
    first_inputs: dict[nn.Module, Tensor] = {}  # In the order of the calls.

    def record(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args and not isinstance(lora_parts(layer).dropout, nn.Dropout):
            first_inputs.setdefault(layer, args[0])

    shared: dict[nn.Module, list[list[nn.Module]]] = {}
    with ExitStack() as hooks:
        for layer in fusable(model):
            hooks.enter_context(layer.register_forward_pre_hook(record))
        yield shared

    # FSDP gathers a decoder layer's weights together.
    modules = chain.from_iterable(layer.modules() for layer in layers_of(model).values())
    parents = {child: module for module in modules for child in module.children()}
    groups: dict[tuple[nn.Module, int, float], list[nn.Module]] = {}
    for layer, inputs in first_inputs.items():
        if layer in parents:
            groups.setdefault((parents[layer], id(inputs), lora_parts(layer).scale), []).append(layer)
    for (parent, _, _), layers in groups.items():
        if len(layers) > 1:
            shared.setdefault(parent, []).append(layers)


def patch_lora(model: nn.Module, shared_inputs: dict[nn.Module, list[list[nn.Module]]] | None = None) -> None:
    """Switches the fusable LoRA layers to `fused_lora`. `shared_inputs` is from `detect_shared_inputs`."""
    groups = {layer: _Group([layer]) for layer in fusable(model)}
    for parent, lists in (shared_inputs or {}).items():
        for layers in lists:
            group = _Group(layers)
            groups |= dict.fromkeys(layers, group)
            parent.register_forward_hook(group.discard_outputs, always_call=True)
    for layer, group in groups.items():
        patch_forward(layer, partial(group.forward, layer))
    vars(model)["lora_groups"] = set(groups.values())


@contextmanager
def keeping_casts(model: nn.Module) -> Iterator[None]:
    """Casts each factor at its first use only. No factor may change inside the block, and no cast outlives it."""
    groups = getattr(model, "lora_groups", ())
    for group in groups:
        group.casts = {}
    try:
        yield
    finally:
        for group in groups:
            group.casts = None
