"""Parses a message's content: a text, or a list of parts as OpenAI, Anthropic and the other trainers write them."""

import json
from dataclasses import dataclass, field
from typing import Any

from tunelet_data.formats.loss_flags import take_loss_flag
from tunelet_data.formats.notices import RowNotices
from tunelet_data.formats.objects import take
from tunelet_data.formats.tool_calls import read_tool_call, read_tool_calls
from tunelet_data.formats.turns import ToolCall, Turn
from tunelet_data.readers.values import by_name, data_error, is_blank, optional_text, plain_json, text_of

_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text", "summary_text")
_TEXT_KEYS = ("text", "content", "value")


@dataclass
class Content:
    """What the parts of one message hold."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_results: list[Turn] = field(default_factory=list)
    """Anthropic's format keeps these in the user's message."""
    loss_flags: set[bool | None] = field(default_factory=set)
    """The flags of the parts, with None for a part that has none."""


def read_content(value: Any, location: str, label: str, notices: RowNotices) -> Content:
    """Parses the content of a message that is not a tool's."""
    if not isinstance(value, list):
        return Content(text_of(value, location, label))
    content = Content()
    texts = []
    thoughts = []
    for item in value:
        part = _as_part(item)
        content.loss_flags.add(take_loss_flag(part, location, label))
        kind = part.pop("type", None) or ("text" if "text" in part else None)
        if kind in _TEXT_TYPES:
            texts.append(text_of(take(part, *_TEXT_KEYS), location, label))
        elif kind in _REASONING_TYPES:
            thoughts.append(read_text(take(part, kind, *_TEXT_KEYS) or "", location, label, notices))
        elif kind == "tool_call" and "value" in part:
            content.tool_calls += read_tool_calls(part.pop("value"), location, label, notices)
        elif kind in ("tool_use", "tool_call"):
            content.tool_calls.append(read_tool_call(part, location, label, notices))
            continue
        elif kind == "tool_result":
            result = read_tool_result(part.pop("content", ""), location, label, notices)
            call_id = optional_text(part.pop("tool_use_id", None), location, label)
            content.tool_results.append(Turn("tool", result, tool_call_id=call_id))
        else:
            of_type = f" (its type is {kind[:40]!r})" if isinstance(kind, str) else ""
            raise data_error(location, f"{label} has a part that is not text{of_type}")
        notices.add_unused_keys(part)
    content.text = "".join(texts)
    content.reasoning = "\n\n".join(filter(None, thoughts))
    return content


def read_text(value: Any, location: str, label: str, notices: RowNotices) -> str:
    """Parses content that may hold nothing but text."""
    content = read_content(value, location, label, notices)
    if content.reasoning or content.tool_calls or content.tool_results:
        raise data_error(location, f"{label} has a part that is not text")
    return content.text


def read_tool_result(value: Any, location: str, label: str, notices: RowNotices) -> str:
    """Returns a tool's result as text. It may be a text, a list of text parts, or any other JSON."""
    if isinstance(value, list) and value:
        parts = [_as_part(item) if isinstance(item, dict) else {} for item in value]
        if all(part.get("type") in _TEXT_TYPES for part in parts):
            return read_text(value, location, label, notices)
    if isinstance(value, dict | list):
        return json.dumps(plain_json(value, location, label), ensure_ascii=False)
    return text_of(value, location, label)


def _as_part(item: Any) -> dict[Any, Any]:
    if not isinstance(item, dict):
        return {}
    part = by_name(item.items())
    if is_blank(part.get("type")) and part.get("text") is None:
        return {}
    return part
