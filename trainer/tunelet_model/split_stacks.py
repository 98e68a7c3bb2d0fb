"""Finds stacks of experts that a quantized release stores as linear layers, since quantizers know only those.

For most models transformers' weight conversions stack them. For experts that take scaled tokens, as Llama 4's, it has
no conversion, and swaps in another module instead.
"""

import re
from collections.abc import Collection

from torch import nn

from tunelet_model.moe import takes_scaled_tokens

_FIRST_EXPERT = re.compile(r"(.*\.experts)\.0\.down_proj\.weight")
_LAYERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def find_split_stacks(model: nn.Module, keys: Collection[str]) -> dict[str, list[list[str]]]:
    """Returns each expert's keys, by the key of their stack. Concatenated and transposed, they are its matrix."""
    if not any(map(takes_scaled_tokens, model.modules())):
        return {}
    stacks: dict[str, list[list[str]]] = {}
    for match in filter(None, map(_FIRST_EXPERT.fullmatch, keys)):
        module = match[1]
        for stack, layers in _LAYERS.items():
            experts: list[list[str]] = []
            while all(f"{module}.{len(experts)}.{layer}.weight" in keys for layer in layers):
                experts.append([f"{module}.{len(experts)}.{layer}.weight" for layer in layers])
            stacks[f"{module}.{stack}"] = experts
    return stacks
