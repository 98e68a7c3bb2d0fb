"""`model.attention`. With `flash`, no mask is built: each example goes through torch's fused causal kernel alone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from tunelet_api.reasons import JobError, Reason

# transformers would look for the flash-attn package if this had "flash" in it.
PER_EXAMPLE = "tunelet_per_example"


def _refusal(attention: str, cause: object) -> JobError:
    return JobError(Reason.INVALID_SPEC, f"model.attention: {attention} does not work with this model: {cause}")


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    length, band = query.shape[2], None
    if window and length > window:
        band = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    return scaled_dot_product_attention(
        query, key, value, band, is_causal=band is None, scale=scale, enable_gqa=key.shape[1] < query.shape[1]
    )


def _per_example(
    _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_mask: object, **options: Any
) -> tuple[Tensor, None]:
    if unknown := [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]:
        raise _refusal("flash", f"its attention has {unknown[0]}; use auto")
    width = value.shape[-1]
    if width < query.shape[-1]:  # As in DeepSeek. The fused kernel needs one width.
        value = pad(value, (0, query.shape[-1] - width))
    lengths = options.get("example_lengths") or [query.shape[2]]
    examples = zip(*(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
    outputs = [_attend(q, k, v, options.get("scaling"), options.get("sliding_window")) for q, k, v in examples]
    return torch.cat([output[..., :width].transpose(1, 2) for output in outputs], dim=1), None


AttentionInterface.register(PER_EXAMPLE, _per_example)


def choose(model: PreTrainedModel, attention: str) -> None:
    if attention == "auto":
        return
    # Such a model tells its attention function of everything that its mask would.
    if attention == "flash" and not (model._supports_flash_attn and model._supports_attention_backend):
        raise _refusal(attention, "its attention needs a mask; use auto")
    wanted = PER_EXAMPLE if attention == "flash" else attention
    try:
        model.set_attn_implementation(wanted)
    except ValueError as error:
        raise _refusal(attention, error) from error
    if model.config._attn_implementation != wanted:
        raise _refusal(attention, "it has one kind of attention only; use auto")
