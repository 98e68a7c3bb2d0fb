"""A tokenized example: the unit that is stored, sampled and trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Example:
    """The tokens of one row, with the mask of those that count towards the loss.

    They are one sequence, unless the chat template rewrites earlier turns, as those do that drop old reasoning. Then
    the answers follow different prompts, and the example holds several sequences, which do not attend to each other.
    """

    ids: NDArray[np.int32]
    """Token ids, `[tokens]`."""
    loss_mask: NDArray[np.bool_]
    """For each token, whether the model learns to predict it, `[tokens]`."""
    prefix: NDArray[np.float32] | None = None
    """The graph embedding that precedes the tokens, `[embedding_width]`."""
    is_partial: bool = False
    """Whether the row has more text, far beyond `maxLength`, that was not tokenized."""
    starts: tuple[int, ...] = ()
    """Where in `ids` each sequence after the first begins."""
    ends_row: bool = True
    """False for each of `sequences()` but the last."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def longest(self) -> int:
        """The number of tokens in the longest sequence."""
        return max(end - start for start, end in pairwise((0, *self.starts, len(self))))

    def sequences(self) -> list["Example"]:
        """Returns each sequence as an example of its own."""
        if not self.starts:
            return [self]
        bounds = pairwise((0, *self.starts, len(self)))
        return [
            Example(self.ids[start:end], self.loss_mask[start:end], self.prefix, ends_row=end == len(self))
            for start, end in bounds
        ]

    def truncated(self, limit: int) -> "Example":
        """Cuts each sequence to `limit` tokens, and leaves out those that then have no token to train, but for one."""
        if self.longest <= limit:
            return self
        cut = [replace(part, ids=part.ids[:limit], loss_mask=part.loss_mask[:limit]) for part in self.sequences()]
        return joined([sequence for sequence in cut if sequence.loss_mask.any()] or cut[:1])


def joined(sequences: Sequence[Example]) -> Example:
    """Returns one example that holds the sequences."""
    if len(sequences) == 1:
        return replace(sequences[0], ends_row=True)
    return Example(
        ids=np.concatenate([sequence.ids for sequence in sequences]),
        loss_mask=np.concatenate([sequence.loss_mask for sequence in sequences]),
        prefix=sequences[0].prefix,
        is_partial=any(sequence.is_partial for sequence in sequences),
        starts=tuple(accumulate(map(len, sequences[:-1]))),
    )
