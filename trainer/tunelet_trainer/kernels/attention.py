"""Variable-length (varlen) attention: its cost follows each packed sequence's length, and no full mask is built.

A GPU in half precision runs all sequences in one call of torch's variable-length flash attention. Elsewhere a long
sequence goes alone through the fused causal kernel or blockwise attention, and short ones in groups, since each call
has an overhead.
"""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from tunelet_model.compat.transformers import attention_implementation
from tunelet_trainer.kernels.blockwise_attention import blockwise_attention, is_long_enough
from tunelet_trainer.kernels.gather import gather
from tunelet_trainer.kernels.linear import working_dtype
from tunelet_trainer.kernels.packing import PackedSequence

# transformers would look for the flash-attn package if this had "flash" in it.
VARLEN = "tunelet_per_example"
_GROUP_QUERIES = 128
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias")


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copies an array to the device, without waiting for the work in the device's queue."""
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class _Group:
    """Consecutive sequences that share one call of an attention kernel."""

    def __init__(self, sequences: list[PackedSequence]) -> None:
        self._sequences = sequences
        self.query_count = sum(len(sequence.unshared) for sequence in sequences)
        self.key_indices = np.unique(np.concatenate([sequence.indices for sequence in sequences]))
        self._additive_masks: dict[tuple[int | None, torch.dtype], Tensor | None] = {}

    def _mask(self, window: int | None) -> NDArray[np.bool_] | None:
        """Returns which keys each query attends to, [queries, keys].

        None means that the causal kernel will do, with dummy queries at the positions of the shared prefix.
        """
        key_count = len(self.key_indices)
        first = self._sequences[0]
        fits_window = not window or key_count <= window
        if len(self._sequences) == 1 and first.shared < len(first.unshared) and fits_window:
            return None
        parts = []
        for sequence in self._sequences:
            query_count = len(sequence.unshared)
            visible = np.tri(query_count, len(sequence.indices), sequence.shared, np.bool_)
            if window:
                visible = np.triu(visible, sequence.shared + 1 - window)
            part = np.zeros((query_count, key_count), np.bool_)
            part[:, self.key_indices.searchsorted(sequence.indices)] = visible
            parts.append(part)
        return np.concatenate(parts)

    def _additive_mask(self, window: int | None, like: Tensor) -> Tensor | None:
        """Returns the mask with 0 where a query attends to a key and -inf elsewhere. All layers share it."""
        if (window, like.dtype) not in self._additive_masks:
            visible = self._mask(window)
            mask = None if visible is None else to_device(visible, like.device).to(like.dtype).log_()
            self._additive_masks[window, like.dtype] = mask
        return self._additive_masks[window, like.dtype]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, blockwise: bool
    ) -> Tensor:
        """Tensors are [batch, tokens, heads, head dim], with this group's queries and keys."""
        if blockwise and len(self._sequences) == 1 and is_long_enough(query, key):
            return blockwise_attention(query, key, value, scale, window)
        mask = self._additive_mask(window, query)
        dummy_queries = key.shape[1] - query.shape[1] if mask is None else 0
        if dummy_queries:
            query = pad(query, (0, 0, 0, 0, dummy_queries, 0))
        output = scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            mask,
            is_causal=mask is None,
            scale=scale,
            enable_gqa=key.shape[2] < query.shape[2],
        ).transpose(1, 2)
        return output[:, dummy_queries:] if dummy_queries else output


def _split_into_groups(sequences: Sequence[PackedSequence]) -> Iterator[_Group]:
    members: list[PackedSequence] = []
    for sequence in sequences:
        if members and sequence.unshared[-1] - members[0].unshared[0] >= _GROUP_QUERIES:
            yield _Group(members)
            members = []
        members.append(sequence)
    yield _Group(members)


