"""Splits a generated answer into reasoning, content and tool calls, as a server's parsers would.

The markup is learned from the chat template, by rendering answers with markers in them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tunelet_api.schema import Record
from tunelet_data.chat.answers import Answers
from tunelet_data.chat.rendering import QUESTION, TOOL, RenderError
from tunelet_data.formats.turns import ToolCall, Turn
from tunelet_data.scoring.tool_calls import PROBE_CALL, CallParser, CallSyntax, learn_call_syntax

_CONTENT = "qxcontent"
_REASONING = "qxreasoning"
_THINK_BLOCK = ("<think>", "</think>")
# gpt-oss was trained to name the function after the channel, and its template names it before.
_HARMONY_CALL = re.compile(r"<\|channel\|>\w+ (to=functions\.[^\s<]+)\s*(?:<\|constrain\|>)?(?:json)?(?=<\|message\|>)")


def decode_answer(tokenizer: Any, ids: list[int]) -> str:
    """Returns the text of generated ids, with the special tokens that mark reasoning and tool calls."""
    return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))


@dataclass(frozen=True)
class ParsedAnswer:
    """The parts of an answer, without their markup."""

    reasoning: str
    content: str
    tool_calls: list[ToolCall]


class AnswerSyntax(Record):
    """The markup that a chat template puts around the parts of an answer."""

    reasoning: tuple[str, str] | None = None
    """The texts before and after the reasoning. The first is empty if the prompt opens the block."""
    content_openings: list[str] = []
    content_closings: list[str] = []
    calls: CallSyntax | None = None

    def split_reasoning(self, text: str) -> tuple[str, str]:
        """Returns the reasoning and what follows it. Nothing follows a block that was never closed."""
        text = text.strip()
        for opening, closing in filter(None, (self.reasoning, _THINK_BLOCK)):
            if text.startswith(opening):
                reasoning, _, rest = text.removeprefix(opening).partition(closing)
                return reasoning.strip(), rest.strip()
        reasoning, has_closing, rest = text.partition(_THINK_BLOCK[1])
        return (reasoning.strip(), rest.strip()) if has_closing else ("", text)

    def parse(self, text: str, tools: Sequence[dict[str, Any]] = (), with_calls: bool = True) -> ParsedAnswer:
        """Parses the result of `decode_answer`. Without `with_calls`, any calls stay in the content, as text."""
        reasoning, content = self.split_reasoning(text)
        calls: list[ToolCall] = []
        if self.calls and with_calls:
            content = _HARMONY_CALL.sub(r" \1<|channel|>commentary json", content)
            calls, content = CallParser(self.calls, tools).parse(content)
        content = content.strip()
        for opening in self.content_openings:
            content = content.removeprefix(opening).strip()
        for closing in self.content_closings:
            content = content.removesuffix(closing).strip()
        return ParsedAnswer(reasoning, content, calls)


def learn_answer_syntax(answers: Answers) -> AnswerSyntax:
    """Returns the syntax of a template with one set of arguments. `ChatEncoder.answers` gives `answers`."""

    def rendered(turn: Turn) -> str:
        try:
            text = answers.after([QUESTION], turn, [TOOL] if turn.tool_calls else []).text
        except RenderError:
            return ""
        return answers.without_stop(text, turn).strip()

    plain = Turn("assistant", _CONTENT)
    syntax = AnswerSyntax(reasoning=_reasoning_block(rendered(plain), rendered(replace(plain, reasoning=_REASONING))))

    def rendered_calls(calls: Sequence[ToolCall]) -> str:
        return syntax.split_reasoning(rendered(Turn("assistant", "", tool_calls=tuple(calls))))[1]

    syntax.calls = learn_call_syntax(rendered_calls)
    for turn in (plain, replace(plain, tool_calls=(PROBE_CALL,))) if syntax.calls else (plain,):
        opening, has_content, closing = syntax.parse(rendered(turn)).content.partition(_CONTENT)
        if has_content and opening.strip():
            syntax.content_openings.append(opening.strip())
        if has_content and closing.strip():
            syntax.content_closings.insert(0, closing.strip())
    return syntax


def _reasoning_block(plain: str, with_reasoning: str) -> tuple[str, str] | None:
    """Returns the texts around the reasoning, from an answer without any and from one with it."""
    opening, has_reasoning, rest = with_reasoning.partition(_REASONING)
    closing = rest.partition(_CONTENT)[0].strip()
    content_opening = plain.partition(_CONTENT)[0].strip()
    closing = closing.removesuffix(content_opening).strip() or closing
    return (opening.strip(), closing) if has_reasoning and closing else None
