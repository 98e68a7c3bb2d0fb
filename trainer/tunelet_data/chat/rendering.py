"""Applies a chat template to a conversation, with the messages in the form that this template understands.

What a template can show is detected by rendering small probe conversations with markers in them, not by the model's
family.
"""

import copy
import inspect
import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any, NamedTuple

from tunelet_data.chat.limits import TimeLimitExceeded, memory_limit, time_limit
from tunelet_data.formats.turns import REASONING_FIELDS, ToolCall, Turn

Tools = Sequence[dict[str, Any]]

MARKER = "m" + uuid.uuid4().hex
"""A text that no data contains, to look for in a template's output."""
QUESTION = Turn("user", "question")

# The limits of one rendering. Some published templates take quadratic time in the number of messages.
MAX_SECONDS = 5
MAX_SECONDS_PER_MESSAGE = 0.01
MAX_MEBIBYTES = 512

_STRFTIME_NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")

_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_FUNCTION = {"name": "f", "description": "F.", "parameters": _PARAMETERS}
TOOL = {"type": "function", "function": _FUNCTION}
TOOL_CALL = ToolCall("f", {"a": "b"}, "abcdefghi")
MARKED_CALL = replace(TOOL_CALL, arguments={"a": MARKER})

# For each type of content that a template may omit, a conversation with the marker as that content.
_PROBES: dict[str, tuple[list[Turn], Tools]] = {
    "tools": ([QUESTION], [TOOL | {"function": _FUNCTION | {"name": MARKER}}]),
    "system prompts": ([Turn("system", MARKER), QUESTION], []),
    "developer messages": ([Turn("developer", MARKER), QUESTION], []),
    "texts beside tool calls": ([QUESTION, Turn("assistant", MARKER, tool_calls=(TOOL_CALL,))], [TOOL]),
}


class RenderError(Exception):
    """A template failed. It is a program and may raise anything; Jinja's sandbox keeps it from doing more."""


class LimitExceededError(RenderError):
    """A template took too much time or memory."""


class _ToolCallStyle(NamedTuple):
    """How a template expects a message with tool calls."""

    arguments_as_json: bool = False
    empty_content: str | None = ""


_TOOL_CALL_STYLES = (
    _ToolCallStyle(arguments_as_json=False, empty_content=""),
    _ToolCallStyle(arguments_as_json=False, empty_content=None),
    _ToolCallStyle(arguments_as_json=True, empty_content=""),
    _ToolCallStyle(arguments_as_json=True, empty_content=None),
)


