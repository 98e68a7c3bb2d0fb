"""Puts a LoRA adapter into the base model, with first values that depend on nothing but the seed and their name."""

import hashlib
import math
import re
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Lora
from tunelet_trainer.process import log

_ROUTED = re.compile(r"(^|\.)(experts|router)(\.|$)|\.gate$")


@dataclass(frozen=True)
class Adapter:
    config: LoraConfig
    parameters: dict[str, nn.Parameter]
    """By plain Hugging Face name, such as `model.layers.0.self_attn.q_proj.lora_A.weight`."""


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8], "big")


def target_modules(model: PreTrainedModel, targets: list[str]) -> list[str]:
    """Full names, since peft's own `all-linear` takes in routers and routed experts."""
    head = model.get_output_embeddings()
    linear = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not _ROUTED.search(name)
    ]
    chosen: set[str] = set()
    for target in targets:
        matches = [name for name in linear if target == "all-linear" or f".{name}".endswith(f".{target}")]
        if not matches:
            log.warning("lora.targets: %r matches no layer that can be adapted", target)
        chosen.update(matches)
    if not chosen:
        known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
        raise JobError(Reason.INVALID_SPEC, f"lora.targets matches no layer of the model, which has {known}")
    return sorted(chosen)


def add_adapter(model: PreTrainedModel, lora: Lora, seed: int) -> Adapter:
    """Changes `model` in place."""
    targets = target_modules(model, lora.targets)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=targets,
        fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
    )
    get_peft_model(model, config)
    # peft shortens a long list to suffixes, and then fails to load the adapter for some MoE models.
    config.target_modules = targets
    config.inference_mode = True

    parameters = {name.replace(".default.", "."): p for name, p in model.named_parameters() if p.requires_grad}
    for name, parameter in parameters.items():
        if ".lora_A." in name:
            bound = 1 / math.sqrt(parameter.shape[1])  # As peft's own initialisation has it.
            generator = torch.Generator().manual_seed(seed_from(seed, name))
            parameter.data.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator))
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.lora_dropout.train()
    return Adapter(config, parameters)
