"""Sequence packing: examples are concatenated without padding, and a prefix that several share is stored once.

In a causal model a token's hidden states depend only on the tokens before it, so they are the same for all examples
with that prefix.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tunelet_data.example import common_length


@dataclass(frozen=True)
class PackedSequence:
    """Where one example is in a packed micro-batch."""

    indices: NDArray[np.int64]
    """[tokens of the example]: the index of each among the packed tokens."""
    shared: int
    """How many leading tokens belong to an earlier sequence too. The others, at least one, are contiguous."""

    @property
    def unshared(self) -> NDArray[np.int64]:
        """The indices of the tokens that this sequence adds."""
        return self.indices[self.shared :]


def pack(examples: Sequence[NDArray[np.int32]], share: bool) -> list[PackedSequence]:
    """Packs the examples' token ids, and returns where each example went, in the given order."""
    order = list(range(len(examples)))
    if share:  # Once sorted, an example shares its longest prefix with the one before it.
        order.sort(key=lambda index: examples[index].tobytes())
    sequences: dict[int, PackedSequence] = {}
    previous_tokens = examples[0][:0]
    previous_indices = np.arange(0)
    start = 0
    for index in order:
        tokens = examples[index]
        shared = common_length(previous_tokens, tokens[:-1]) if share else 0
        end = start + len(tokens) - shared
        indices = np.concatenate([previous_indices[:shared], np.arange(start, end)])
        sequences[index] = PackedSequence(indices, shared)
        previous_tokens = tokens
        previous_indices = indices
        start = end
    return [sequences[index] for index in range(len(examples))]
