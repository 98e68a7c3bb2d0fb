"""Applies a chat template to a conversation, with the messages in the form that this template understands.

What a template can show is detected by rendering small probe conversations with markers in them, not by the model's
family.
"""

import inspect
import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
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


class _Style(NamedTuple):
    """How a template expects its messages."""

    content_as_parts: bool = False
    arguments_as_json: bool = False
    empty_content: str | None = ""
    """The content of a message that has only tool calls."""


class Renderer:
    """Calls a tokenizer's `apply_chat_template` with a fixed date, and within limits of time and memory."""

    def __init__(self, tokenizer: Any, today: date, arguments: Mapping[str, Any] | None = None) -> None:
        """`arguments` are variables for the template, such as `enable_thinking`."""
        self._tokenizer = tokenizer
        self._template = _with_fixed_date(tokenizer.get_chat_template(tools=None), today)
        # A model may have another template for conversations with tools.
        self._tool_template = _with_fixed_date(tokenizer.get_chat_template(tools=[TOOL]), today)
        self._probe_results: dict[str, bool] = {}
        self._arguments = arguments or {}
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        reserved = self._arguments.keys() & {*parameters, "self", "messages", "conversations"}
        if reserved:
            raise RenderError(f"{min(reserved)!r} is an argument of apply_chat_template, and cannot be set")

    def __call__(self, turns: Sequence[Turn], tools: Tools = (), prompt: bool = False) -> str:
        """Returns the conversation as text. `prompt` is transformers' `add_generation_prompt`."""
        return self._render(turns, tools, self._style_for(turns), prompt)

    def probe(self, turns: Sequence[Turn], tools: Tools = ()) -> str:
        """Returns the conversation as text, or nothing if the template refuses it."""
        return self._try(turns, tools, self._style_for(turns))

    def message(self, turn: Turn) -> dict[str, Any]:
        """Returns a turn without tool calls as the template is given it."""
        return _message(turn, self._style)

    def mentions(self, word: str) -> bool:
        """Whether the template's text has this word or closing tag. If not, no such variable changes its output."""
        return word in self._words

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

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"</\w+>|\w+", f"{self._template} {self._tool_template}"))

    def _style_for(self, turns: Sequence[Turn]) -> _Style:
        return self._tool_call_style if any(turn.tool_calls for turn in turns) else self._style

    @cached_property
    def _style(self) -> _Style:
        """Content is a string, unless the template shows only a list of parts, as some multimodal models' do."""
        styles = (_Style(), _Style(content_as_parts=True))
        return next((style for style in styles if MARKER in self._try([Turn("user", MARKER)], [], style)), _Style())

    @cached_property
    def _tool_call_style(self) -> _Style:
        """The style that shows a call: with arguments as an object if possible, and with no empty message before it."""
        call = [QUESTION, Turn("assistant", "", tool_calls=(MARKED_CALL,))]
        for arguments_as_json in (False, True):
            style = self._style._replace(arguments_as_json=arguments_as_json)
            texts = {each: self._try(call, [TOOL], each) for each in (style, style._replace(empty_content=None))}
            as_python_dict = repr(MARKED_CALL.arguments)
            shown = [each for each, text in texts.items() if MARKER in text and as_python_dict not in text]
            if shown:
                return min(shown, key=lambda each: texts[each].index(MARKER))
        return self._style

    def _try(self, turns: Sequence[Turn], tools: Tools, style: _Style) -> str:
        try:
            return self._render(turns, tools, style)
        except LimitExceededError:
            raise
        except RenderError:
            return ""

    def _render(self, turns: Sequence[Turn], tools: Tools, style: _Style, prompt: bool = False) -> str:
        messages = [_message(turn, style) for turn in turns]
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


def message_of(turn: Turn) -> dict[str, Any]:
    """Returns a turn as a message in the form that Hugging Face's data sets have."""
    message = _message(replace(turn, reasoning=""), _Style())
    return message | {REASONING_FIELDS[0]: turn.reasoning} if turn.reasoning else message


def _with_fixed_date(template: str, today: date) -> str:
    """Replaces each `strftime_now(...)` by a literal, since transformers lets us pass no function to a template."""
    return _STRFTIME_NOW.sub(lambda call: json.dumps(today.strftime(call[2])), template)


def _message(turn: Turn, style: _Style) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if turn.reasoning:  # Templates differ in the name that they look for.
        message |= dict.fromkeys(REASONING_FIELDS, turn.reasoning)
    if turn.tool_calls:
        message["content"] = turn.content or style.empty_content
        message["tool_calls"] = [_tool_call(call, style) for call in turn.tool_calls]
    if style.content_as_parts:
        message["content"] = [{"type": "text", "text": turn.content}]
    if turn.tool_name:
        message["name"] = turn.tool_name
    if turn.tool_call_id:
        message["tool_call_id"] = turn.tool_call_id
    return message


def _tool_call(call: ToolCall, style: _Style) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if style.arguments_as_json else call.arguments
    id_field = {"id": call.id} if call.id else {}
    return id_field | {"type": "function", "function": {"name": call.name, "arguments": arguments}}
