"""Rotary embeddings (RoPE) whose frequencies depend on the sequence's length: LongRoPE and dynamic NTK.

transformers takes the length of the batch's longest sequence and, for dynamic NTK, of the longest that it has seen.
Here each sequence gets the frequencies that it would get alone, in a model that has just been loaded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunelet_model.compat.torch import patch_forward
from tunelet_model.train_model import TrainModel
from tunelet_trainer.kernels.attention import to_device
from tunelet_trainer.kernels.packing import PackedSequence

Rotation = Tensor | tuple[Tensor, ...]
"""What a rotary module returns: cosines and sines, or complex numbers. Each is [batch or 1, tokens, frequencies]."""


def _length_limit(module: Any) -> int | None:
    """Returns the length above which a rotary module's frequencies change, or None if they never do."""
    rope_types = getattr(module, "rope_type", None)
    if not rope_types or not hasattr(module, "original_max_seq_len"):
        return None
    parameters = module.config.rope_parameters
    if isinstance(rope_types, str):
        variants = [(rope_types, parameters)]
    else:  # One for each type of layer.
        variants = [(rope_type, parameters[layer_type]) for layer_type, rope_type in rope_types.items()]
    limits: list[int] = []
    for rope_type, settings in variants:
        if rope_type == "longrope":
            limits.append(settings["original_max_position_embeddings"])
        elif "dynamic" in rope_type:
            limits.append(module.original_max_seq_len)
    return min(limits, default=None)


def _affected_modules(train_model: TrainModel) -> dict[nn.Module, int]:
    """Returns the rotary modules whose limit an example of this job can exceed, with that limit."""
    longest = train_model.spec.data.max_length + (1 if train_model.prefix_width else 0)
    limits = {module: _length_limit(module) for module in train_model.model.modules()}
    return {module: limit for module, limit in limits.items() if limit and limit < longest}


def depends_on_length(train_model: TrainModel) -> bool:
    """Returns whether two of this job's examples can rotate the same position differently."""
    return bool(_affected_modules(train_model))


def varies_with_length(model: nn.Module) -> bool:
    """Returns whether the model's frequencies change at any length."""
    return any(map(_length_limit, model.modules()))


class _RopeBySequence:
    """The forward pass of one rotary module. It runs once for the short sequences, and once for each long one."""

    def __init__(self, forward: Callable[..., Rotation], limit: int) -> None:
        self._forward = forward
        self._limit = limit
        self._long: list[tuple[int, Tensor]] | None = []

    def unset_sequences(self) -> None:
        self._long = None

    def set_sequences(self, sequences: Sequence[PackedSequence], input_ids: Tensor, first_token: int) -> None:
        self._long = []
        for sequence in sequences:
            length = len(sequence.indices) + 1  # The last token is no input, yet counts when the model is given it.
            if length > self._limit:
                tokens = first_token + np.arange(input_ids.numel())
                is_inside = np.isin(tokens, sequence.indices).reshape(*input_ids.shape, 1)
                self._long.append((length, to_device(is_inside, input_ids.device)))

    def _at_length(self, length: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Returns the rotation of these positions in a sequence of `length` tokens. Those beyond it are of no use."""
        zero = torch.zeros_like(position_ids[..., :1])
        self._forward(x, zero, *args, **kwargs)  # Dynamic NTK forgets the longest sequence after a short one.
        positions = torch.cat([position_ids.clamp(max=length - 1), zero + length - 1], dim=-1)
        rotation = self._forward(x, positions, *args, **kwargs)
        return [part[:, :-1] for part in (rotation if isinstance(rotation, tuple) else [rotation])]

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Rotation:
        if self._long is None:
            return self._forward(x, position_ids, *args, **kwargs)
        parts = self._at_length(self._limit, x, position_ids, *args, **kwargs)
        for length, is_inside in self._long:
            own = self._at_length(length, x, position_ids, *args, **kwargs)
            parts = [torch.where(is_inside, own_part, part) for own_part, part in zip(own, parts, strict=True)]
        return tuple(parts) if len(parts) > 1 else parts[0]


def patch_rope(train_model: TrainModel) -> None:
    """Makes the model's rotary modules follow each sequence's own length, if this job's examples need that."""
    patched = []
    for module, limit in _affected_modules(train_model).items():
        forward = _RopeBySequence(module.forward, limit)
        patch_forward(module, forward)
        patched.append(forward)
    train_model.model.rope_by_sequence = patched


def set_sequences(model: nn.Module, sequences: Sequence[PackedSequence], input_ids: Tensor, first_token: int) -> None:
    """Tells the patched modules where the next micro-batch's sequences are. It holds for the backward pass too."""
    for forward in getattr(model, "rope_by_sequence", ()):
        forward.set_sequences(sequences, input_ids, first_token)


def unset_sequences(model: nn.Module) -> None:
    """Has the patched modules behave as transformers' own until `set_sequences`, as generation needs."""
    for forward in getattr(model, "rope_by_sequence", ()):
        forward.unset_sequences()
