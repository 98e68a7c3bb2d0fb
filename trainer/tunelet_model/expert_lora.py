"""LoRA factors for the stacks of routed experts."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunelet_model.moe import STACKS, plain_experts


def adaptable_stacks(model: PreTrainedModel) -> list[str]:
    """Returns the names of the parameters that `lora.experts` adapts."""
    return [f"{name}.{stack}" for name in plain_experts(model) for stack in STACKS]


def adapt_stack(model: PreTrainedModel, name: str, rank: int) -> dict[str, Tensor]:
    """Adds LoRA factors to a stack of experts. They are stacked like the weight, so they are sharded like it."""
    owner, _, stack = name.rpartition(".")
    experts, outputs, inputs = model.get_parameter(name).shape
    factors: dict[str, Tensor] = {}
    for factor, shape in (("lora_A", (experts, rank, inputs)), ("lora_B", (experts, outputs, rank))):
        parameter = nn.Parameter(torch.empty(shape, device="meta"))
        model.get_submodule(owner).register_parameter(f"{stack}_{factor}", parameter)
        factors[f"{name}_{factor}"] = parameter
    return factors
