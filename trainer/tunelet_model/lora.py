"""Adds a LoRA adapter to the base model. Its parameters are on the meta device until `LayerwiseLoader` reaches them."""

import math
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Lora
from tunelet_model.architecture import text_prefixes
from tunelet_model.base import layers_of
from tunelet_model.compat.peft import freeze_original
from tunelet_model.expert_lora import adapt_stack, adaptable_stacks
from tunelet_model.moe import fused_experts
from tunelet_model.peft_layout import PREFIX, without_duplicates
from tunelet_model.quantization import patch_dora
from tunelet_model.text_only_names import text_only_name

_ALL_LINEAR = "all-linear"
_ROUTER_OR_EXPERT = re.compile(r"(^|\.)(experts|router)(\.|$)|\.gate$")
# Their mixers read the weight of `out_proj` without calling it, so peft refuses an adapter on it.
_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


@dataclass(frozen=True)
class Adapter:
    """What `add_adapter` has added to a model."""

    config: LoraConfig
    tensors: dict[str, Tensor]
    """By plain Hugging Face name, such as `model.layers.0.self_attn.q_proj.lora_A.weight`."""
    scales: dict[str, float]
    """For each adapted layer and stack of experts, what its update is multiplied by."""
    notices: list[str]
    """One for each setting that has no effect on this model."""


def _has_suffix(name: str, suffix: str) -> bool:
    """Matches whole parts of a dotted name."""
    return f".{name}".endswith(f".{suffix}")


def _matches(name: str, suffix: str) -> bool:
    """Whether a user's suffix names a module, by the name that it has in the published or in the text-only class."""
    return _has_suffix(name, suffix) or _has_suffix(text_only_name(name), suffix)


def _unmatched_notices(field: str, suffixes: Iterable[str], names: list[str]) -> list[str]:
    unmatched = []
    for suffix in suffixes:
        if suffix != _ALL_LINEAR and not any(_matches(name, suffix) for name in names):
            unmatched.append(repr(suffix))
    if not unmatched:
        return []
    return [f"lora.{field}: no layer that can be adapted matches {', '.join(unmatched)}"]


def _by_full_name(pattern: Mapping[str, int], names: list[str]) -> dict[str, int]:
    """Resolves a rank or alpha pattern for each layer. The longest suffix wins.

    peft would read each key as a regular expression and use the first that matches, but a map has no order.
    """
    resolved: dict[str, int] = {}
    for suffix in sorted(pattern, key=len):
        resolved |= {name: pattern[suffix] for name in names if _matches(name, suffix)}
    return resolved


def _saved_modules(model: PreTrainedModel, suffixes: list[str]) -> list[str]:
    """Returns the full names of the outermost modules that `modulesToSave` matches, and that text reaches."""
    saved: list[str] = []
    reached = text_prefixes(model)
    too_large = {*layers_of(model).values(), *fused_experts(model).values()}
    for suffix in suffixes:
        found = {name: module for name, module in model.named_modules() if _matches(name, suffix)}
        if not any(list(module.parameters()) for module in found.values()):
            raise JobError(Reason.INVALID_SPEC, f"lora.modulesToSave: {suffix!r} matches no module that has weights")
        for module in found.values():
            if isinstance(module, nn.ModuleList) or not too_large.isdisjoint(module.modules()):
                raise JobError(
                    Reason.INVALID_SPEC,
                    f"lora.modulesToSave: {suffix!r} holds whole layers or routed experts; name their parts, or use "
                    "lora.experts or method: full",
                )
        saved += [name for name in found if f"{name}.".startswith(reached)]
    inside_saved = tuple(f"{name}." for name in saved)
    return sorted({name for name in saved if not name.startswith(inside_saved)})


def _linear_layers(model: PreTrainedModel, saved: list[str]) -> list[str]:
    """Returns the names of the layers that can be adapted.

    peft's `all-linear` includes routers, routed experts, and towers that text never reaches.
    """
    head = model.get_output_embeddings()
    reached = text_prefixes(model)
    inside_saved = tuple(f"{name}." for name in saved)
    names = []
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | Conv1D) or module is head or not name.startswith(reached):
            continue
        if _ROUTER_OR_EXPERT.search(name) or f"{name}.".startswith(inside_saved):
            continue
        if model.config.get_text_config().model_type in _MAMBAS and _has_suffix(name, "out_proj"):
            continue
        names.append(name)
    return names


