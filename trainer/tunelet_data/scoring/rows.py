"""The rows that are scored: each one's prompt as a server tokenizes it, and the answer that the data expects."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from tunelet_api.reasons import JobError, Reason
from tunelet_api.schema import Record
from tunelet_api.spec import Data
from tunelet_api.spec.objective import ObjectiveType
from tunelet_data.chat.answers import split_reasoning
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.chat.rendering import message_of
from tunelet_data.formats.conversations import read_conversations
from tunelet_data.formats.turns import BadRow, Conversation, ToolCall
from tunelet_data.preparation import MAX_SKIPPED_PERCENT
from tunelet_data.readers.files import DataFile
from tunelet_data.scoring.answers import AnswerSyntax, learn_answer_syntax

_BAD = "are bad"


class ScoringRow(Record):
    """A prompt, and its reference answer."""

    location: str
    """The row's file and line, for messages."""
    prompt_ids: list[int]
    """The conversation up to its last answer, through the chat template's generation prompt."""
    prompt: list[dict[str, Any]]
    """The same as messages."""
    reference: str
    """The content of the last answer, without its reasoning."""
    reference_calls: list[ToolCall] = []
    syntax: AnswerSyntax = AnswerSyntax()
    """How an answer to this prompt is parsed. It depends on the row's template arguments."""
    example: int | None = None
    """The row's index among the validation examples. None for test data."""


def write_rows(path: Path, rows: Iterable[ScoringRow]) -> None:
    """Writes the rows as JSON lines."""
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            file.write(row.model_dump_json(exclude_defaults=True) + "\n")


def read_rows(path: Path) -> list[ScoringRow]:
    """Reads what `write_rows` has written."""
    with path.open("rb") as file:
        return [ScoringRow.model_validate_json(line) for line in file]


def _objective_of(files: Sequence[DataFile], data: Data, preferred: ObjectiveType) -> ObjectiveType:
    """Returns the first objective that can read the first row. KTO reads both labelled answers and pairs."""
    candidates: tuple[ObjectiveType, ...] = (preferred, "kto", "sft")
    for objective in candidates:
        with suppress(JobError):
            if isinstance(next(read_conversations(files, data, objective=objective), None), Conversation):
                return objective
    return preferred


class _UnscorableError(Exception):
    """A valid row has nothing to score. The message completes "N rows that ..."."""


class RowBuilder:
    """Turns conversations into scoring rows, and counts those that cannot be scored.

    `name` says in messages whose rows these are. `positions` caps `data.maxLength`, as in `Preparation`.
    """

    def __init__(self, encoder: ChatEncoder, data: Data, name: str, positions: int | None = None) -> None:
        self._encoder = encoder
        self._data = data
        self._name = name
        self._limit = min(data.max_length, positions or data.max_length)
        self._syntax_of = lru_cache(maxsize=64)(learn_answer_syntax)
        self._total = 0
        self._left_out: Counter[str] = Counter()
        self._first_left_out: dict[str, str] = {}

    def rows(self, conversations: Iterable[Conversation | BadRow]) -> Iterator[tuple[Conversation, ScoringRow]]:
        """Yields each row after its conversation, with its index among the conversations as `example`."""
        for index, conversation in enumerate(conversations):
            self._total += 1
            if isinstance(conversation, BadRow):
                self._leave_out(_BAD, str(conversation.error))
                continue
            try:
                row = self._row(conversation, index)
            except _UnscorableError as error:
                self._leave_out(str(error), conversation.location)
            except JobError as error:
                if self._data.on_bad_row != "skip" or error.reason != Reason.DATA_INVALID:
                    raise
                self._leave_out(_BAD, str(error))
            else:
                yield conversation, row

        if 100 * self._left_out[_BAD] > MAX_SKIPPED_PERCENT * self._total:
            cause = f"data.onBadRow skips at most {MAX_SKIPPED_PERCENT}%, and {self._describe(_BAD)}"
            raise JobError(Reason.DATA_INVALID, cause)
        if self._left_out.total() == self._total:
            causes = ". ".join(map(self._describe, self._left_out))
            raise JobError(Reason.DATA_INVALID, f"The graders have no row to score: {causes}")

    def test_rows(
        self, files: Sequence[DataFile], objective: ObjectiveType
    ) -> Iterator[tuple[Conversation, ScoringRow]]:
        """Like `rows`, for files that are no validation examples. They need not be of the job's `objective`."""
        objective = _objective_of(files, self._data, objective)
        for conversation, row in self.rows(read_conversations(files, self._data, objective=objective)):
            row.example = None
            yield conversation, row

    def notices(self) -> list[str]:
        """Returns a notice for each cause for which rows were left out."""
        return [f"Not scored: {self._describe(cause)}" for cause in self._left_out]

    def _leave_out(self, cause: str, location: str) -> None:
        self._left_out[cause] += 1
        self._first_left_out.setdefault(cause, location)

    def _describe(self, cause: str) -> str:
        count = f"{self._left_out[cause]} of {self._total} rows of {self._name}"
        return f"{count} {cause}; the first is {self._first_left_out[cause]}"

    def _row(self, conversation: Conversation, index: int) -> ScoringRow:
        if conversation.is_plain_text:
            raise _UnscorableError("are plain text, which has no prompt")
        if conversation.is_desirable is False:
            raise _UnscorableError("have an undesirable answer")
        turns = conversation.turns
        answers = [number for number, turn in enumerate(turns) if turn.role == "assistant" and turn.has_loss]
        if not answers or not answers[-1]:
            raise _UnscorableError("have no answer after a prompt")
        last = answers[-1]
        prompt_ids = self._encoder.prompt_ids(replace(conversation, turns=turns[: last + 1]))
        if not prompt_ids:
            raise _UnscorableError("have an empty prompt")
        if len(prompt_ids) >= self._limit:
            limit = "data.maxLength" if self._limit == self._data.max_length else "the model's positions"
            raise _UnscorableError(f"have a prompt that fills {limit} ({self._limit})")
        _, answer = split_reasoning(turns[last])
        return ScoringRow(
            location=conversation.location,
            prompt_ids=prompt_ids,
            prompt=[message_of(turn) for turn in turns[:last]],
            reference=answer.content,
            reference_calls=list(answer.tool_calls),
            syntax=self._syntax_of(self._encoder.answers(conversation)),
            example=index,
        )
