"""Turns conversations into examples: tokenized, truncated or dropped, and counted."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import DataCounts
from tunelet_api.spec import Data
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.example import Example
from tunelet_data.formats.turns import BadRow, Conversation
from tunelet_data.readers.graph import EmbeddingTable
from tunelet_data.readers.values import data_error


class Preparation:
    """Yields the examples in file order. Its counts, lengths and notices are complete once it has been iterated.

    `positions` is the size of the model's table of position embeddings, if it has one. It caps `data.maxLength`.
    """

    def __init__(
        self,
        conversations: Iterable[Conversation | BadRow],
        encoder: ChatEncoder,
        data: Data,
        table: EmbeddingTable | None = None,
        positions: int | None = None,
    ) -> None:
        self._conversations = conversations
        self._encoder = encoder
        self._data = data
        self.table = table

        self._limit = data.max_length
        self._limit_name = "data.maxLength"
        if positions:
            token_positions = positions - 1 if table else positions  # A graph prefix takes one position.
            if token_positions < data.max_length:
                self._limit = token_positions
                self._limit_name = "the model's positions"

        self.counts = DataCounts(rows=0, examples=0, truncated=0, dropped=0)
        self.lengths: Counter[int] = Counter()
        """How many rows have each length in tokens, before truncation."""
        self.notices: dict[str, None] = {}
        """An ordered set of messages for `status.notices`."""
        self.has_dialogues = False
        self._shortest_partial = math.inf

    def __iter__(self) -> Iterator[Example]:
        for conversation in self._conversations:
            if isinstance(conversation, BadRow):
                raise conversation.error
            untruncated = self._encoder.encode(conversation)
            length = untruncated.longest
            if untruncated.is_partial:
                self._shortest_partial = min(self._shortest_partial, length)
            overlong = length > self._limit
            if overlong and self._data.overlong == "fail":
                problem = f"{self.describe_length(length)} tokens, more than {self._limit_name} ({self._limit})"
                raise data_error(conversation.location, problem)
            self._record_row(conversation, length)

            prefix = None
            if self.table and conversation.graph_id is not None:
                prefix = self.table.vector(conversation.graph_id, conversation.location)
            example = replace(untruncated.truncated(self._limit), prefix=prefix)
            if (overlong and self._data.overlong == "drop") or not example.loss_mask.any():
                self.counts.dropped += 1
                continue
            self.counts.examples += 1
            if overlong:
                self.counts.truncated += 1
            yield example

        if not self.counts.examples:
            raise self._no_examples_error()

    def describe_length(self, length: int) -> str:
        """Returns one of `lengths` as text. The length of a row that was tokenized only in part is a lower bound."""
        return f"{length} or more" if length >= self._shortest_partial else str(length)

    def _record_row(self, conversation: Conversation, length: int) -> None:
        self.counts.rows += 1
        self.lengths[length] += 1
        if not conversation.is_plain_text:
            self.has_dialogues = True
        for notice in (*conversation.notices, *self._encoder.notices(conversation)):
            self.notices[notice] = None
        if length > self._limit and self._limit < self._data.max_length:
            self.notices[f"The model has positions for {self._limit} tokens, which caps data.maxLength"] = None

    def _no_examples_error(self) -> JobError:
        if max(self.lengths) > self._limit:
            shortest = self.describe_length(min(self.lengths))
            longest = self.describe_length(max(self.lengths))
            condition = f"fits in {self._limit_name} ({self._limit} tokens; the rows have {shortest} to {longest})"
        else:
            condition = "is to be trained"
        return JobError(Reason.DATA_INVALID, f"None of the {self.counts.rows} rows has an answer that {condition}")
