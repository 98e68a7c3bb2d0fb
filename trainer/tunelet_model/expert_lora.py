"""LoRA factors for the stacks of routed experts."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunelet_model.moe import is_adapted_transposed, plain_experts, stacks_of


def adaptable_stacks(model: PreTrainedModel) -> list[str]:
    """Returns the names of the parameters that `lora.experts` adapts."""
    return [f"{name}.{stack}" for name, experts in plain_experts(model).items() for stack in stacks_of(experts)]


def as_adapted(model: PreTrainedModel, name: str, stack: Tensor) -> Tensor:
    """Returns the view of the stack `name` to which peft adds each expert's `lora_B @ lora_A`."""
    experts = model.get_submodule(name.rpartition(".")[0])
    return stack.mT if is_adapted_transposed(experts) else stack


def adapt_stack(model: PreTrainedModel, name: str, rank: int) -> dict[str, Tensor]:
    """Adds LoRA factors to a stack of experts. They are stacked like the weight, so they are sharded like it."""
    owner, _, stack = name.rpartition(".")
    experts, outputs, inputs = as_adapted(model, name, model.get_parameter(name)).shape
    factors: dict[str, Tensor] = {}
    for factor, shape in (("lora_A", (experts, rank, inputs)), ("lora_B", (experts, outputs, rank))):
        parameter = nn.Parameter(torch.empty(shape, device="meta"))
        model.get_submodule(owner).register_parameter(f"{stack}_{factor}", parameter)
        factors[f"{name}_{factor}"] = parameter
    return factors
