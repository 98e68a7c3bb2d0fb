"""Turns conversations into examples: tokenized, truncated, dropped or skipped, and counted."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import DataCounts
from tunelet_api.spec import Data
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.example import Example
from tunelet_data.formats.turns import BadRow, Conversation
from tunelet_data.preferences import has_equal_answers, pair_of
from tunelet_data.readers.graph import EmbeddingTable
from tunelet_data.readers.values import data_error

MAX_SKIPPED_PERCENT = 5
_NAMED_BAD_ROWS = 3


class Preparation:
    """Yields the examples in file order. Its counts, lengths and notices are complete once it has been iterated.

    `positions` is the size of the model's table of position embeddings, if it has one. It caps `data.maxLength`.
    `name` says in messages whose rows these are.
    """

    def __init__(
        self,
        conversations: Iterable[Conversation | BadRow],
        encoder: ChatEncoder,
        data: Data,
        table: EmbeddingTable | None = None,
        positions: int | None = None,
        name: str = "data.train",
    ) -> None:
        self._conversations = conversations
        self._encoder = encoder
        self.data = data
        self.table = table
        self.name = name

        self._limit = data.max_length
        self._limit_name = "data.maxLength"
        if positions:
            token_positions = positions - 1 if table else positions  # A graph prefix takes one position.
            if token_positions < data.max_length:
                self._limit = token_positions
                self._limit_name = "the model's positions"

        self.counts = DataCounts(rows=0, examples=0, truncated=0, dropped=0)
        self.tokens = 0
        self.trained_tokens = 0
        self.longest = 0
        """The tokens of the examples' longest sequence, after truncation."""
        self.bad_rows: list[str] = []
        """The location and the fault of each of the first rows that were skipped."""
        self.lengths: Counter[int] = Counter()
        """How many rows have each length in tokens, before truncation."""
        self.notices: dict[str, None] = {}
        """An ordered set of messages for `status.notices`."""
        self.has_dialogues = False
        self._unused_rows = array("q")
        self._equal_pairs: Counter[str] = Counter()
        self._first_equal_pair: dict[str, str] = {}
        self._shortest_partial = math.inf

    def __iter__(self) -> Iterator[Example]:
        return (example for _, example in self.with_rows())

    def with_rows(self) -> Iterator[tuple[Conversation, Example]]:
        """Yields each example after the conversation that it was made from."""
        for conversation in self._conversations:
            self._unused_rows.append(self.counts.rows)
            self.counts.rows += 1
            if isinstance(conversation, BadRow):
                self._skip(conversation.error)
                continue
            try:
                untruncated, notices = self._encode(conversation)
            except JobError as error:
                self._skip(error)
                continue

            length = untruncated.longest
            if untruncated.is_partial:
                self._shortest_partial = min(self._shortest_partial, length)
            overlong = length > self._limit
            if overlong and self.data.overlong == "fail":
                problem = f"{self.describe_length(length)} tokens, more than {self._limit_name} ({self._limit})"
                raise data_error(conversation.location, problem)
            self._record_row(conversation, length, notices)

            example = untruncated.truncated(self._limit)
            answers = example.answers()
            if (overlong and self.data.overlong == "drop") or not all(answer.loss_mask.any() for answer in answers):
                self.counts.dropped += 1
                continue
            if has_equal_answers(example):
                self._drop_equal_pair(conversation.location, is_cut=not has_equal_answers(untruncated))
                continue
            self._unused_rows.pop()
            self.counts.examples += 1
            if overlong:
                self.counts.truncated += 1
            self.tokens += len(example)
            self.trained_tokens += int(np.count_nonzero(example.loss_mask))
            self.longest = max(self.longest, example.longest)
            yield conversation, example

        self.notices = dict.fromkeys(self._equal_pair_notices()) | self.notices
        if 100 * self._skipped > MAX_SKIPPED_PERCENT * self.counts.rows:
            raise self._too_many_bad_rows_error()
        if not self.counts.examples:
            raise self._no_examples_error()

    def conversations_again(self, conversations: Iterable[Conversation | BadRow]) -> Iterator[Conversation]:
        """Yields each example's conversation from a second reading of the same files, without tokenizing."""
        unused = set(self._unused_rows)
        for number, conversation in enumerate(conversations):
            if number not in unused and isinstance(conversation, Conversation):
                yield conversation

    def _encode(self, conversation: Conversation) -> tuple[Example, list[str]]:
        """Returns the row's example, and the chat template's notices about it."""
        example = self._encoder.encode(conversation)
        notices = list(self._encoder.notices(conversation))
        if conversation.rejected:
            rejected = replace(conversation, turns=conversation.rejected)
            example = pair_of(example, self._encoder.encode(rejected), conversation.is_plain_text)
            notices += self._encoder.notices(rejected)
        elif conversation.is_desirable is not None:
            example = example.labelled(conversation.is_desirable)
        if self.table and conversation.graph_id is not None:
            example = replace(example, prefix=self.table.vector(conversation.graph_id, conversation.location))
        return example, notices

    def _drop_equal_pair(self, location: str, is_cut: bool) -> None:
        cause = f"differ only beyond {self._limit_name} ({self._limit})" if is_cut else "are the same"
        self.counts.dropped += 1
        self._equal_pairs[cause] += 1
        self._first_equal_pair.setdefault(cause, location)

    def _equal_pair_notices(self) -> list[str]:
        return [
            f"Dropped {count} of {self.counts.rows} pairs, whose answers {cause}; first {self._first_equal_pair[cause]}"
            for cause, count in self._equal_pairs.items()
        ]

    @property
    def _skipped(self) -> int:
        return self.counts.skipped or 0

    def _skip(self, error: JobError) -> None:
        """Counts a bad row. Raises if the job skips none, or if the fault is not the row's, but the model's, say."""
        if self.data.on_bad_row != "skip" or error.reason != Reason.DATA_INVALID:
            raise error
        self.counts.skipped = self._skipped + 1
        if len(self.bad_rows) < _NAMED_BAD_ROWS:
            self.bad_rows.append(str(error))

    def describe_length(self, length: int) -> str:
        """Returns one of `lengths` as text. The length of a row that was tokenized only in part is a lower bound."""
        return f"{length} or more" if length >= self._shortest_partial else str(length)

    def _record_row(self, conversation: Conversation, length: int, notices: list[str]) -> None:
        self.lengths[length] += 1
        if not conversation.is_plain_text:
            self.has_dialogues = True
        for notice in (*notices, *conversation.notices):
            self.notices[notice] = None
        if length > self._limit and self._limit < self.data.max_length:
            self.notices[f"The model has positions for {self._limit} tokens, which caps data.maxLength"] = None

    def _too_many_bad_rows_error(self) -> JobError:
        return JobError(
            Reason.DATA_INVALID,
            f"{self._skipped} of the {self.counts.rows} rows of {self.name} are bad, and data.onBadRow skips at most "
            f"{MAX_SKIPPED_PERCENT}%. The first is {self.bad_rows[0]}",
        )

    def _no_examples_error(self) -> JobError:
        if self._equal_pairs:
            return JobError(Reason.DATA_INVALID, f"No pair of {self.name} is left. {self._equal_pair_notices()[0]}")
        if max(self.lengths) > self._limit:
            shortest = self.describe_length(min(self.lengths))
            longest = self.describe_length(max(self.lengths))
            condition = f"fits in {self._limit_name} ({self._limit} tokens; the rows have {shortest} to {longest})"
        else:
            condition = "is to be trained"
        cause = f"None of the {self.counts.rows} rows of {self.name} has an answer that {condition}"
        return JobError(Reason.DATA_INVALID, cause)
