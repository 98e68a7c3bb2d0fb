"""Parses an assistant's tool calls."""

import re
from typing import Any

from tunelet_data.formats.notices import RowNotices
from tunelet_data.formats.objects import as_list, as_object, take
from tunelet_data.formats.turns import ToolCall
from tunelet_data.readers.values import data_error, nested_value, optional_text, plain_json

_ARGUMENT_FIELDS = ("arguments", "args", "parameters", "input")
_OTHER_CALL_FIELDS = ("name", "id", "call_id", "type", "index")
_CALL_TAG = re.compile(r"</?tool_call>")


def read_tool_calls(value: Any, location: str, label: str, notices: RowNotices) -> list[ToolCall]:
    """Parses a call, a list of calls, or the JSON text of either."""
    return [read_tool_call(call, location, label, notices) for call in as_list(value, location, label)]


def read_tool_call(value: Any, location: str, label: str, notices: RowNotices) -> ToolCall:
    """Parses one call, whose name and arguments may be wrapped in `function`."""
    call = as_object(value, location, label, "name and arguments")
    wrapped = call.pop("function", None)
    function = as_object(wrapped, location, label, "name and arguments") if wrapped else call

    argument_field = next((field for field in _ARGUMENT_FIELDS if function.get(field) is not None), None)
    raw_arguments = function.pop(argument_field, None)
    if raw_arguments is None:
        unknown = [field for field, item in function.items() if item and field not in _OTHER_CALL_FIELDS]
        if unknown:
            raise data_error(location, f"{label} has a call with {unknown[0][:40]!r}, and no 'arguments'")
    arguments = nested_value(raw_arguments, location, f"{label}.arguments")
    if not isinstance(arguments, dict | None):
        raise data_error(location, f"{label}.arguments must be an object, or its JSON text")

    name = optional_text(function.get("name"), location, f"{label}.name")
    if not name:
        raise data_error(location, f"{label} has a call without a name")
    call_id = optional_text(take(call, "call_id", "id"), location, f"{label}.id")
    for rest in (call, function):
        notices.add_unused_keys({key: item for key, item in rest.items() if key not in _OTHER_CALL_FIELDS})
    return ToolCall(name, plain_json(arguments or {}, location, f"{label}.arguments"), call_id)


def read_call_message(content: Any, location: str, label: str, notices: RowNotices) -> tuple[str, list[ToolCall]]:
    """Parses the content of a message whose role says that it holds calls. Returns its reasoning, and the calls.

    As LLaMA-Factory allows, a `<think>` block may come first, and each call may stand in `<tool_call>` tags.
    """
    if not isinstance(content, str):
        return "", read_tool_calls(content, location, label, notices)
    reasoning = ""
    text = content.strip()
    if text.startswith("<think>") and "</think>" in text:
        reasoning, _, text = text.removeprefix("<think>").partition("</think>")
    pieces = _CALL_TAG.split(text) if text.lstrip().startswith("<tool_call>") else [text]
    calls = []
    for piece in pieces:
        calls += read_tool_calls(piece, location, label, notices)
    return reasoning.strip(), calls
