"""Finds the validation and test rows that are trained on too, which make a model look better than it is.

Rows are compared as conversations, so a row is found in another file type or format too. Their hashes and locations
wait on disk, and are compared a block at a time.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tunelet_data.example import Example
from tunelet_data.formats.turns import Conversation, Turn
from tunelet_data.preparation import Preparation

_BLOCK_ROWS = 2**17


def _hash(conversation: Conversation, system_prompt: str | None) -> bytes:
    """Returns 8 bytes for what the row says, without the `system_prompt` that the job or the source gave it."""
    turns = conversation.turns + (conversation.rejected or [])[-1:]
    if system_prompt and turns[0] == Turn("system", system_prompt):
        turns = turns[1:]
    messages = [(turn.role, turn.content, [(call.name, call.arguments) for call in turn.tool_calls]) for turn in turns]
    content = repr((messages, conversation.tools, conversation.graph_id))
    return hashlib.blake2b(content.encode(), digest_size=8).digest()


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK_ROWS) for start in range(0, count, _BLOCK_ROWS))


class RowIndex:
    """The hash and the location of each example's row, numbered in the order in which they were recorded."""

    def __init__(self, hashes: IO[bytes], locations: IO[str]) -> None:
        self._hashes = hashes
        self._locations = locations
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def record(self, stream: Preparation) -> Iterator[Example]:
        """Yields the stream's examples, and records their rows on the way."""
        for conversation, example in stream.with_rows():
            self.add(conversation, stream.data.system_prompt)
            yield example

    def add(self, conversation: Conversation, system_prompt: str | None) -> None:
        """Records one row, which was read with this default system prompt."""
        self._hashes.write(_hash(conversation, system_prompt))
        self._locations.write(json.dumps(conversation.location) + "\n")  # A file's name may have a line break.
        self._count += 1

    def overlap_notices(
        self, train: NDArray[np.int64], validation: NDArray[np.int64], is_test: bool = False
    ) -> list[str]:
        """Returns a notice if any row at the indices `validation` equals one at the indices `train`."""
        if not len(validation):
            return []
        self._hashes.flush()
        hashes = np.memmap(self._hashes, dtype=np.uint64, mode="r")
        is_trained = np.zeros(len(validation), dtype=np.bool_)
        for block in _blocks(len(validation)):
            wanted = hashes[validation[block]]
            for train_block in _blocks(len(train)):
                is_trained[block] |= np.isin(wanted, hashes[train[train_block]])
        if not is_trained.any():
            return []
        first = self._location(int(validation[is_trained.argmax()]))
        split, flattered = ("test", "the scores") if is_test else ("validation", "evalLoss")
        return [
            f"{is_trained.sum()} of {len(validation)} {split} rows are in the training data too, which flatters "
            f"{flattered}; the first is {first}"
        ]

    def _location(self, index: int) -> str:
        self._locations.seek(0)
        location = json.loads(next(islice(self._locations, index, None)))
        self._locations.seek(0, os.SEEK_END)
        return str(location)


@contextmanager
def open_row_index(folder: Path) -> Iterator[RowIndex]:
    """Opens an empty index, whose temporary files are in `folder`."""
    with TemporaryFile(dir=folder) as hashes, TemporaryFile("w+", encoding="ascii", dir=folder) as locations:
        yield RowIndex(hashes, locations)
