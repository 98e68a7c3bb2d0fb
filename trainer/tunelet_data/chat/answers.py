"""What a model has to write after a generation prompt, to give one turn of a conversation.

Mostly that is what the template adds to the prompt when it renders the turn as a conversation's last. But a template
shows turns as history, and so it may hide the reasoning, or lack the reasoning block that its own prompt opens or
closes. Then the answer is put together from the template's pieces, which renderings with markers reveal.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from tunelet_data.chat.endings import Endings
from tunelet_data.chat.rendering import MARKER, QUESTION, TOOL, TOOL_CALL, Renderer, RenderError, Tools
from tunelet_data.formats.turns import Turn

_END_OF_CONTEXT = MARKER[::-1]
_INLINE_REASONING = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*(.*)", re.DOTALL)
_OPENING_TAG = re.compile(r"<([\w:]+)>\s*$")


class Answer(NamedTuple):
    """One request to a server, and the response that the data asks for."""

    prompt: str
    text: str
    """It ends in the stop token."""
    lost_reasoning: bool = False
    """Whether the turn has reasoning that the model cannot write after this prompt."""


class _ReasoningBlock(NamedTuple):
    opening: str
    closing: str


_THINK_BLOCK = _ReasoningBlock("<think>\n", "\n</think>\n\n")


class Answers:
    """Renders prompts and their answers with one template and one set of template arguments."""

    def __init__(self, render: Renderer, endings: Endings) -> None:
        self.render = render
        self._endings = endings
        self._tokens = endings.tokens

    def normalized(self, turn: Turn) -> Turn:
        """Moves a `<think>` block to the reasoning field, if the template has its own way to show reasoning."""
        if turn.role != "assistant" or not turn.content.lstrip().startswith("<think>"):
            return turn
        reasoning, without_reasoning = split_reasoning(turn)
        if without_reasoning.content == turn.content or turn.reasoning or not self._needs_reasoning_field:
            return turn
        return replace(without_reasoning, reasoning=reasoning)

    def after(self, context: Sequence[Turn], turn: Turn, tools: Tools, rendered: str | None = None) -> Answer:
        """Returns the prompt for `context`, and `turn` as its answer. `rendered` is both as text, if already known."""
        prompt = self.render(context, tools, prompt=True) if context else self._opening(turn, tools)
        reasoning, without_reasoning = split_reasoning(turn)
        if turn != without_reasoning and self._tokens.closes_block(prompt):
            return self.after(context, without_reasoning, tools)._replace(lost_reasoning=bool(reasoning))

        rendered = rendered or self.render([*context, turn], tools)
        is_hidden = reasoning and _same_but_for_whitespace(rendered, self.render([*context, without_reasoning], tools))
        if rendered.startswith(prompt) and not is_hidden:
            text, lost_reasoning = rendered.removeprefix(prompt), False
        else:
            text, lost_reasoning = self._from_pieces(context, without_reasoning, reasoning, tools)
        return Answer(prompt, self._through_stop(text, turn), lost_reasoning)

    def without_stop(self, text: str, turn: Turn) -> str:
        """Returns the text of `turn`'s answer as a server shows it."""
        ending = self._endings.tool_calls if turn.tool_calls else self._endings.answer
        return text.removesuffix(ending.stop if text.endswith(ending.stop) else self._endings.answer.stop)

    def _opening(self, greeting: Turn, tools: Tools) -> str:
        """Returns the prompt for a conversation's first turn, with any default system prompt that later ones have."""
        prompt = self.render([], tools, prompt=True)
        header = self.render.probe([Turn("assistant", MARKER)], tools).partition(MARKER)[0]
        has_same_ending = header.endswith(prompt) and self.render.probe([greeting], tools).startswith(header)
        return header if has_same_ending else prompt

    def _from_pieces(self, context: Sequence[Turn], turn: Turn, reasoning: str, tools: Tools) -> tuple[str, bool]:
        """Returns the answer of `reasoning` and `turn`, which has none, and whether the reasoning found no place.

        Only the text after the context's last content is compared: a prompt may show the earlier turns differently.
        """
        marked = [*context[:-1], *(replace(last, content=last.content + _END_OF_CONTEXT) for last in context[-1:])]

        def tail(*answer: Turn) -> str:
            return self.render([*marked, *answer], tools, prompt=not answer).rpartition(_END_OF_CONTEXT)[2]

        prompt = tail()
        plain = tail(turn)
        header = tail(Turn("assistant", MARKER)).partition(MARKER)[0]
        before, has_block, after = tail(replace(turn, reasoning=MARKER)).partition(MARKER)
        if not has_block and plain.startswith(header):
            block = _block_opened_by(prompt, header) or self._hidden_block(header)
            if block:
                before, has_block, after = block.opening, MARKER, block.closing + plain.removeprefix(header)

        if has_block and _same_but_for_whitespace(before, prompt) and (reasoning or not plain.startswith(prompt)):
            return reasoning + after, False  # The prompt has opened the block.
        if has_block and reasoning and before.startswith(prompt):
            return before.removeprefix(prompt) + reasoning + after, False
        if plain.startswith(prompt):
            return plain.removeprefix(prompt), bool(reasoning)

        # A token that only the prompt has may open a block, and nothing here tells how to close it.
        differs_only_in_text = self._tokens.last(prompt) == self._tokens.last(header)
        if plain.startswith(header) and (differs_only_in_text or self._tokens.closes_block(prompt)):
            return plain.removeprefix(header), bool(reasoning)
        raise RenderError(f"its generation prompt ends in {prompt[-60:]!r}, but its answers follow {header[-60:]!r}")

    def _through_stop(self, text: str, turn: Turn) -> str:
        endings = self._endings
        ending = endings.tool_calls if turn.tool_calls else endings.answer
        if not ending.stop:
            return text
        answer = ending.applied_to(text) or endings.answer.applied_to(text)
        if answer is None:
            raise RenderError(f"it does not end this answer with {ending.stop!r}, as it ends others")
        own_text = f"{turn.reasoning}{turn.content}{turn.tool_calls}"
        for stop in {endings.answer.stop, endings.tool_calls.stop}:
            if stop in answer.removesuffix(stop) and stop.strip() not in own_text:
                raise RenderError(f"it writes {stop!r} inside this answer, where a server would stop")
        return answer

    @cached_property
    def _needs_reasoning_field(self) -> bool:
        """Whether the template shows the reasoning field, and otherwise than a `<think>` block in the content."""
        in_field = self.render.probe([QUESTION, Turn("assistant", "answer", reasoning=MARKER)])
        inline = self.render.probe([QUESTION, Turn("assistant", f"<think>{MARKER}</think>answer")])
        if MARKER in in_field:
            return not _same_but_for_whitespace(in_field, inline)
        return self._block_before_calls is not None

    def _hidden_block(self, header: str) -> _ReasoningBlock | None:
        """Returns the block that the model reasons in although the template hides it, if the template gives it away."""
        block = _THINK_BLOCK if self.render.mentions("</think>") else self._block_before_calls
        return block and block._replace(opening=header + block.opening)

    @cached_property
    def _block_before_calls(self) -> _ReasoningBlock | None:
        """The block in which the template shows the reasoning of a turn with tool calls. Some show no other."""
        call = Turn("assistant", "", tool_calls=(TOOL_CALL,))
        header = self.render.probe([QUESTION, Turn("assistant", MARKER)], [TOOL]).partition(MARKER)[0]
        plain = self.render.probe([QUESTION, call], [TOOL])
        before, marker, after = self.render.probe([QUESTION, replace(call, reasoning=MARKER)], [TOOL]).partition(MARKER)
        body = plain.removeprefix(header)
        if not marker or not before.startswith(header) or not after.endswith(body):
            return None
        return _ReasoningBlock(before.removeprefix(header), after.removesuffix(body))


def _block_opened_by(prompt: str, header: str) -> _ReasoningBlock | None:
    """Returns the block of a tag such as `<think>`, if the prompt ends in one and an answer's header does not."""
    tag = _OPENING_TAG.search(prompt)
    if not tag or header.rstrip().endswith(tag[0].rstrip()):
        return None
    return _ReasoningBlock(prompt, f"\n</{tag[1]}>\n\n")


def split_reasoning(turn: Turn) -> tuple[str, Turn]:
    """Returns a turn's reasoning, from its field or its content, and the turn without it."""
    inline = _INLINE_REASONING.fullmatch(turn.content) if "</think>" in turn.content else None
    if inline and not turn.reasoning:
        return inline[1].strip(), replace(turn, content=inline[2])
    return turn.reasoning, replace(turn, reasoning="") if turn.reasoning else turn


def _same_but_for_whitespace(first: str, second: str) -> bool:
    return "".join(first.split()) == "".join(second.split())
