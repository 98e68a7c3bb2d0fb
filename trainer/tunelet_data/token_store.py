"""Stores a job's tokenized examples in flat files, which the ranks of a pod memory-map and so share.

| file       | dtype   | shape                                  |
|------------|---------|----------------------------------------|
| `ids`      | int32   | `[total_tokens]`                       |
| `trained`  | bool    | `[total_tokens]`, the loss mask        |
| `lengths`  | int64   | `[examples]`                           |
| `longest`  | int64   | `[examples]`, of its sequences         |
| `targets`  | int32   | `[examples]`, the sum of its loss mask |
| `starts`   | int64   | where in `ids` `Example.starts` are    |
| `prefixes` | float32 | `[examples, embedding_width]` or empty |
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tunelet_api.report import DataCounts
from tunelet_data.example import Example
from tunelet_data.mixing import mix
from tunelet_pod.workdir import WorkDir

_IDS = "ids"
_LOSS_MASK = "trained"
_LENGTHS = "lengths"
_LONGEST = "longest"
_TARGETS = "targets"
_STARTS = "starts"
_PREFIXES = "prefixes"


def write_examples(examples: Iterable[Example], folder: Path) -> None:
    """Writes the examples to `folder`, one at a time, so that a dataset need not fit in memory."""
    folder.mkdir(exist_ok=True)
    with (
        (folder / _IDS).open("wb") as ids,
        (folder / _LOSS_MASK).open("wb") as loss_mask,
        (folder / _LENGTHS).open("wb") as lengths,
        (folder / _LONGEST).open("wb") as longest,
        (folder / _TARGETS).open("wb") as targets,
        (folder / _STARTS).open("wb") as starts,
        (folder / _PREFIXES).open("wb") as prefixes,
    ):
        offset = 0
        for example in examples:
            ids.write(example.ids.tobytes())
            loss_mask.write(example.loss_mask.tobytes())
            lengths.write(np.int64(len(example)).tobytes())
            longest.write(np.int64(example.longest).tobytes())
            targets.write(np.int32(np.count_nonzero(example.loss_mask)).tobytes())
            for start in example.starts:
                starts.write(np.int64(offset + start).tobytes())
            offset += len(example)
            if example.prefix is not None:
                prefixes.write(example.prefix.tobytes())


def trained_tokens(folder: Path) -> NDArray[np.int32]:
    """Returns how many tokens count in the loss, for each example in `folder`, `[examples]`."""
    return np.fromfile(folder / _TARGETS, dtype=np.int32)


class Examples:
    """A map-style dataset over the examples in `folder`: all of them, or the subset at `indices`."""

    def __init__(self, folder: Path, indices: NDArray[np.int64] | None = None) -> None:
        self._ids = np.memmap(folder / _IDS, dtype=np.int32, mode="r")
        self._loss_mask = np.memmap(folder / _LOSS_MASK, dtype=np.bool_, mode="r")
        self._lengths = np.fromfile(folder / _LENGTHS, dtype=np.int64)
        self._longest = np.fromfile(folder / _LONGEST, dtype=np.int64)
        self._starts = np.fromfile(folder / _STARTS, dtype=np.int64)
        self._ends = self._lengths.cumsum()
        self._indices = np.arange(len(self._ends)) if indices is None else indices
        self._prefixes = None
        if (folder / _PREFIXES).stat().st_size:
            self._prefixes = np.memmap(folder / _PREFIXES, dtype=np.float32, mode="r").reshape(len(self._ends), -1)

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each example, `[examples]`."""
        return self._lengths[self._indices]

    @property
    def longest(self) -> NDArray[np.int64]:
        """The number of tokens in each example's longest sequence, `[examples]`."""
        return self._longest[self._indices]

    def __getitem__(self, position: int) -> Example:
        index = self._indices[position]
        tokens = slice(self._ends[index] - self._lengths[index], self._ends[index])
        prefix = None if self._prefixes is None else self._prefixes[index]
        first, last = self._starts.searchsorted([tokens.start, tokens.stop])
        starts = tuple((self._starts[first:last] - tokens.start).tolist())
        return Example(self._ids[tokens], self._loss_mask[tokens], prefix, starts=starts)


def open_examples(work: WorkDir, counts: DataCounts | None = None) -> tuple[Examples, Examples | None]:
    """Opens the training split and the validation split, if any. Pass `counts` before staging is complete."""
    spec = work.job.spec
    counts = counts or work.staged.data
    if counts.sources:
        sizes = [source.usable for source in counts.sources]
    elif spec.data.validation_fraction:
        sizes = [counts.examples + (counts.validation_examples or 0)]
    else:
        sizes = [counts.examples]
    mixed = mix(sizes, spec)
    train = Examples(work.examples, mixed.train)
    if spec.data.validation_fraction:
        return train, Examples(work.examples, mixed.held_out)
    return train, Examples(work.validation) if spec.data.validation else None
