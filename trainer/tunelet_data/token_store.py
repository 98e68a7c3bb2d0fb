"""Stores a job's tokenized examples in flat files, which the ranks of a pod share through the page cache.

| file       | dtype   | shape                                  |
|------------|---------|----------------------------------------|
| `ids`      | int32   | `[total_tokens]`                       |
| `trained`  | bool    | `[total_tokens]`, the loss mask        |
| `lengths`  | int64   | `[examples]`                           |
| `longest`  | int64   | `[examples]`, of its sequences         |
| `targets`  | int32   | `[examples]`, the sum of its loss mask |
| `starts`   | int64   | where in `ids` `Example.starts` are    |
| `labels`   | int32   | `[examples]` or empty: `desirable`     |
| `prefixes` | float32 | `[examples, embedding_width]` or empty |
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tunelet_api.report import DataCounts
from tunelet_data.example import Example
from tunelet_data.mixing import mix
from tunelet_pod.workdir import WorkDir

Scalar = TypeVar("Scalar", bound=np.generic)

_IDS = "ids"
_LOSS_MASK = "trained"
_LENGTHS = "lengths"
_LONGEST = "longest"
_TARGETS = "targets"
_STARTS = "starts"
_LABELS = "labels"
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
        (folder / _LABELS).open("wb") as labels,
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
            if example.desirable is not None:
                labels.write(np.int32(example.desirable).tobytes())
            if example.prefix is not None:
                prefixes.write(example.prefix.tobytes())


def trained_tokens(folder: Path) -> NDArray[np.int32]:
    """Returns how many tokens count in the loss, for each example in `folder`, `[examples]`."""
    return np.fromfile(folder / _TARGETS, dtype=np.int32)


class Examples:
    """A map-style dataset over the examples in `folder`: all of them, or those at `indices`, which may repeat.

    An example is read when it is asked for. Random reads of a memory map would soon make the whole file resident.
    """

    def __init__(self, folder: Path, indices: NDArray[np.int64] | None = None) -> None:
        self._folder = folder
        self._ends = np.fromfile(folder / _LENGTHS, dtype=np.int64)
        self._ends.cumsum(out=self._ends)
        self._starts = np.fromfile(folder / _STARTS, dtype=np.int64)
        self._indices = np.arange(len(self._ends)) if indices is None else indices
        self._has_labels = (folder / _LABELS).stat().st_size > 0
        self._prefix_width = (folder / _PREFIXES).stat().st_size // (4 * len(self._ends))

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each example, `[examples]`."""
        return np.fromfile(self._folder / _LENGTHS, dtype=np.int64)[self._indices]

    @property
    def longest(self) -> NDArray[np.int64]:
        """The number of tokens in each example's longest sequence, `[examples]`."""
        return np.fromfile(self._folder / _LONGEST, dtype=np.int64)[self._indices]

    def count_labels(self) -> tuple[int, int]:
        """Returns how many answers of preference data are desirable, and how many are not. A pair has one of each."""
        desirable = np.fromfile(self._folder / _LABELS, dtype=np.int32)
        sequences = 1 + np.diff(self._starts.searchsorted(self._ends), prepend=0)
        return int((desirable > 0)[self._indices].sum()), int((desirable < sequences)[self._indices].sum())

    def __getitem__(self, position: int) -> Example:
        index = int(self._indices[position])
        start = int(self._ends[index - 1]) if index else 0
        end = int(self._ends[index])
        ids = self._read(_IDS, np.int32, start, end - start)
        loss_mask = self._read(_LOSS_MASK, np.bool_, start, end - start)
        prefix = None
        if self._prefix_width:
            prefix = self._read(_PREFIXES, np.float32, index * self._prefix_width, self._prefix_width)
        first, last = self._starts.searchsorted([start, end])
        starts = tuple((self._starts[first:last] - start).tolist())
        desirable = int(self._read(_LABELS, np.int32, index, 1)[0]) if self._has_labels else None
        return Example(ids, loss_mask, prefix, starts=starts, desirable=desirable)

    def _read(self, name: str, dtype: type[Scalar], start: int, count: int) -> NDArray[Scalar]:
        return np.fromfile(self._folder / name, dtype=dtype, count=count, offset=start * np.dtype(dtype).itemsize)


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
