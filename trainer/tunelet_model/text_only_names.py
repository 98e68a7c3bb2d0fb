"""Migrates the names of a multimodal model's weights from its text-only class to its published class.

Release 0.1.0 trained whatever `AutoModelForCausalLM` gave it, as other trainers do. Its checkpoints and adapters say
`model.layers.0` where the published class has `model.language_model.layers.0`.
"""

import re

from transformers import PreTrainedModel

from tunelet_model.architecture import text_model_name

_LANGUAGE_MODEL = re.compile(r"\b(language|text)_model\.")


def text_only_name(name: str) -> str:
    """Returns what the text-only class calls a module or a tensor of the published class."""
    return _LANGUAGE_MODEL.sub("", name, count=1)


def published_name(model: PreTrainedModel, name: str) -> str:
    """Returns the name in `model` of a module or a tensor, given its name there or in the text-only class."""
    outer = text_model_name(model)
    if not outer or name.startswith(f"{outer}."):
        return name
    for child, _ in model.get_submodule(outer).named_children():
        prefix = f"{outer}.{child}."
        old_prefix = text_only_name(prefix)
        if f"{name}.".startswith(old_prefix):
            return prefix.removesuffix(".") + name[len(old_prefix) - 1 :]
    return name
