"""Which stored examples an epoch has: validation rows are held out of each source, and the others are repeated.

An example is stored once, however often it is repeated. The mix is a list of indices that follows from the spec and the
sources' sizes, so every rank of every attempt computes the same one. `sampler.py` shuffles it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec

# Each rank holds a few integers for every example of an epoch.
_MAX_ADDED_EXAMPLES = 10**8


@dataclass(frozen=True)
class Mix:
    """Indices into the examples of all sources, which are stored one source after the other."""

    train: NDArray[np.int64]
    """The examples of an epoch, source by source, `[examples]`. One that is repeated stands here that often."""
    counts: list[int]
    """How many of `train` come from each source."""
    held_out: NDArray[np.int64]
    """The examples of `data.validationFraction`, none of which is in `train`."""

    def by_source(self) -> list[NDArray[np.int64]]:
        """Returns each source's part of `train`."""
        return np.split(self.train, list(accumulate(self.counts[:-1])))


def held_out_count(examples: int, fraction: float) -> int:
    """Returns the size of the validation split for `data.validationFraction`: at least one example, and never all."""
    count = max(1, round(examples * fraction))
    if count >= examples:
        raise JobError(Reason.DATA_INVALID, f"data.validationFraction leaves none of {examples} examples to train on")
    return count


def _held_out_counts(sizes: Sequence[int], fraction: float | None) -> list[int]:
    """Takes the fraction of each source, but never all of it. If that rounds to nothing, the largest gives one."""
    if not fraction:
        return [0] * len(sizes)
    counts = [min(round(size * fraction), size - 1) for size in sizes]
    largest = sizes.index(max(sizes))
    if len(sizes) == 1 or not any(counts):
        counts[largest] = held_out_count(sizes[largest], fraction)
    return counts


def mix(sizes: Sequence[int], spec: Spec) -> Mix:
    """Mixes sources that have so many examples each. `data.train` is one source, which is not repeated."""
    repeats = [source.repeat for source in spec.data.sources] if spec.data.sources else [1.0]
    held_out_counts = _held_out_counts(sizes, spec.data.validation_fraction)
    kept_counts = [size - count for size, count in zip(sizes, held_out_counts, strict=True)]
    counts = [max(1, round(kept * repeat)) for kept, repeat in zip(kept_counts, repeats, strict=True)]
    added = sum(counts) - sum(kept_counts)
    if added > _MAX_ADDED_EXAMPLES:
        cause = f"The repeats of data.sources add {added:,} examples to an epoch, and may add {_MAX_ADDED_EXAMPLES:,}"
        raise JobError(Reason.DATA_INVALID, cause)

    train = []
    held_out = []
    first = 0
    for size, kept, count in zip(sizes, kept_counts, counts, strict=True):
        # One seed for all sources: a file that is listed twice then has the same rows held out of both.
        drawn = first + np.random.RandomState(spec.training.seed).permutation(size)
        passes, remainder = divmod(count, kept)
        train += [np.sort(drawn[:kept])] * passes
        train.append(np.sort(drawn[:remainder]))
        held_out.append(np.sort(drawn[kept:]))
        first += size
    return Mix(np.concatenate(train), counts, np.concatenate(held_out))
