"""Attention and a KV cache for decoding, which do not copy the cache for each new token.

transformers concatenates each new token to its cache and, given a mask, repeats the cache for every query head of a
group. Both grow with the batch and its length.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, DynamicLayer

DECODING = "tunelet_decoding"
_SPARE_TOKENS = 32


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """Computes attention. For one new token, the heads of a group take the place of the queries, and share their keys.

    The inputs are [batch, heads, tokens, head dim], and the output is [batch, tokens, heads, head dim].
    """
    batch, heads, tokens, head_dim = query.shape
    if tokens > 1:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    grouped = query.reshape(batch, key.shape[1], -1, head_dim)
    output = scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(batch, 1, heads, -1), None


AttentionInterface.register(DECODING, attend)
AttentionMaskInterface.register(DECODING, AttentionMaskInterface()["sdpa"])


def _with_spare(states: Tensor) -> Tensor:
    batch, heads, tokens, head_dim = states.shape
    buffer = states.new_empty(batch, heads, tokens + _SPARE_TOKENS, head_dim)
    buffer[:, :, :tokens] = states
    return buffer


class PreallocatedLayer(DynamicLayer):  # type: ignore[misc]
    """Continues a layer's cache one token at a time. `keys` and `values` are views of buffers with space to spare."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__.update(filled.__dict__)
        self._buffers: tuple[Tensor, Tensor] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        length = self.keys.shape[2]
        if self._buffers is None or self._buffers[0].shape[2] == length:
            self._buffers = (_with_spare(self.keys), _with_spare(self.values))
        keys, values = self._buffers
        keys[:, :, length : length + 1] = key_states
        values[:, :, length : length + 1] = value_states
        self.keys = keys[:, :, : length + 1]
        self.values = values[:, :, : length + 1]
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length = self.keys.shape[2]
        keys, values = self._buffers or (self.keys, self.values)
        self._buffers = (keys[beam_idx], values[beam_idx])
        self.keys = self._buffers[0][:, :, :length]
        self.values = self._buffers[1][:, :, :length]