def _target_layers(linear_layers: list[str], suffixes: list[str]) -> list[str]:
    targets = linear_layers
    if _ALL_LINEAR not in suffixes:
        targets = [name for name in linear_layers if any(_matches(name, suffix) for suffix in suffixes)]
    if not targets:
        known = ", ".join(sorted({name.rpartition(".")[2] for name in linear_layers}))
        raise JobError(Reason.INVALID_SPEC, f"lora.targets matches no layer of the model, which has {known}")
    return sorted(targets)


def scale_of(rank: int, alpha: float, rslora: bool) -> float:
    """Returns what LoRA multiplies its update by."""
    return alpha / (math.sqrt(rank) if rslora else rank)


def _inject(model: PreTrainedModel, config: LoraConfig) -> dict[str, Tensor]:
    """Has peft wrap the model's layers, and returns the tensors that it would save, by name."""
    # peft warns of the patterns for the stacks, and of tied modules that are saved.
    with warnings.catch_warnings(action="ignore"):
        try:
            wrapped = get_peft_model(model, config, low_cpu_mem_usage=True)
        except RuntimeError as error:
            if "can't allocate memory" not in str(error):
                raise
            rank = max([config.r, *config.rank_pattern.values()])
            raise JobError(Reason.INVALID_SPEC, f"Not even one LoRA factor of rank {rank} fits in memory") from None
        state = get_peft_model_state_dict(wrapped, wrapped.state_dict(keep_vars=True), save_embedding_layers=False)
    return {name.removeprefix(PREFIX): tensor for name, tensor in without_duplicates(state).items()}


def add_adapter(model: PreTrainedModel, lora: Lora) -> Adapter:
    """Adds the adapter that the spec describes, changing `model` in place."""
    saved = _saved_modules(model, lora.modules_to_save)
    reached = text_prefixes(model)
    text_modules = [name for name, _ in model.named_modules() if f"{name}.".startswith(reached)]
    linear_layers = _linear_layers(model, saved)
    targets = _target_layers(linear_layers, lora.targets)
    stacks = adaptable_stacks(model) if lora.experts else []
    adapted = [*targets, *stacks]
    ranks = _by_full_name(lora.rank_pattern, adapted)
    alphas = _by_full_name(lora.alpha_pattern, adapted)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        rank_pattern=ranks,
        alpha_pattern=alphas,
        bias="lora_only" if lora.bias == "loraOnly" else lora.bias,
        modules_to_save=saved or None,
        target_modules=targets,
        fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
    )
    tensors = _inject(model, config)
    for name in saved:  # peft's `bias: all` would train the original's bias too.
        freeze_original(model.get_submodule(name))
    patch_dora(model)
    for stack in stacks:
        tensors |= adapt_stack(model, stack, ranks.get(stack, lora.rank))
    # peft shortens a long list to suffixes, and then fails to load the adapter for some MoE models.
    config.target_modules = targets
    config.target_parameters = stacks or None
    config.inference_mode = True

    scales = {name: scale_of(ranks.get(name, lora.rank), alphas.get(name, lora.alpha), lora.rslora) for name in adapted}
    notices = _unmatched_notices("targets", lora.targets, linear_layers)
    if notices and adaptable_stacks(model) and not lora.experts:
        notices.append("Routed experts are adapted by lora.experts: true, not by lora.targets")
    for suffix in lora.modules_to_save:
        if not any(_matches(name, suffix) for name in text_modules):
            notices.append(f"lora.modulesToSave: text never reaches {suffix!r}, which is not trained")
    notices += _unmatched_notices("rankPattern", lora.rank_pattern, adapted)
    notices += _unmatched_notices("alphaPattern", lora.alpha_pattern, adapted)
    if lora.bias != "none" and not any(name.endswith(".bias") for name in tensors):
        notices.append("lora.bias: the model has no such bias to train")
    return Adapter(config, tensors, scales, notices)
