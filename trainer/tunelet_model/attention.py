"""Applies `model.attention`, where the user has named an attention implementation."""

from transformers import PreTrainedModel

from tunelet_api.reasons import JobError, Reason
from tunelet_model.architecture import text_model_name
from tunelet_model.compat.transformers import attention_implementation, can_switch_attention, needs_no_mask


def unsupported_attention(attention: str, cause: object) -> JobError:
    """Returns the error for a value of `model.attention` that this model cannot use."""
    return JobError(Reason.INVALID_SPEC, f"model.attention: {attention} does not work with this model: {cause}")


def set_attention(model: PreTrainedModel, attention: str) -> None:
    """Sets the implementation, or refuses it. `flash` is only validated here: the trainer's kernel probe sets it."""
    if attention == "auto":
        return
    if attention == "flash":
        if not needs_no_mask(model):
            raise unsupported_attention(attention, "its attention needs a mask; use auto")
        if not can_switch_attention(model):
            raise unsupported_attention(attention, "it has only one attention implementation; use auto")
        return
    try:
        set_text_attention(model, attention)
    except ValueError as error:
        raise unsupported_attention(attention, error) from error
    if attention_implementation(model) != attention:
        raise unsupported_attention(attention, "it has only one attention implementation; use auto")


def set_text_attention(model: PreTrainedModel, implementation: str) -> None:
    """Sets the attention function of the language model, and not that of any tower."""
    by_config = {"": implementation, "text_config": implementation}
    model.set_attn_implementation(by_config if text_model_name(model) else implementation)
