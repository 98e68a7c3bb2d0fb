"""The examples of a job: cut to length, counted, and kept in files that a pod's processes map and share."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import DataCounts
from tunelet_api.spec import Data
from tunelet_trainer.data.chat import ChatEncoder, Example
from tunelet_trainer.data.conversations import Conversation
from tunelet_trainer.data.rows import invalid


class Preparation:
    """Yields the examples in file order, and counts what became of the rows on the way."""

    def __init__(self, conversations: Iterable[Conversation], encoder: ChatEncoder, data: Data) -> None:
        self._conversations, self._encoder, self._data = conversations, encoder, data
        self.counts = DataCounts(rows=0, examples=0, truncated=0, dropped=0)

    def __iter__(self) -> Iterator[Example]:
        limit, counts, any_overlong = self._data.max_length, self.counts, False
        for conversation in self._conversations:
            whole = self._encoder.encode(conversation)
            overlong = len(whole) > limit
            if overlong and self._data.overlong == "fail":
                raise invalid(conversation.place, f"{len(whole)} tokens, more than data.maxLength ({limit})")
            any_overlong |= overlong
            example = Example(whole.ids[:limit], whole.trained[:limit])
            counts.rows += 1
            if (overlong and self._data.overlong == "drop") or not example.trained.any():
                counts.dropped += 1
                continue
            counts.examples += 1
            counts.truncated += overlong
            yield example
        if not counts.examples:
            why = f"fits in data.maxLength ({limit} tokens)" if any_overlong else "is to be trained"
            raise JobError(Reason.DATA_INVALID, f"None of the {counts.rows} rows has an answer that {why}")


def write_examples(examples: Iterable[Example], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        ids, trained, lengths = (stack.enter_context((folder / n).open("wb")) for n in ("ids", "trained", "lengths"))
        for example in examples:
            ids.write(example.ids.tobytes())
            trained.write(example.trained.tobytes())
            lengths.write(np.int64(len(example)).tobytes())


class Examples:
    def __init__(self, folder: Path) -> None:
        self._ids = np.memmap(folder / "ids", dtype=np.int32, mode="r")
        self._trained = np.memmap(folder / "trained", dtype=np.bool_, mode="r")
        self.lengths: NDArray[np.int64] = np.fromfile(folder / "lengths", dtype=np.int64)
        self._ends = self.lengths.cumsum()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        tokens = slice(self._ends[index] - self.lengths[index], self._ends[index])
        return Example(self._ids[tokens], self._trained[tokens])
