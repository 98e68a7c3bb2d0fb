"""The routed experts of a mixture-of-experts (MoE) model, computed where their weights are, with their LoRA updates.

transformers keeps a layer's experts in two stacks, [experts, outputs, inputs], and declares how they differ from that:
transposed, with biases, or without a gate.
peft adapts a stack by adding the update to a copy of it in every pass, which costs that memory and, in bfloat16, rounds
small updates away.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad
from transformers import PreTrainedModel

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_model.compat.torch import patch_forward
from tunelet_model.compat.transformers import apply_gate, has_transposed_stacks, is_fused_experts
from tunelet_model.grouped_matmul import GroupedMatmul, grouped_matmul, token_counts
from tunelet_model.recomputation import without_recomputation
from tunelet_model.routing import Permutation, RoutingKernels, combine, gather

STACKS = ("gate_up_proj", "down_proj")
_UNGATED_STACKS = ("up_proj", "down_proj")

Compute = Callable[[Tensor, Tensor], Tensor]
"""Runs this rank's experts on tokens sorted by expert, [tokens, hidden], given each one's count, [local experts]."""
Dispatch = Callable[[Compute, Tensor, Tensor], Tensor]
"""Sends tokens to the rank that holds their expert, and returns the outputs. Its counts are [all experts]."""


def takes_scaled_tokens(module: nn.Module) -> bool:
    """Returns whether these are experts that are not told the routing, as Llama 4's.

    Their block gives every token to every expert, multiplied by its score, which is 0 for most. transformers declares
    nothing about them. Their stacks are transposed.
    """
    if not all(isinstance(getattr(module, stack, None), nn.Parameter) for stack in STACKS):
        return False
    return list(inspect.signature(type(module).forward).parameters) == ["self", "hidden_states"]


def fused_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules that hold a layer's routed experts as stacks, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if is_fused_experts(module) or takes_scaled_tokens(module)
    }


def stacks_of(experts: nn.Module) -> tuple[str, str]:
    """Returns the names of the experts' two stacks, in the order in which they are applied."""
    return STACKS if getattr(experts, "has_gate", True) else _UNGATED_STACKS


def is_adapted_transposed(experts: nn.Module) -> bool:
    """Returns whether peft adds `lora_B @ lora_A` to these experts' stacks transposed: it goes by what they declare."""
    return is_fused_experts(experts) and has_transposed_stacks(experts)


def _is_plain(experts: nn.Module) -> bool:
    expected = set(stacks_of(experts))
    if getattr(experts, "has_bias", False):
        expected |= {f"{stack}_bias" for stack in expected}
    found = {name.partition("_lora_")[0] for name, _ in experts.named_parameters()}
    return found == expected and not getattr(experts, "has_post_expert_norm", False)


def plain_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the fused experts that `patch_experts` can compute: two stacks, their biases, and an activation."""
    return {name: experts for name, experts in fused_experts(model).items() if _is_plain(experts)}


def check_experts(model: PreTrainedModel, spec: Spec) -> None:
    """Raises a `JobError` if the spec asks for something that the model's experts do not allow."""
    parallel = spec.parallel
    found = plain_experts(model)
    needs_experts = {
        "lora.experts": spec.lora.experts,
        "parallel.expertParallel": parallel.expert_parallel > 1,
        "parallel.expertsOnCpu": parallel.experts_on_cpu,
    }
    for field, is_set in needs_experts.items():
        if is_set and not found:
            raise JobError(
                Reason.INVALID_SPEC,
                f"{field} needs routed experts that are two stacked projections around an activation, and "
                f"{type(model).__name__} has {'another type' if fused_experts(model) else 'none'}",
            )
    for experts in found.values():
        count = len(experts.get_parameter("down_proj"))
        if count % parallel.expert_parallel:
            raise JobError(
                Reason.INVALID_SPEC,
                f"parallel.expertParallel is {parallel.expert_parallel}, which does not divide the {count} experts",
            )


def _bias_of_tokens(bias: Tensor, ends: Tensor, tokens: int) -> Tensor:
    """Repeats each expert's bias for its tokens: [experts, outputs] to [tokens, outputs]."""
    if bias.requires_grad:  # Its gradient is a sum over thousands of tokens.
        bias = bias.float()
    expert_of_token = torch.repeat_interleave(token_counts(ends), output_size=tokens)
    return embedding(expert_of_token, bias)  # Unlike `index_select`, its backward pass has no atomic adds.


def _lora_update(experts: nn.Module, stack: str, scale: float, inputs: Tensor, ends: Tensor) -> Tensor:
    matmul: GroupedMatmul = getattr(experts, "matmul", grouped_matmul)
    first = getattr(experts, f"{stack}_lora_A")
    second = getattr(experts, f"{stack}_lora_B")
    if not is_fused_experts(experts):  # peft does not know that the stack is transposed, so `lora_B` meets the inputs.
        first, second = second.mT.contiguous(), first.mT.contiguous()
    rank_padding = -first.shape[1] % 8  # The kernel reads 16 bytes at a time.
    if rank_padding:
        first = pad(first, (0, 0, 0, rank_padding))
        second = pad(second, (0, rank_padding))
    low_rank = matmul(inputs, first.to(inputs.dtype), ends) * scale
    return matmul(low_rank, second.to(low_rank.dtype), ends)