class Renderer:
    """Calls a tokenizer's `apply_chat_template` with a fixed date, and within limits of time and memory."""

    def __init__(self, tokenizer: Any, today: date) -> None:
        self._tokenizer = tokenizer
        self._template = _with_fixed_date(tokenizer.get_chat_template(tools=None), today)
        # A model may have another template for conversations with tools.
        self._tool_template = _with_fixed_date(tokenizer.get_chat_template(tools=[TOOL]), today)
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_names = {*parameters, "self", "messages", "conversations"} - {"documents"}
        self._arguments: Mapping[str, Any] = {}
        self._probe_results: dict[str, bool] = {}
        self._content_as_parts = False
        self._call_style: _ToolCallStyle | None = None

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Renderer":
        """Returns a renderer that gives the template these variables too, such as `enable_thinking`."""
        reserved = sorted(self._reserved_names & arguments.keys())
        if reserved:
            raise RenderError(f"{reserved[0]!r} is an argument of apply_chat_template, and cannot be set")
        renderer = copy.copy(self)
        renderer._arguments = {**self._arguments, **arguments}
        renderer._probe_results = {}
        return renderer

    def with_content_it_shows(self) -> "Renderer":
        """Returns a renderer that gives each content as a list of parts, if the template shows no plain string."""
        turns = [Turn("user", MARKER)]
        with_parts = copy.copy(self)
        with_parts._content_as_parts = True
        return with_parts if MARKER not in self.probe(turns) and MARKER in with_parts.probe(turns) else self

    def __call__(self, turns: Sequence[Turn], tools: Tools = (), prompt: bool = False) -> str:
        """Returns the conversation as text. `prompt` is transformers' `add_generation_prompt`."""
        has_tool_calls = any(turn.tool_calls for turn in turns)
        style = self._tool_call_style() if has_tool_calls else _ToolCallStyle()
        return self._render(turns, tools, style, prompt)

    def probe(self, turns: Sequence[Turn], tools: Tools = (), prompt: bool = False) -> str:
        """Returns the conversation as text, or nothing if the template refuses it."""
        try:
            return self(turns, tools, prompt)
        except LimitExceededError:
            raise
        except RenderError:
            return ""

    def message(self, turn: Turn) -> dict[str, Any]:
        """Returns a turn without tool calls as the template is given it."""
        return _message(turn, _ToolCallStyle(), self._content_as_parts)

    def mentions(self, name: str) -> bool:
        """Whether the template's text has this name. If not, no variable of that name changes its output."""
        word = re.compile(rf"\b{re.escape(name)}\b")
        return bool(word.search(self._template) or word.search(self._tool_template))

    def omitted_content(self, turns: Sequence[Turn], tools: Tools) -> Iterator[str]:
        """Yields the types of content in this conversation, other than reasoning, that the template never shows."""
        is_present = {
            "tools": bool(tools),
            "system prompts": turns[0].role == "system",
            "developer messages": any(turn.role == "developer" for turn in turns),
            "texts beside tool calls": any(turn.tool_calls and turn.content for turn in turns),
        }
        for content_type, present in is_present.items():
            if present and not self._shows(content_type):
                yield content_type

    def _shows(self, content_type: str) -> bool:
        if content_type not in self._probe_results:
            text = self.probe(*_PROBES[content_type])
            # If the template refuses such content, the row itself will fail.
            self._probe_results[content_type] = MARKER in text or not text
        return self._probe_results[content_type]

    def _tool_call_style(self) -> _ToolCallStyle:
        """Returns the first style in which the template shows a call, and its arguments not as a Python dict."""
        if self._call_style is None:
            self._call_style = next(filter(self._shows_calls, _TOOL_CALL_STYLES), _ToolCallStyle())
        return self._call_style

    def _shows_calls(self, style: _ToolCallStyle) -> bool:
        try:
            text = self._render([QUESTION, Turn("assistant", "", tool_calls=(MARKED_CALL,))], [TOOL], style)
        except RenderError:
            return False
        return MARKER in text and repr(MARKED_CALL.arguments) not in text

    def _render(self, turns: Sequence[Turn], tools: Tools, style: _ToolCallStyle, prompt: bool = False) -> str:
        messages = [_message(turn, style, self._content_as_parts) for turn in turns]
        seconds = MAX_SECONDS + MAX_SECONDS_PER_MESSAGE * len(messages)
        try:
            with memory_limit(MAX_MEBIBYTES * 2**20), time_limit(seconds):
                texts: list[str] = self._tokenizer.apply_chat_template(
                    [messages],  # Only in a batch may a conversation be empty.
                    list(tools) or None,
                    chat_template=self._tool_template if tools else self._template,
                    add_generation_prompt=prompt,
                    tokenize=False,
                    **self._arguments,
                )
        except TimeLimitExceeded:
            raise LimitExceededError(f"it runs for longer than the limit of {seconds:.0f} s") from None
        except MemoryError:
            raise LimitExceededError(f"it needs more memory than the limit of {MAX_MEBIBYTES} MiB") from None
        except Exception as error:
            raise RenderError(str(error) or type(error).__name__) from error
        return texts[0]


def mark_tool_use(turn: Turn) -> Turn:
    """Returns the turn with a marker in place of each tool call's arguments, or of a tool's result."""
    if turn.role == "tool":
        return replace(turn, content=MARKER)
    return replace(turn, tool_calls=tuple(replace(call, arguments={"a": MARKER}) for call in turn.tool_calls))


def _with_fixed_date(template: str, today: date) -> str:
    """Replaces each `strftime_now(...)` by a literal, since transformers lets us pass no function to a template."""
    return _STRFTIME_NOW.sub(lambda call: json.dumps(today.strftime(call[2])), template)


def _message(turn: Turn, style: _ToolCallStyle, content_as_parts: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if turn.reasoning:  # Templates differ in the name that they look for.
        message |= dict.fromkeys(REASONING_FIELDS, turn.reasoning)
    if turn.tool_calls:
        message["content"] = turn.content or style.empty_content
        message["tool_calls"] = [_tool_call(call, style) for call in turn.tool_calls]
    if content_as_parts:
        message["content"] = [{"type": "text", "text": turn.content}]
    if turn.tool_name:
        message["name"] = turn.tool_name
    if turn.tool_call_id:
        message["tool_call_id"] = turn.tool_call_id
    return message


def _tool_call(call: ToolCall, style: _ToolCallStyle) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if style.arguments_as_json else call.arguments
    id_field = {"id": call.id} if call.id else {}
    return id_field | {"type": "function", "function": {"name": call.name, "arguments": arguments}}
