"""Hands a conversation to a chat template, in the form that this template understands.

What a template can show is found by rendering small conversations with markers in them, not by the model's family.
"""

import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from tunelet_trainer.data.turns import REASONING, Call, Turn

MARKER = "m" + uuid.uuid4().hex
QUESTION = Turn("user", "question")

_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_FUNCTION = {"name": "f", "description": "F.", "parameters": _PARAMETERS}
_TOOL = {"type": "function", "function": _FUNCTION}

Tools = Sequence[dict[str, Any]]


class RenderError(Exception):
    """A template is a program, and may raise anything. Jinja's sandbox keeps it from doing more."""


class _CallForm(NamedTuple):
    arguments_as_text: bool = False
    no_content: str | None = ""


def _message(turn: Turn, form: _CallForm) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if turn.reasoning:  # Templates differ in the name that they look for.
        message |= dict.fromkeys(REASONING, turn.reasoning)
    if turn.calls:
        message |= {"content": turn.content or form.no_content, "tool_calls": [_call(c, form) for c in turn.calls]}
    return message | {key: value for key, value in zip(("name", "tool_call_id"), turn.result_of, strict=True) if value}


def _call(call: Call, form: _CallForm) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if form.arguments_as_text else call.arguments
    number = {"id": call.id} if call.id else {}
    return number | {"type": "function", "function": {"name": call.name, "arguments": arguments}}


class Renderer:
    def __init__(self, tokenizer: Any, today: date) -> None:
        self._tokenizer = tokenizer
        # A model may have another template for conversations with tools. The date goes into the text, since
        # transformers hands a template no function of ours.
        self._templates = [
            _TODAY.sub(lambda call: json.dumps(today.strftime(call[2])), tokenizer.get_chat_template(tools=tools))
            for tools in (None, [_TOOL])
        ]

    def __call__(self, turns: Sequence[Turn], tools: Tools = (), prompt: bool = False) -> str:
        return self._render(turns, tools, self._call_form if any(t.calls for t in turns) else _CallForm(), prompt)

    def _render(self, turns: Sequence[Turn], tools: Tools, form: _CallForm, prompt: bool = False) -> str:
        messages, template = [_message(turn, form) for turn in turns], self._templates[bool(tools)]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, list(tools) or None, chat_template=template, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:
            raise RenderError(str(error) or type(error).__name__) from error
        return text

    @cached_property
    def _call_form(self) -> _CallForm:
        """The first in which a call is shown, and its arguments not as Python would print them."""
        turns = [QUESTION, Turn("assistant", "", calls=(Call("f", {"a": MARKER}, "abcdefghi"),))]
        for form in (_CallForm(as_text, empty) for as_text in (False, True) for empty in ("", None)):
            with suppress(RenderError):
                text = self._render(turns, [_TOOL], form)
                if MARKER in text and repr({"a": MARKER}) not in text:
                    return form
        return _CallForm()

    def _shows(self, turns: list[Turn], tools: Tools = ()) -> bool:
        with suppress(RenderError):
            return MARKER in self(turns, tools)
        return True  # The row itself will tell.

    @cached_property
    def shows_tools(self) -> bool:
        return self._shows([QUESTION], [_TOOL | {"function": _FUNCTION | {"name": MARKER}}])

    @cached_property
    def shows_reasoning(self) -> bool:
        return self._shows([QUESTION, Turn("assistant", "answer", reasoning=MARKER)])

    @cached_property
    def shows_system(self) -> bool:
        return self._shows([Turn("system", MARKER), QUESTION])
