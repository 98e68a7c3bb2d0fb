"""`MicroBatch`: the tensors of one forward pass, collated from examples by packing or by padding.

Whatever depends on the examples' lengths is computed on the host, so that a pass never waits for the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunelet_data.example import Example
from tunelet_trainer.kernels.attention import PackedBatch, to_device
from tunelet_trainer.kernels.packing import PackedSequence, pack


@dataclass(frozen=True)
class SoftTokens:
    """The graph embeddings that become each example's first token."""

    embeddings: Tensor
    """float32 [examples, prefix width]"""
    indices: Tensor
    """int64 [examples]: where each goes in the flattened `input_ids`."""


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Tensor
    """int64 [1, tokens] if packed, [examples, longest] if padded."""
    position_ids: Tensor | None
    """int64 [1, tokens], from 0 in each example. None if padded."""
    supervised_indices: Tensor
    """int64 [supervised tokens]: the positions of the flattened `input_ids` that predict a target, by example."""
    targets: Tensor
    """int64 [supervised tokens]"""
    sequences: Sequence[PackedSequence]
    """Where each sequence is in the flattened `input_ids`."""
    packed_batch: PackedBatch
    """The sequence boundaries, for variable-length attention."""
    soft_tokens: SoftTokens | None
    first_token: int = 0
    """Under context parallelism, `input_ids` is a slice that starts here. `sequences` refers to the whole."""


def _padded(inputs: Sequence[NDArray[np.int32]], length: int) -> list[PackedSequence]:
    """Padding on the right needs no attention mask: in a causal model no real token sees it."""
    return [PackedSequence(index * length + np.arange(len(ids)), 0) for index, ids in enumerate(inputs)]


def _soft_tokens(
    examples: Sequence[Example], sequences: Sequence[PackedSequence], width: int, device: torch.device
) -> SoftTokens:
    embeddings = [np.zeros(width, np.float32) if example.prefix is None else example.prefix for example in examples]
    indices = np.array([sequence.indices[0] for sequence in sequences])
    return SoftTokens(to_device(np.stack(embeddings), device), to_device(indices, device))


def collate(
    examples: Sequence[Example],
    packed: bool,
    prefix_width: int | None,
    device: torch.device,
    share: bool = False,
    blockwise: bool = False,
) -> MicroBatch:
    """Builds a micro-batch on `device`. With `share`, a prefix that packed examples have in common is stored once.

    `blockwise` allows blockwise attention.

    Without examples it holds one dummy token and no target, so that the loss is 0 and still reaches every parameter.
    """
    examples = [sequence for example in examples for sequence in example.sequences()]
    if not examples:
        examples = [Example(np.zeros(2, dtype=np.int32), np.zeros(2, dtype=np.bool_))]
    # The soft token replaces a token 0 in front. Neither it nor the token after it is supervised.
    front = (1 if prefix_width else 0, 0)
    tokens = [np.pad(example.ids, front) for example in examples]
    # A position predicts the next token, so an example's last token is a target but no input.
    inputs = [ids[:-1] for ids in tokens]
    loss_masks = [np.pad(example.loss_mask, front)[1:] for example in examples]

    if packed:
        sequences = pack(inputs, share)
        shape = (1, sum(len(sequence.unshared) for sequence in sequences))
        packed_batch = PackedBatch(sequences, device, blockwise)
    else:
        shape = (len(inputs), max(map(len, inputs)))
        sequences = _padded(inputs, shape[1])
        packed_batch = PackedBatch.single(shape[1], device, blockwise)

    input_ids = np.zeros(shape, np.int64)
    position_ids = np.zeros(shape, np.int64)
    for sequence, ids in zip(sequences, inputs, strict=True):
        input_ids.flat[sequence.indices] = ids
        position_ids.flat[sequence.indices] = np.arange(len(ids))
    supervised = [sequence.indices[mask] for sequence, mask in zip(sequences, loss_masks, strict=True)]
    targets = [ids[1:][mask] for ids, mask in zip(tokens, loss_masks, strict=True)]
    return MicroBatch(
        input_ids=to_device(input_ids, device),
        position_ids=to_device(position_ids, device) if packed else None,
        supervised_indices=to_device(np.concatenate(supervised), device),
        targets=to_device(np.concatenate(targets, dtype=np.int64), device),
        sequences=sequences,
        packed_batch=packed_batch,
        soft_tokens=_soft_tokens(examples, sequences, prefix_width, device) if prefix_width else None,
    )
