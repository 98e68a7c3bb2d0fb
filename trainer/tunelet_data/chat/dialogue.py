"""Walks through a conversation's answers, each with the prompt that a server would send for it, in linear time.

Rendering the history once for each answer takes quadratic time. So in a long conversation the text from one answer to
the next is taken from a short excerpt, and one rendering of the real prompt confirms a whole series of them.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from tunelet_data.chat.answers import Answer, Answers
from tunelet_data.chat.rendering import LimitExceededError, RenderError, Tools
from tunelet_data.formats.turns import Turn

MAX_ANSWERS_WITHOUT_EXCERPTS = 8


class Exchange(NamedTuple):
    answer: Answer
    continues: bool
    """Whether the prompt starts with the exchanges before it. `answer.prompt` is then only what it adds to them."""


class Dialogue:
    """A conversation in one template."""

    def __init__(self, answers: Answers, turns: Sequence[Turn], tools: Tools) -> None:
        self._answers = answers
        self._turns = [answers.normalized(turn) for turn in turns]
        self._tools = tools
        self.text = answers.render(self._turns, tools)
        """The whole conversation, as the template shows it."""
        self.has_unprompted_answer = False
        """Whether an answer was passed over that comes before any question, where the template makes no prompt."""
        self._uses_excerpts = True

    def answers(self, indices: Sequence[int]) -> Iterator[Exchange]:
        """Yields the assistant's turns at `indices`, in order."""
        self._uses_excerpts = len(indices) > MAX_ANSWERS_WITHOUT_EXCERPTS
        text = ""
        position = 0
        series_length = 2
        while position < len(indices):
            answer = self._answer(indices[position])
            position += 1
            if answer is None:
                continue
            continues = bool(text) and answer.prompt.startswith(text)
            yield Exchange(answer._replace(prompt=answer.prompt.removeprefix(text)) if continues else answer, continues)
            text = answer.prompt + answer.text

            series = self._series(text, indices[position - 1 : position + series_length]) if self._uses_excerpts else []
            yield from (Exchange(answer, continues=True) for answer in series)
            text += "".join(answer.prompt + answer.text for answer in series)
            position += len(series)
            series_length = max(2, 2 * len(series))

    def _answer(self, index: int) -> Answer | None:
        context = self._turns[:index]
        is_last = index == len(self._turns) - 1
        try:
            return self._answers.after(context, self._turns[index], self._tools, self.text if is_last else None)
        except RenderError as error:
            if isinstance(error, LimitExceededError) or any(turn.role == "user" for turn in context):
                raise
        self.has_unprompted_answer = True
        return None

    def _series(self, text: str, indices: Sequence[int]) -> list[Answer]:
        """Returns the answers after `indices[0]` for as long as each prompt continues `text` and those before it.

        Their prompts hold only what they add.
        """
        series = []
        for previous, index in pairwise(indices):
            answer = self._from_excerpt(previous, index)
            if answer is None:
                break
            series.append(answer)
        if not series:
            return []
        last = self._answer(indices[len(series)])
        expected = text + "".join(answer.prompt + answer.text for answer in series)
        if last is None or last.prompt + last.text != expected:  # Such as a template that numbers the tool calls.
            self._uses_excerpts = False
            return []
        return series

    def _from_excerpt(self, previous: int, index: int) -> Answer | None:
        """Renders the turns from `previous` to `index` as if they followed the conversation's first question."""
        turns = self._turns
        first_question = next((number for number, turn in enumerate(turns) if turn.role == "user"), len(turns))
        start = turns[: first_question + 1]
        if previous <= first_question:
            return None
        try:
            earlier = self._answers.after(start, turns[previous], self._tools)
            answer = self._answers.after([*start, *turns[previous:index]], turns[index], self._tools)
        except RenderError:
            return None
        text = earlier.prompt + earlier.text
        return answer._replace(prompt=answer.prompt.removeprefix(text)) if answer.prompt.startswith(text) else None
