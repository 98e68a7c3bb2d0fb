"""Converts an adapter's names and tensors between our layout and that of peft's files.

The tensors differ only for routed experts, whose factors peft flattens: `lora_A` from [experts, rank, inputs] to
[experts * rank, inputs], and `lora_B` from [experts, outputs, rank] to [outputs, rank * experts].
"""

import re
from collections.abc import Mapping

from torch import Tensor

from tunelet_model.compat.peft import is_inside_saved_module

PREFIX = "base_model.model."

_EXPERT_FACTOR = re.compile(r"(.*)\.(gate_up|up|down)_proj_(lora_[AB])")


def without_duplicates(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drops the two extra entries that peft's state dict has, with `bias: all`, for the bias of a saved module."""
    return {name: tensor for name, tensor in state.items() if not is_inside_saved_module(name)}


def peft_name(name: str) -> str:
    """Returns the key in peft's file for one of our parameter names."""
    match = _EXPERT_FACTOR.fullmatch(name)
    if not match:
        return PREFIX + name
    experts, stack, factor = match.groups()
    # peft wraps the experts once for each stack, `down_proj` last.
    wrapper = experts if stack == "down" else f"{experts}.base_layer"
    return f"{PREFIX}{wrapper}.{factor}.weight"


def to_peft(name: str, tensor: Tensor) -> Tensor:
    """Returns the tensor with our parameter name `name` in peft's layout."""
    if not _EXPERT_FACTOR.fullmatch(name):
        return tensor
    if name.endswith("A"):
        return tensor.flatten(0, 1)
    return tensor.permute(1, 2, 0).flatten(1).contiguous()


def from_peft(name: str, tensor: Tensor, experts: int) -> Tensor:
    """Reverses `to_peft`, given the number of experts."""
    if not _EXPERT_FACTOR.fullmatch(name):
        return tensor
    if name.endswith("A"):
        return tensor.reshape(experts, -1, tensor.shape[1])
    return tensor.reshape(len(tensor), -1, experts).permute(2, 0, 1).contiguous()
