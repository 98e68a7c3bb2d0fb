"""The kernels of routed experts, which `tunelet_model.moe` uses once they are set on its modules.

On a CPU, float32 grouped matmuls go through oneDNN, since torch's kernel there is a loop over MKL. On a GPU, Triton
kernels move tokens to and from the experts, and compute the grouped matmuls for which torch would wait for the device.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from tunelet_model.compat.transformers import has_default_gate, is_fused_experts
from tunelet_model.grouped_matmul import GroupedMatmul, token_counts
from tunelet_model.moe import fused_experts, plain_experts
from tunelet_model.onednn import matmul
from tunelet_model.routing import RoutingKernels


class _OneDnnGroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.counts = token_counts(ends).tolist()
        ctx.save_for_backward(inputs if weights.requires_grad else None, weights)
        return torch.cat(list(map(matmul, inputs.split(ctx.counts), weights)))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weights = ctx.saved_tensors
        grad_parts = grad_output.split(ctx.counts)
        grad_inputs = None
        grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_inputs = torch.cat(list(map(matmul, grad_parts, weights.mT)))
        if inputs is not None:
            pairs = zip(grad_parts, inputs.split(ctx.counts), strict=True)
            grad_weights = torch.stack([matmul(grad_part.T, part.T) for grad_part, part in pairs])
        return grad_inputs, grad_weights, None


_onednn_grouped_matmul: GroupedMatmul = _OneDnnGroupedMatmul.apply


def patch_onednn(model: nn.Module) -> None:
    """Sends the matmuls with the experts' stacks through oneDNN. Those with their LoRA factors stay torch's."""
    for experts in fused_experts(model).values():
        experts.stack_matmul = _onednn_grouped_matmul  # type: ignore[assignment]


class _TritonGroupedMatmul(torch.autograd.Function):
    """Its weights are [experts, inputs, outputs], as those of torch's kernel are."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        from tunelet_trainer.kernels import triton_grouped_matmul as kernels

        inputs = inputs.contiguous()
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weights, ends)
        return kernels.matmul(inputs, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        from tunelet_trainer.kernels import triton_grouped_matmul as kernels

        inputs, weights, ends = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_inputs = kernels.matmul(grad_output, weights, ends) if ctx.needs_input_grad[0] else None
        if inputs is None:
            return grad_inputs, None, None
        # The gradient gets the weights' layout, or autograd would copy it.
        if weights.is_contiguous():
            return grad_inputs, kernels.weight_gradient(inputs, grad_output, ends), None
        return grad_inputs, kernels.weight_gradient(grad_output, inputs, ends).mT, None


_triton_grouped_matmul: GroupedMatmul = _TritonGroupedMatmul.apply


def triton_matmul(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Computes the grouped matmul without a host sync. It is a `GroupedMatmul`."""
    # Autograd saves this view, and not the parameter, whose data ZeRO-3 replaces when it releases it.
    return _triton_grouped_matmul(inputs, weights.mT, ends)


def needs_triton_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether ours is the better kernel on this GPU.

    torch's is a loop on the host, except for bfloat16 on sm90 and sm100. Before sm80, Triton uses no tensor cores.
    """
    major, _ = torch.cuda.get_device_capability(device)
    torch_has_kernel = dtype == torch.bfloat16 and major in (9, 10)
    return major >= 8 and not torch_has_kernel


def patch_triton_matmul(model: nn.Module) -> None:
    """Sends the matmuls with the experts' stacks, and with their LoRA factors, through `triton_matmul`."""
    for experts in plain_experts(model).values():
        experts.matmul = triton_matmul  # type: ignore[assignment]


def triton_routing_kernels() -> RoutingKernels:
    """Returns the fused kernels that sum a token's rows."""
    from tunelet_trainer.kernels import triton_routing

    return RoutingKernels(triton_routing.weighted_sum, triton_routing.weighted_sum_backward)


def patch_routing(model: nn.Module) -> None:
    """Switches the experts' weighted sum, and the backward pass of their gather, to the fused kernels."""
    for experts in plain_experts(model).values():
        experts.routing_kernels = triton_routing_kernels()  # type: ignore[assignment]


def swiglu(gate_up: Tensor) -> Tensor:
    """Returns `silu(gate) * up` by Liger's kernel: [rows, 2 * intermediate] to [rows, intermediate]."""
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    hidden: Tensor = LigerFusedGateUpSiLUMulFunction.apply(gate_up)
    return hidden


def swiglu_experts(model: nn.Module) -> list[nn.Module]:
    """Returns the experts whose activation is what `swiglu` computes."""
    found = []
    for experts in plain_experts(model).values():
        gates_halves = not is_fused_experts(experts) or has_default_gate(experts)
        if gates_halves and isinstance(experts.act_fn, nn.SiLU | SiLUActivation):
            found.append(experts)
    return found


def patch_swiglu(model: nn.Module) -> None:
    """Switches the experts' activation to `swiglu`, where it is that."""
    for experts in swiglu_experts(model):
        experts.fused_activation = swiglu  # type: ignore[assignment]
