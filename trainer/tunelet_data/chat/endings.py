"""Finds the token that ends an assistant's turn, which a server stops on, by rendering probe conversations.

It is not always the first special token after the answer. Some templates close a block and then the turn. Some write
text after the last turn that belongs to no turn. Some close a turn with nothing, and the model stops on the token that
opens the next one.
"""

import os.path
import re
from dataclasses import dataclass, replace
from typing import Any

from tunelet_data.chat.added_tokens import AddedTokens
from tunelet_data.chat.rendering import MARKED_CALL, MARKER, QUESTION, TOOL, TOOL_CALL, Renderer, RenderError, Tools
from tunelet_data.formats.turns import Turn

_NEXT_TURN = MARKER[::-1]


@dataclass(frozen=True)
class Ending:
    """How the model ends a turn of one kind."""

    stop: str
    """The token that it stops on, or else a stop string."""
    missing: str = ""
    """What the model has to write, through `stop`, that the template leaves out of a conversation's last turn."""
    extra: str = ""
    """What the template writes after `stop` in a conversation's last turn."""

    def applied_to(self, rendered: str) -> str | None:
        """Returns the text of a last turn through its stop, or None if it does not end in this way."""
        if self.missing:
            return rendered + self.missing
        before, stop, _ = rendered.removesuffix(self.extra).rpartition(self.stop)
        return before + stop if stop else None


class Endings:
    """The endings of an answer and of a turn with tool calls, in one template."""

    def __init__(self, render: Renderer, tokenizer: Any) -> None:
        self._render = render
        self._eos: str | None = tokenizer.eos_token
        start = render([QUESTION])
        self.tokens = AddedTokens(token.content for token in tokenizer.added_tokens_decoder.values())
        self._token = self.tokens.pattern
        # The tokens that a conversation starts with open a turn, and so end none.
        leading = re.match(rf"(?:\s*(?:{self._token.pattern}))*", start)
        self._openers = set(self._token.findall(leading[0])) if leading else set()
        self.answer = self._of_answer()
        self.tool_calls = self._of_tool_calls()

    def _of_answer(self) -> Ending:
        answer = Turn("assistant", MARKER)
        _, marker, if_last = self._render([QUESTION, answer]).partition(MARKER)
        if not marker:
            raise RenderError("the assistant's content is not in its output")
        if_followed = self._between([QUESTION, answer, Turn("user", _NEXT_TURN)]) or if_last
        if not if_last.strip():
            return self._opening_of_next_turn(if_last, if_followed) or Ending(self._eos or "", self._eos or "")
        shared = os.path.commonprefix([if_last, if_followed])
        end = self._end_of_last_closer(shared) or self._end_of_last_closer(if_last)
        if end:
            return Ending(self.tokens.last(if_last[:end]), extra=if_last[end:])
        stop_string = shared if shared.strip() else if_last
        return Ending(stop_string, extra=if_last.removeprefix(stop_string))

    def _of_tool_calls(self) -> Ending:
        one_call = Turn("assistant", "", tool_calls=(MARKED_CALL,))
        two_calls = replace(one_call, tool_calls=(MARKED_CALL, MARKED_CALL))
        result = Turn("tool", _NEXT_TURN, tool_name=TOOL_CALL.name, tool_call_id=TOOL_CALL.id)
        _, marker, if_last = self._render.probe([QUESTION, one_call], [TOOL]).partition(MARKER)
        stop = self.answer.stop
        if not marker or not stop:
            return self.answer
        if stop in if_last:
            return Ending(stop, extra=if_last.partition(stop)[2])

        around_two_calls = self._render.probe([QUESTION, two_calls], [TOOL]).split(MARKER)
        between_calls = "".join(around_two_calls[1:-1])
        after_two_calls = around_two_calls[-1]
        if after_two_calls.startswith(if_last) and stop in after_two_calls:  # It closes only a turn of several calls.
            return Ending(stop, missing=after_two_calls.removeprefix(if_last).partition(stop)[0] + stop)

        if_followed = self._between([QUESTION, one_call, result], [TOOL])
        opening = self._opening_of_next_turn(if_last, if_followed)
        end = self._end_of_last_closer(if_last)
        closer = self.tokens.last(if_last[:end])
        closes_the_turn = end > 0 and closer not in between_calls
        if opening and (self.answer.missing or not closes_the_turn):
            return opening
        if closes_the_turn:
            return Ending(closer, extra=if_last[end:])
        return Ending(stop, missing=stop)

    def _between(self, turns: list[Turn], tools: Tools = ()) -> str:
        """Returns the template's text from the marker to the next turn's content."""
        return self._render.probe(turns, tools).partition(MARKER)[2].partition(_NEXT_TURN)[0]

    def _end_of_last_closer(self, text: str) -> int:
        """Returns where the last special token in `text` ends that closes something, or 0. None comes after EOS."""
        end = 0
        for token in self._token.finditer(text):
            if end and token[0] in self._openers and token[0] != self._eos:
                break
            end = token.end()
            if token[0] == self._eos:
                break
        return end

    def _opening_of_next_turn(self, if_last: str, if_followed: str) -> Ending | None:
        """Returns the ending of a turn that only the next turn's first token ends, if that is a special one."""
        if not if_followed.startswith(if_last):
            return None
        following = if_followed.removeprefix(if_last)
        token = self._token.search(following)
        if not token or following[: token.start()].strip():
            return None
        return Ending(token[0], missing=following[: token.end()])
