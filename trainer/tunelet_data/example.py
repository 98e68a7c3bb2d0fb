"""A tokenized example: the unit that is stored, sampled and trained on."""

import math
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
    A preference pair holds the sequences of its chosen answer, and then those of its rejected one.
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
    desirable: int | None = None
    """In preference tuning, how many of the sequences belong to a chosen or desirable answer."""
    reference: tuple[float, ...] = (math.nan, math.nan)
    """The reference model's log-probability of each of `answers()`."""
    mismatched: "Example | None" = None
    """For KTO, this prompt with another example's answers."""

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

    @property
    def is_pair(self) -> bool:
        """Whether it holds a chosen and a rejected answer."""
        return self.desirable is not None and 0 < self.desirable <= len(self.starts)

    def answers(self) -> list["Example"]:
        """Returns a pair's chosen and rejected answer, each with its prompt. Any other example is one answer."""
        if not self.is_pair:
            return [self]
        sequences = self.sequences()
        chosen = joined(sequences[: self.desirable], self.desirable)
        rejected = joined(sequences[self.desirable :], desirable=0)
        return [replace(chosen, reference=self.reference[:1]), replace(rejected, reference=self.reference[1:])]

    def labelled(self, is_desirable: bool) -> "Example":
        """Returns the example as a single desirable or undesirable answer."""
        return replace(self, desirable=len(self.starts) + 1 if is_desirable else 0)

    def truncated(self, limit: int) -> "Example":
        """Cuts each sequence to `limit` tokens, and leaves out those that then have no token to train, but for one."""
        if self.longest <= limit:
            return self
        if self.is_pair:
            return paired(*(answer.truncated(limit) for answer in self.answers()))
        cut = [replace(part, ids=part.ids[:limit], loss_mask=part.loss_mask[:limit]) for part in self.sequences()]
        example = joined([sequence for sequence in cut if sequence.loss_mask.any()] or cut[:1])
        return example if self.desirable is None else example.labelled(self.desirable > 0)


def joined(sequences: Sequence[Example], desirable: int | None = None) -> Example:
    """Returns one example that holds the sequences."""
    if len(sequences) == 1:
        return replace(sequences[0], ends_row=True, desirable=desirable)
    return Example(
        ids=np.concatenate([sequence.ids for sequence in sequences]),
        loss_mask=np.concatenate([sequence.loss_mask for sequence in sequences]),
        prefix=sequences[0].prefix,
        is_partial=any(sequence.is_partial for sequence in sequences),
        starts=tuple(accumulate(map(len, sequences[:-1]))),
        desirable=desirable,
    )


def paired(chosen: Example, rejected: Example) -> Example:
    """Returns the example of a preference pair."""
    example = joined([*chosen.sequences(), *rejected.sequences()], desirable=len(chosen.starts) + 1)
    return replace(example, is_partial=chosen.is_partial or rejected.is_partial)


def common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """Returns the length of the longest common prefix."""
    differs = first[: len(second)] != second[: len(first)]
    return int(np.append(differs, True).argmax())
