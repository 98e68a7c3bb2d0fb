"""transformers' private names, and the internals of its weight conversions."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations.moe import _default_apply_gate, _grouped_mm

from tunelet_model.architecture import text_model

FROM_MODEL_CONFIG = "_from_model_config"
"""The key of generation_config.json that makes transformers take the settings from config.json again."""


def attention_implementation(model: PreTrainedModel) -> str:
    """Returns the name of the attention function that the model calls, such as `sdpa`."""
    return str(model.config._attn_implementation)


def can_switch_attention(model: PreTrainedModel) -> bool:
    """Returns whether `set_attn_implementation` has an effect. Where it has none, it only warns."""
    return bool(model._can_set_attn_implementation())


def needs_no_mask(model: PreTrainedModel) -> bool:
    """Returns whether the model passes its attention function everything that its attention mask would say."""
    language_model = text_model(model)
    return bool(language_model._supports_flash_attn and language_model.is_backend_compatible())


def kept_in_float32(model: PreTrainedModel, dtype: torch.dtype) -> Collection[str]:
    """Returns substrings of the names of the tensors that stay float32 when the model is loaded in `dtype`."""
    return list(model._get_dtype_plan(dtype))


def kept_unquantized(model: PreTrainedModel) -> Collection[str]:
    """Returns the names, without dots, of the modules that transformers would not quantize."""
    return list(model._keep_in_fp32_modules or ())


def optional_weight_patterns(model: PreTrainedModel) -> Collection[str]:
    """Returns regular expressions for the weights that the model's files may lack."""
    return list(model._keys_to_ignore_on_load_missing or ())


def is_fused_experts(module: nn.Module) -> bool:
    """Returns whether the module holds a layer's routed experts as stacks, as `use_experts_implementation` marks it."""
    return hasattr(module, "has_post_expert_norm")


def has_transposed_stacks(experts: Any) -> bool:
    """Returns whether the stacks are [experts, inputs, outputs], as gpt-oss's are."""
    return bool(experts.is_transposed)


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """Applies the experts' gated activation: [tokens, 2 * intermediate] to [tokens, intermediate]."""
    hidden: Tensor = experts._apply_gate(gate_up)
    return hidden


def has_default_gate(experts: Any) -> bool:
    """Returns whether `apply_gate` is `act_fn(gate) * up`, of the two halves of its input."""
    return bool(experts.has_gate) and type(experts)._apply_gate is _default_apply_gate


def grouped_mm(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Runs torch's grouped matmul, or transformers' fallback where this device has none.

    `inputs` is [tokens, inputs], `weights` [experts, inputs, outputs] and `ends` int32 [experts].
    """
    outputs: Tensor = _grouped_mm(inputs, weights, offs=ends)
    return outputs


def sorted_naturally(names: Iterable[str]) -> list[str]:
    """Sorts dotted names as transformers does when it loads: `experts.2` comes before `experts.10`."""
    return sorted(names, key=dot_natural_key)


def to_published_layout(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Converts weights from their names and shapes in memory to those that the family's files have."""
    published: dict[str, Tensor] = revert_weight_conversion(model, tensors)
    return published


@dataclass
class WeightSource:
    """The stored tensors that a weight is made from, and transformers' conversion of them, if there is one."""

    target: str
    """The weight's name in memory. If the conversion yields several weights, the first one's."""
    converter: Any = None
    keys: dict[str | None, list[str]] = field(default_factory=dict)
    """The stored tensors' keys, by the converter's pattern that they match. Without a converter, under None."""

    @property
    def stacks_experts(self) -> bool:
        """Whether each pattern has one stored tensor for each expert, which the conversion stacks."""
        first = self.converter.operations[0]
        return isinstance(first, MergeModulelist) and first.dim == 0

    def convert(self, model: PreTrainedModel, read: Callable[[str], Tensor], experts: slice) -> dict[str, Tensor]:
        """Returns the converted weights by name. Of each pattern's keys, only the slice `experts` is read."""
        converter = deepcopy(self.converter)  # It collects the tensors in itself.
        for pattern, keys in self.keys.items():
            for key in keys[experts]:
                converter.add_tensor(self.target, key, pattern, partial(read, key))
        converted: dict[str, Tensor] = converter.convert(self.target, model=model, config=model.config)
        return converted


def match_stored_keys(
    model: PreTrainedModel, keys: Iterable[str], state: Mapping[str, Tensor]
) -> tuple[dict[str, WeightSource], list[str]]:
    """Returns the source of each weight of the model's `state` that `keys` provide, and the keys that match none."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    sources: dict[str, WeightSource] = {}
    unused = []
    for key in sorted_naturally(keys):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            name = key
            pattern = None
        if name not in state:
            unused.append(key)
            continue
        source = sources.setdefault(name, WeightSource(name, by_pattern.get(pattern)))
        source.keys.setdefault(pattern, []).append(key)
        if source.converter:  # One stored tensor may hold several weights.
            first, *others = source.converter.target_patterns
            sources |= {name.replace(first, other): source for other in others}
    return sources, unused


_ROPE_FUNCTION = "apply_rotary_pos_emb"


def rope_function(module: nn.Module) -> Callable[..., Any] | None:
    """Returns the `apply_rotary_pos_emb` that the module's forward pass calls as a global of its file, if it does."""
    forward = inspect.unwrap(type(module).forward)
    if not inspect.isfunction(forward) or _ROPE_FUNCTION not in forward.__code__.co_names:
        return None
    return forward.__globals__.get(_ROPE_FUNCTION)


def with_rope_function(module: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the module's forward pass, with `function` in the place of its `rope_function`.

    The global is replaced only during a call, so that other models of the family stay as they are.
    """
    namespace = inspect.unwrap(type(module).forward).__globals__
    original_forward = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        original = namespace[_ROPE_FUNCTION]
        namespace[_ROPE_FUNCTION] = function
        try:
            return original_forward(*args, **kwargs)
        finally:
            namespace[_ROPE_FUNCTION] = original

    return forward
