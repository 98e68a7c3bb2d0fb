"""Applies `model.ropeScaling` to a model's config, and checks that the model obeys it."""

from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from tunelet_api.spec import RopeScaling
from tunelet_api.stored import TRAINED_ON, TrainedOn
from tunelet_data.rope_scaling import refusal, scaled_part, scaled_settings
from tunelet_pod.workdir import read


def overrides_for(config: PreTrainedConfig, scaling: RopeScaling) -> dict[str, Any]:
    """Returns the settings that a scaling gives the language model's part of `config`."""
    return scaled_settings(config.get_text_config().to_dict(), scaling)


def scale_rope(config: PreTrainedConfig, scaling: RopeScaling) -> None:
    """Changes the language model's part of `config`, in a way that survives saving and loading it."""
    overrides = overrides_for(config, scaling)
    text_config = config.get_text_config()
    text_config.update(overrides)
    try:
        reloaded = type(text_config).from_dict(text_config.to_dict())
    except Exception as error:  # huggingface_hub's validation errors derive from Exception alone.
        raise refusal(" ".join(str(error.__cause__ or error).split())) from error
    kept = scaled_part(reloaded.rope_parameters)
    for name, value in scaling.plain().items():
        if kept.get(name) != value:
            raise refusal(f"{type(text_config).__name__} sets {name} to {kept.get(name)}")


def check_scaled(language_model: nn.Module, scaling: RopeScaling) -> None:
    """Refuses a model that has rope parameters but does not use them, such as one that is set to have no positions."""
    for module in language_model.modules():
        rope_type = getattr(module, "rope_type", None)
        if scaling.rope_type in (rope_type.values() if isinstance(rope_type, dict) else [rope_type]):
            return
    raise refusal("none of its layers uses rotary position embeddings (RoPE)")


def scaling_of(folder: Path) -> RopeScaling | None:
    """Returns the scaling that a checkpoint or an export was trained with."""
    trained_on = read(folder / TRAINED_ON, TrainedOn)
    return trained_on.rope_scaling if trained_on else None