class _Boundaries(NamedTuple):
    """The sequences' boundaries, as `varlen_attn` takes them."""

    cu_seqlens_q: Tensor
    """int32 [sequences + 1]: cumulative lengths."""
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class PackedBatch:
    """The boundaries and masks of a packed micro-batch, computed once for all layers.

    The attention methods take and return tensors of the shape [batch, tokens, heads, head dim].
    """

    def __init__(self, sequences: Sequence[PackedSequence], device: torch.device, blockwise: bool = False) -> None:
        self._sequences = sorted(sequences, key=lambda sequence: sequence.unshared[0])
        self._device = device
        self.blockwise = blockwise
        """Whether long sequences go through blockwise attention."""
        self._has_shared_prefix = any(sequence.shared for sequence in sequences)
        self.windows: set[int | None] = set()
        """The sliding windows that the model's layers have passed."""
        self.unsupported: set[str] = set()
        """What the model asked of its attention, and did not get."""

    @classmethod
    def single(cls, length: int, device: torch.device, blockwise: bool = False) -> Self:
        """Returns the boundaries of a batch in which each entry is one sequence."""
        return cls([PackedSequence(np.arange(length), 0)], device, blockwise)

    @cached_property
    def _groups(self) -> list[_Group]:
        return list(_split_into_groups(self._sequences))

    @cached_property
    def _key_indices_by_group(self) -> Tensor:
        return to_device(np.concatenate([group.key_indices for group in self._groups]), self._device)

    @cached_property
    def _key_indices_by_sequence(self) -> Tensor:
        return to_device(np.concatenate([sequence.indices for sequence in self._sequences]), self._device)

    @cached_property
    def _boundaries(self) -> _Boundaries:
        query_lengths = [len(sequence.unshared) for sequence in self._sequences]
        key_lengths = [len(sequence.indices) for sequence in self._sequences]
        return _Boundaries(
            to_device(np.cumsum([0, *query_lengths], dtype=np.int32), self._device),
            to_device(np.cumsum([0, *key_lengths], dtype=np.int32), self._device),
            max(query_lengths),
            max(key_lengths),
        )

    def by_group(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Attends with one call of a kernel for each group of sequences."""
        if self._has_shared_prefix:
            key = gather(key, 1, self._key_indices_by_group)
            value = gather(value, 1, self._key_indices_by_group)
        if query.is_cuda:  # Its kernel for masks and float32 does not support grouped-query attention.
            heads_per_key = query.shape[2] // key.shape[2]
            key = key.repeat_interleave(heads_per_key, 2)
            value = value.repeat_interleave(heads_per_key, 2)
        key_counts = [len(group.key_indices) for group in self._groups]
        queries = query.split([group.query_count for group in self._groups], 1)
        keys = key.split(key_counts, 1)
        values = value.split(key_counts, 1)
        parts = zip(self._groups, queries, keys, values, strict=True)
        return torch.cat([group.attend(q, k, v, scale, window, self.blockwise) for group, q, k, v in parts], 1)

    def flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Attends with one call of variable-length flash attention. The batch dimension must be 1.

        Where a sequence has fewer queries than keys, the kernel aligns them with its last keys.
        """
        if self._has_shared_prefix:
            key = gather(key, 1, self._key_indices_by_sequence)
            value = gather(value, 1, self._key_indices_by_sequence)
        options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
        if key.shape[2] < query.shape[2]:
            options["enable_gqa"] = True
        output = varlen_attn(query.squeeze(0), key.squeeze(0), value.squeeze(0), *self._boundaries, **options)
        return cast(Tensor, output).unsqueeze(0)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Attends with the fastest kernel that takes these tensors."""
        uses_flash = len(query) == 1 and has_flash_attention(query.device, query.dtype, query.shape[-1])
        kernel = self.flash if uses_flash else self.by_group
        return kernel(query, key, value, scale, window)


@cache
def has_flash_attention(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Returns whether torch's variable-length flash attention runs here, forward and backward."""
    if device.type != "cuda" or dtype == torch.float32 or head_dim % 8:
        return False
    major, minor = torch.cuda.get_device_capability(device)
    # For larger heads, the backward pass needs more shared memory than some GPUs have.
    max_head_dim = 256 if minor == 0 and major < 12 else 192
    return major >= 8 and head_dim <= max_head_dim


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    """Computes causal attention within each sequence of `options["packed_batch"]`, for `AttentionInterface`.

    The inputs are [batch, heads, tokens, head dim], and the output is [batch, tokens, heads, head dim].
    """
    window = options.get("sliding_window")
    packed_batch = options.get("packed_batch") or PackedBatch.single(query.shape[2], query.device)
    packed_batch.windows.add(window)
    packed_batch.unsupported |= {name for name in _UNSUPPORTED_OPTIONS if options.get(name) is not None}
    is_causal = options.get("is_causal", getattr(module, "is_causal", True))
    if attention_mask is not None or not is_causal:
        packed_batch.unsupported.add("a custom mask")

    dtype = working_dtype(value)
    head_dim = query.shape[-1]
    value_dim = value.shape[-1]
    if value_dim < head_dim:  # As in DeepSeek. The fused kernels need the same size for both.
        value = pad(value, (0, head_dim - value_dim))
    kernel_dtype = torch.float32 if query.is_cpu else dtype  # A CPU's kernel is slower in 16 bits.
    query = query.transpose(1, 2).to(kernel_dtype)
    key = key.transpose(1, 2).to(kernel_dtype)
    value = value.transpose(1, 2).to(kernel_dtype)
    with torch.autocast(query.device.type, enabled=False):
        output = packed_batch.attend(query, key, value, options.get("scaling"), window).to(dtype)
    if value_dim < output.shape[-1]:
        output = output[..., :value_dim]
    return output, None


AttentionInterface.register(VARLEN, attend)


def uses_varlen(model: PreTrainedModel) -> bool:
    """Returns whether the model has been switched to `attend`."""
    return attention_implementation(model) == VARLEN
