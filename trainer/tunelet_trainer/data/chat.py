"""Tokenizes a conversation as a server would, and finds the assistant's tokens in it.

The ids are those of the whole rendered text. To find a turn, the conversation is rendered once more with a marker as
that turn's content: what stands before and after the marker is the template's and the other turns'. This needs no
table of model families, and nothing that a user wrote can be mistaken for a role marker.
"""

import os.path
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Data
from tunelet_trainer.data.conversations import PLAIN_TEXT, Conversation
from tunelet_trainer.data.rendering import MARKER, QUESTION, Renderer, RenderError
from tunelet_trainer.data.tokenizer import load_tokenizer
from tunelet_trainer.data.turns import Turn
from tunelet_trainer.data.values import invalid

__all__ = ["ChatEncoder", "Example", "load_tokenizer"]

_ANSWER = Turn("assistant", MARKER)
_CHATML = "data.chatTemplate: chatml can show them"


@dataclass(frozen=True)
class Example:
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    """For each token, whether the model learns to predict it."""
    prefix: NDArray[np.float32] | None = None
    """The graph embedding that goes before it."""

    def __len__(self) -> int:
        return len(self.ids)


def _shared(first: str, second: str) -> str:
    return second if first.startswith(second) else os.path.commonprefix([first, second])


def _marked(turn: Turn) -> Turn:
    """With a marker in place of each call's arguments, or of a tool's result."""
    if turn.role == "tool":
        return replace(turn, content=MARKER)
    return replace(turn, calls=tuple(replace(call, arguments={"a": MARKER}) for call in turn.calls))


class ChatEncoder:
    def __init__(self, tokenizer: Any, data: Data, today: date) -> None:
        self._tokenizer, self._data, self._render = tokenizer, data, Renderer(tokenizer, today)
        added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        self._specials: tuple[str, ...] = tuple(sorted((text for text in added if text.strip()), key=len, reverse=True))
        is_models = data.chat_template == "auto"
        self._name = "the model's chat template" if is_models else "data.chatTemplate"
        try:
            prompt = self._render([QUESTION], prompt=True)
            before, marker, after = self._render([QUESTION, _ANSWER]).partition(MARKER)
            if not marker:
                raise RenderError("the assistant's content is not in its output")
        except RenderError as error:
            reason = Reason.MODEL_INVALID if is_models else Reason.INVALID_SPEC
            raise JobError(reason, f"A question and its answer do not render with {self._name}: {error}") from error
        # What the model has to write itself before its answer, such as an empty reasoning block.
        self._opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        self._closing = after
        self.stop_text = self._end_of_turn(after).strip()
        self.stop_token: int | None = added.get(self.stop_text)

    def encode(self, conversation: Conversation) -> Example:
        """The whole conversation; turns that begin past `maxLength` are not looked for."""
        turns = conversation.turns
        try:
            example = self._text(turns[0].content) if turns[0].role == PLAIN_TEXT else self._dialogue(conversation)
        except RenderError as error:
            hint = f"; the row has tool calls, and {_CHATML}" * any(turn.calls for turn in turns)
            raise invalid(conversation.place, f"{self._name} refuses this row: {error}{hint}") from None
        example.trained[:1] = False  # Nothing comes before it to predict it from.
        return example

    def notices(self, conversation: Conversation) -> Iterator[str]:
        turns = conversation.turns
        for kind in self._render.left_out(turns, conversation.tools):
            yield f"The rows' {kind} are left out by {self._name}; {_CHATML}"
        if self.stop_token is None and turns[0].role != PLAIN_TEXT:
            text = f"; give a server {self.stop_text!r} as a stop string" if self.stop_text else ""
            yield f"No token ends an answer in {self._name}, so generation will not stop by itself{text}"

    def _text(self, text: str) -> Example:
        tokenizer = self._tokenizer
        ids = tokenizer(text, verbose=False).input_ids if text else []
        if ids[:2] == [tokenizer.bos_token_id] * 2:  # The text spelled it too.
            del ids[0]
        if ids and tokenizer.eos_token_id not in (None, ids[-1]):
            ids.append(tokenizer.eos_token_id)
        return Example(np.array(ids, dtype=np.int32), np.ones(len(ids), dtype=np.bool_))

    def _dialogue(self, conversation: Conversation) -> Example:
        text = self._render(conversation.turns, conversation.tools)
        self._check_tool_use(conversation)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoded.offset_mapping, dtype=np.int64).reshape(-1, 2).T
        trained = np.full(len(starts), self._data.loss_on == "all")
        for index in self._trained_turns(conversation.turns):
            start, end = self._span(conversation, index, text)
            if start > ends[: self._data.max_length].max():
                break
            trained |= (ends > start) & (starts < end)
        return Example(np.array(encoded.input_ids, dtype=np.int32), trained)

    def _check_tool_use(self, conversation: Conversation) -> None:
        turns = conversation.turns
        expected = sum(len(turn.calls) + (turn.role == "tool") for turn in turns)
        if expected and self._render(list(map(_marked, turns)), conversation.tools).count(MARKER) < expected:
            raise invalid(conversation.place, f"{self._name} would drop this row's tool calls or results; {_CHATML}")

    def _trained_turns(self, turns: Sequence[Turn]) -> list[int]:
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        chosen = {"assistant": answers, "lastAssistant": answers[-1:], "all": []}[self._data.loss_on]
        return [index for index in chosen if turns[index].trained]

    def _span(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        tools, turn = conversation.tools, conversation.turns[index]
        earlier, later = conversation.turns[:index], conversation.turns[index + 1 :]
        # A plain answer has no results after it, but it matters to some templates whether the user speaks again.
        asks = next((at for at, other in enumerate(later) if other.role == "user"), len(later)) if turn.calls else 0
        before, marker, after = self._render([*earlier, _ANSWER, *later[asks:]], tools).partition(MARKER)
        rest = self._after_calls(conversation, index) if turn.calls else after.removeprefix(self._end_of_turn(after))
        header = before.removesuffix(self._opening)
        start = len(_shared(text, header))
        if start < len(header) and earlier:  # They may part only in the template's own text, after the turn before.
            own = self._render([*earlier[:-1], replace(earlier[-1], content=MARKER), _ANSWER], tools).split(MARKER)
            marker = marker if len(own) == 3 and len(header) - start <= len(own[1]) else ""
        if not marker or not text.endswith(rest):
            raise invalid(conversation.place, f"message {index} cannot be found in what {self._name} renders")
        return start, len(text) - len(rest)

    def _after_calls(self, conversation: Conversation, index: int) -> str:
        """What follows a turn with calls. The turn ends as it would if it were the last."""
        turns, turn = list(conversation.turns), conversation.turns[index]
        turns[index] = replace(turn, calls=(*turn.calls[:-1], _marked(turn).calls[-1]))
        after, tail = (self._render(p, conversation.tools).partition(MARKER)[2] for p in (turns, turns[: index + 1]))
        own = _shared(after, tail).rstrip()
        if own != tail.rstrip():  # The last turn has more after it, which may begin as the next turn does.
            own = own[: max((own.rfind(end) + len(end) for end in self._specials if end in own), default=len(own))]
        rest = after.removeprefix(own)
        return rest if self._closing.strip() else rest.removeprefix(self._end_of_turn(rest))

    def _end_of_turn(self, after: str) -> str:
        """The start of `after` that the model must write for generation to stop."""
        rest = after.lstrip()
        if rest.startswith(self._specials):
            return after[: len(after) - len(rest)] + next(filter(rest.startswith, self._specials))
        shared = _shared(after, self._closing)
        return shared.rstrip() or shared