def _project(experts: nn.Module, stack: str, scales: dict[str, float], inputs: Tensor, ends: Tensor) -> Tensor:
    """Applies one stack, its bias and its LoRA update: [tokens, inputs] to [tokens, outputs]."""
    # The trainer's kernel probe may have set another function for all matmuls, or for those with the stacks alone.
    matmul: GroupedMatmul = getattr(experts, "matmul", grouped_matmul)
    stack_matmul: GroupedMatmul = getattr(experts, "stack_matmul", matmul)
    weights = getattr(experts, stack).to(inputs.dtype)
    if not is_fused_experts(experts) or has_transposed_stacks(experts):
        weights = weights.mT
    outputs = stack_matmul(inputs, weights, ends)
    if getattr(experts, "has_bias", False):
        outputs = outputs + _bias_of_tokens(getattr(experts, f"{stack}_bias"), ends, len(inputs)).to(outputs.dtype)
    if stack in scales:
        outputs = outputs + _lora_update(experts, stack, scales[stack], inputs, ends)
    return outputs


def _activate(experts: Any, projected: Tensor) -> Tensor:
    """Applies the activation between the two stacks, which halves the width if it has a gate."""
    hidden: Tensor
    if not is_fused_experts(experts):
        gate, up = projected.chunk(2, dim=-1)
        hidden = experts.act_fn(gate) * up
    elif experts.has_gate:
        hidden = apply_gate(experts, projected)
    else:
        hidden = experts.act_fn(projected)
    return hidden.to(projected.dtype)  # Autocast computes some activations in float32.


def _compute(experts: nn.Module, scales: dict[str, float], tokens: Tensor, counts: Tensor) -> Tensor:
    up, down = stacks_of(experts)
    device = getattr(experts, down).device
    ends = counts.to(device).cumsum(0, dtype=torch.int32)
    activation = getattr(experts, "fused_activation", partial(_activate, experts))
    hidden = activation(_project(experts, up, scales, tokens.to(device), ends))
    return _project(experts, down, scales, hidden, ends).to(tokens.device)


def _sort_by_expert(top_k_index: Tensor, expert_count: int) -> tuple[Permutation, Tensor]:
    """Returns the sort of the router's choices, and how often each expert was chosen, [all experts]."""
    choices = top_k_index.flatten()
    # `bincount` would make the host wait for the device.
    counts = choices.new_zeros(expert_count).scatter_add_(0, choices, torch.ones_like(choices))
    return Permutation.sorting(choices), counts


def patch_experts(experts: nn.Module, scales: dict[str, float], dtype: torch.dtype, dispatch: Dispatch | None) -> None:
    """Replaces the experts' forward pass. `scales` has the LoRA scale of each adapted stack.

    Call it while the stacks still have the shape of all experts.
    """
    expert_count = len(experts.get_parameter("down_proj"))
    compute = partial(_compute, experts, scales)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` and the result are [tokens, hidden], and the router's choices [tokens, top k]."""
        kernels = getattr(experts, "routing_kernels", RoutingKernels())
        by_expert, counts = without_recomputation(partial(_sort_by_expert, top_k_index, expert_count))
        tokens = gather(hidden_states.to(dtype), by_expert, kernels)
        outputs = dispatch(compute, tokens, counts) if dispatch else compute(tokens, counts)
        return combine(outputs, top_k_weights, by_expert, kernels).to(hidden_states.dtype)

    patch_forward(experts, forward)


def _route_scaled_tokens(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Computes a block like Llama 4's, and gives a token only to the experts for which its score is not 0."""
    tokens = hidden_states.flatten(0, -2)
    scores, router_logits = block.router(tokens)
    top_k_scores, top_k_index = scores.topk(block.top_k)
    scaled = (tokens[:, None] * top_k_scores[..., None]).flatten(0, 1)  # [tokens * top k, hidden]
    routed = block.experts(scaled, top_k_index.view(-1, 1), scaled.new_ones(len(scaled), 1))
    return block.shared_expert(tokens) + routed.unflatten(0, top_k_index.shape).sum(1), router_logits


def patch_block(block: nn.Module) -> None:
    """Prepares the module around experts that `patch_experts` has patched."""
    patch_router(block)
    if any(takes_scaled_tokens(child) for child in block.children()):
        patch_forward(block, partial(_route_scaled_tokens, block))


def patch_router(block: nn.Module) -> None:
    """Takes the router out of autocast, which would undo the float32 that DeepSeek's asks for, and change routing."""
    router: Any = getattr(block, "gate", getattr(block, "router", None))
    if not hasattr(router, "weight"):
        return
    original_forward = router.forward

    def forward(hidden_states: Tensor, *args: object, **kwargs: object) -> object:
        with torch.autocast(hidden_states.device.type, enabled=False):
            return original_forward(hidden_states.to(router.weight.dtype), *args, **kwargs)

    patch_forward(router, forward)
