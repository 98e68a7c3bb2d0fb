"""The class that a model was published as, and which of its modules text reaches.

`AutoModelForCausalLM` gives some multimodal models as their language model alone, whose weights have other names. A
server loads the published class, in which an adapter with those names fits nothing.
"""

from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from tunelet_api.spec import RopeScaling
from tunelet_model.rope_scaling import scale_rope


def built_in_class(architectures: list[str]) -> Any:
    """Returns transformers' class for the first name in a config's `architectures` that it has one for, or None."""
    for name in architectures:
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, PreTrainedModel):
            return found
    return None


def load_config(
    model_dir: str | Path, revision: str | None = None, rope_scaling: RopeScaling | None = None
) -> PreTrainedConfig:
    """Loads config.json, and never the code that it may name."""
    config = _stored_config(model_dir, revision)
    if rope_scaling:
        scale_rope(config, rope_scaling)
    return config


def _stored_config(model_dir: str | Path, revision: str | None) -> PreTrainedConfig:
    """A model type that transformers does not know is read as that of its `architectures`, if that is built in."""
    settings, _ = PreTrainedConfig.get_config_dict(model_dir, revision=revision)
    model_type = settings.get("model_type")
    if model_type in CONFIG_MAPPING:
        return AutoConfig.from_pretrained(model_dir, revision=revision, trust_remote_code=False)
    architectures = settings.get("architectures") or []
    model_class = built_in_class(architectures)
    if model_class is None:
        raise ValueError(
            f"transformers {transformers.__version__} has neither its model type, {model_type}, nor its architecture, "
            f"{', '.join(architectures) or None}, and code that comes with a model is never run"
        )
    settings["model_type"] = model_class.config_class.model_type
    return model_class.config_class.from_dict(settings)


def auto_class(config: PreTrainedConfig) -> Any:
    """Returns the auto class of transformers that gives the published class for this config."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if causal and causal.__name__ in (config.architectures or ()):
        return AutoModelForCausalLM
    text_config = config.get_text_config()
    is_decoder_only = not (config.is_encoder_decoder or text_config.is_encoder_decoder)
    if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and text_config is not config and is_decoder_only:
        return AutoModelForMultimodalLM
    if causal:
        return AutoModelForCausalLM
    name = ", ".join(config.architectures or [config.model_type])
    raise ValueError(f"it is a {name}, which is no causal language model")


def from_pretrained(
    model_dir: str | Path, revision: str | None = None, rope_scaling: RopeScaling | None = None, **options: Any
) -> Any:
    """Has transformers load a model as its published class. `options` are those of its `from_pretrained`."""
    config = load_config(model_dir, revision, rope_scaling)
    return auto_class(config).from_pretrained(
        model_dir,
        config=config,
        revision=revision,
        trust_remote_code=False,
        use_kernels=False,
        **options,
    )


def text_model_name(model: PreTrainedModel) -> str:
    """Returns the name of the language model within a multimodal model. For any other model it is empty."""
    text_config = getattr(model.config, "text_config", None)
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and module.config is text_config:
            return str(name)
    return ""


def text_model(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the language model within a multimodal model, or else the model itself."""
    return model.get_submodule(text_model_name(model))


def text_prefixes(model: PreTrainedModel) -> tuple[str, ...]:
    """Returns what the names begin with of all that text reaches: the language model, and its head.

    The rest are the towers: vision and audio encoders, and their projectors.
    """
    language_model = text_model_name(model)
    if not language_model:
        return ("",)
    head = model.get_output_embeddings()
    return (f"{language_model}.", *(f"{name}." for name, module in model.named_modules() if module is head))


def drop_encoders(model: PreTrainedModel) -> None:
    """Replaces the vision and audio encoders with empty modules, so that training neither loads nor shards them.

    The projectors are small, and stay: some models run theirs even on text.
    """
    language_model = text_model(model)
    passed = text_prefixes(model)
    for name, module in list(model.named_modules()):
        if f"{name}.".startswith(passed) or not isinstance(module, PreTrainedModel):
            continue
        if language_model not in module.modules():
            model.set_submodule(name, nn.Module())
            passed += (f"{name}.",)
