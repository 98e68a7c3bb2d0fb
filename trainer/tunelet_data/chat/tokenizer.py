"""Loads the model's tokenizer, with the chat template that the job trains with."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import RopeScaling
from tunelet_data.chat.templates import TEMPLATES
from tunelet_data.rope_scaling import scaled_context


def _without_custom_code(model_dir: Path) -> Any:
    """Loads a tokenizer. Where its class is code that comes with the model, tokenizer.json takes that code's place."""
    # The import takes seconds, which a missing file need not wait for.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        tokenizer = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=False)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        if not (model_dir / "tokenizer.json").exists():
            raise ValueError("it is code, which is never run; use a copy of the model with a tokenizer.json") from None
        tokenizer = PreTrainedTokenizerFast.from_pretrained(model_dir)
    tokenizer.init_kwargs.pop("auto_map", None)  # An export does not have that code.
    return tokenizer


def load_tokenizer(model_dir: Path, model_name: str, template: str = "auto") -> Any:
    """Loads a fast tokenizer and sets its chat template: `auto` (the model's), a name in `TEMPLATES`, or Jinja text.

    This very tokenizer is exported, so that a server renders prompts as they were trained.
    """
    try:
        tokenizer = _without_custom_code(model_dir)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise JobError(Reason.MODEL_INVALID, f"The tokenizer of {model_name} does not load: {error}") from error
    # Without its files, some classes still make a tokenizer, with nothing in it but special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise JobError(Reason.MODEL_INVALID, f"{model_name} has no tokenizer.json")

    if template == "auto":
        tokenizer.chat_template = tokenizer.chat_template or _processor_template(model_dir, model_name)
        if tokenizer.chat_template:
            return tokenizer
        template = "plain"
    if template in TEMPLATES:
        tokenizer.chat_template = _built_in_template(template, tokenizer, model_name)
    elif template:
        tokenizer.chat_template = template
    return tokenizer


def _processor_template(model_dir: Path, model_name: str) -> str | None:
    """Returns the template in chat_template.json, which a multimodal model's processor reads and its tokenizer not."""
    try:
        return str(json.loads((model_dir / "chat_template.json").read_bytes())["chat_template"])
    except FileNotFoundError:
        return None
    except (KeyError, TypeError, ValueError) as error:
        raise JobError(Reason.MODEL_INVALID, f"chat_template.json of {model_name} holds no chat_template") from error


def _built_in_template(name: str, tokenizer: Any, model_name: str) -> str:
    """Returns a built-in template, which starts with the BOS token if the tokenizer adds one to plain text."""
    template = TEMPLATES[name]
    if tokenizer.eos_token is None and "eos_token" in template:
        raise JobError(Reason.MODEL_INVALID, f"{model_name} has no end token for the chat template {name}")
    adds_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    return "{{- bos_token -}}" + template if adds_bos else template


def _text_settings(model_dir: Path) -> dict[str, Any]:
    """Returns the language model's settings in config.json, with its class's defaults if transformers knows it."""
    from transformers import AutoConfig, PreTrainedConfig

    for config_class in (AutoConfig, PreTrainedConfig):
        with suppress(OSError, ValueError):  # Loading the model reports the cause.
            config = config_class.from_pretrained(model_dir, trust_remote_code=False).get_text_config()
            return {**config.to_dict(), "max_position_embeddings": getattr(config, "max_position_embeddings", None)}
    return {}


def _has_rope(settings: dict[str, Any]) -> bool:
    return any(name.startswith("rope_") for name in settings)


def position_limit(model_dir: Path) -> int | None:
    """Returns the longest sequence that a model with learned position embeddings accepts.

    It is None for a model with RoPE, which runs beyond `max_position_embeddings`, if less well.
    """
    settings = _text_settings(model_dir)
    return None if _has_rope(settings) else settings.get("max_position_embeddings")


def _rotary_context(settings: dict[str, Any], scaling: RopeScaling | None) -> int | None:
    """Returns the length that a model with RoPE is meant for. Scaling may stretch that past its stated length."""
    context: int | None = settings.get("max_position_embeddings")
    if not context or not _has_rope(settings):
        return None
    if scaling and "rope_parameters" in settings:
        return scaled_context(settings, scaling)
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) in ("dynamic", "linear", "yarn"):
        unscaled = rope.get("original_max_position_embeddings") or context
        return max(context, int(unscaled * (rope.get("factor") or 1)))
    return context


def context_length(model_dir: Path, scaling: RopeScaling | None = None) -> int | None:
    """Returns the longest sequence that a model is meant for, if its configuration says."""
    settings = _text_settings(model_dir)
    return _rotary_context(settings, scaling) or settings.get("max_position_embeddings")


def context_notices(model_dir: Path, longest: int, scaling: RopeScaling | None = None) -> list[str]:
    """Returns a notice if a sequence of `longest` tokens goes beyond the context of a model with RoPE."""
    context = _rotary_context(_text_settings(model_dir), scaling)
    if context is None or longest <= context:
        return []
    stretching = "a higher model.ropeScaling.factor" if scaling else "model.ropeScaling"
    return [
        f"Rows have up to {longest} tokens, but the model's context is {context}. It has not learned the positions "
        f"beyond, and servers refuse them by default; set data.maxLength: {context} or {stretching}"
    ]
