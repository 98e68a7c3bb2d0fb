"""Parses lists of messages and tools, in the spellings of OpenAI, Anthropic, ShareGPT and the other trainers."""

from dataclasses import dataclass, replace
from typing import Any

from tunelet_data.formats.content import Content, read_content, read_text, read_tool_result
from tunelet_data.formats.loss_flags import refuse_character_ranges, refuse_partly_masked, take_loss_flag
from tunelet_data.formats.notices import RowNotices
from tunelet_data.formats.objects import as_list, as_object, take
from tunelet_data.formats.tool_calls import read_call_message, read_tool_calls
from tunelet_data.formats.turns import REASONING_FIELDS, Turn
from tunelet_data.readers.values import (
    column_key,
    data_error,
    is_blank,
    nested_cell,
    optional_text,
    plain_json,
    text_of,
)

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_CALL_SPEAKERS = ("function_call", "tool_call")
"""The roles of messages that have calls where the content would be."""


@dataclass(frozen=True)
class _Message:
    """A message, which some formats make only a piece of an assistant's turn."""

    turn: Turn
    label: str
    loss_flag: bool | None = None
    continues_turn: bool = False
    """Whether it belongs to the assistant's message before it, if there is one."""


def read_turns(value: Any, location: str, label: str, notices: RowNotices | None = None) -> list[Turn]:
    """Parses a list of messages, or its text, from the column `label`. What is not used is added to `notices`."""
    notices = notices or RowNotices()
    items = nested_cell(value, location, f"field {label!r}")
    if not isinstance(items, list) or not items:
        raise data_error(location, f"field {label!r} must be one list of messages, not empty")

    groups: list[list[_Message]] = []
    follows_reasoning = False
    for index, item in enumerate(items):
        item_label = f"{label}[{index}]"
        source = as_object(item, location, item_label, "role and content")
        is_reasoning = source.get("role") is None and source.get("type") == "reasoning"
        for message in _messages(_from_responses_item(source), location, item_label, notices):
            has_open_turn = bool(groups) and groups[-1][-1].turn.role == message.turn.role == "assistant"
            if has_open_turn and (message.continues_turn or follows_reasoning):
                groups[-1].append(message)
            else:
                groups.append([message])
        follows_reasoning = is_reasoning
    return [_turn(group, location, notices) for group in groups]


def read_tools(value: Any, location: str, label: str) -> tuple[dict[str, Any], ...]:
    """Parses tool schemas into the form that a server receives, in which a bare function is wrapped."""
    tools = plain_json(as_list(nested_cell(value, location, label), location, label), location, label)
    if not all(isinstance(tool, dict) for tool in tools):
        raise data_error(location, f"{label} must be a list of objects that describe a tool each")
    return tuple(tool if "function" in tool else _wrapped(tool) for tool in tools)


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    if "parameters" not in function:  # Templates do not know Anthropic's name for them.
        function = {"parameters" if key == "input_schema" else key: item for key, item in function.items()}
    return {"type": "function", "function": function}


def _from_responses_item(item: dict[Any, Any]) -> dict[Any, Any]:
    """Returns an item of OpenAI's Responses API as a message. Anything else is returned as it is."""
    kind = item.get("type")
    if kind == "message":
        del item["type"]
    if item.get("role") is not None or "from" in item:
        return item
    if kind == "function_call":
        call = {key: item.pop(key) for key in ("type", "name", "arguments", "call_id") if key in item}
        return item | {"role": "tool_call", "content": call}
    if kind == "function_call_output":
        result = {"role": "tool", "content": item.pop("output", None), "tool_call_id": item.pop("call_id", None)}
        return item | result | {"type": None}
    if kind == "reasoning":
        parts = take(item, "content", "summary") or ""
        return item | {"role": "assistant", "content": parts, "type": None}
    return item


def _messages(source: dict[Any, Any], location: str, label: str, notices: RowNotices) -> list[_Message]:
    """Parses one message. It becomes several if it holds the results of tools."""
    is_sharegpt = source.get("role") is None and "from" in source
    role_field = "from" if is_sharegpt else "role"
    content_field = "value" if is_sharegpt else "content"
    content_label = f"{label}.{content_field}"

    speaker = column_key(text_of(source.pop(role_field, None), location, f"{label}.{role_field}")).replace("-", "_")
    if speaker not in _ROLES:
        raise data_error(location, f"{label}.{role_field} is {speaker[:40]!r}, not one of {', '.join(_ROLES)}")
    role = _ROLES[speaker]
    loss_flag = take_loss_flag(source, location, label)
    value = source.pop(content_field, None)

    calls_field = "function_call" if is_blank(source.get("tool_calls")) else "tool_calls"
    tool_calls = read_tool_calls(source.pop(calls_field, None), location, f"{label}.{calls_field}", notices)
    reasoning = _take_reasoning(source, location, label, notices)
    if speaker in _CALL_SPEAKERS:
        content = Content()
        content.reasoning, content.tool_calls = read_call_message(value, location, content_label, notices)
        tool_calls = content.tool_calls or tool_calls
    elif is_blank(value) and (tool_calls or reasoning):
        content = Content()
    elif role == "tool":
        content = Content(read_tool_result(value, location, content_label, notices))
    else:
        content = read_content(value, location, content_label, notices)
        tool_calls = tool_calls or content.tool_calls
    if content.tool_calls and content.tool_calls != tool_calls:
        raise data_error(location, f"{label} has other calls in {content_field} than in {calls_field}")
    if reasoning and content.reasoning and reasoning != content.reasoning:
        raise data_error(location, f"{label} has other reasoning in {content_field} than beside it")
    reasoning = reasoning or content.reasoning
    if role != "assistant" and (tool_calls or reasoning):
        raise data_error(location, f"{label} has tool calls or reasoning, which only the assistant can have")
    if role != "user" and content.tool_results:
        raise data_error(location, f"{content_label} has a tool's result, which only the user's parts can hold")

    turn = Turn(role, content.text, reasoning=reasoning, tool_calls=tuple(tool_calls))
    if role == "tool":
        tool_name = optional_text(source.pop("name", None), location, f"{label}.name")
        tool_call_id = optional_text(source.pop("tool_call_id", None), location, f"{label}.tool_call_id")
        turn = replace(turn, tool_name=tool_name, tool_call_id=tool_call_id)
    if role == "assistant":
        loss_flag = _flag_of_parts(loss_flag, content, location, content_label, notices)
        if loss_flag is not False:
            refuse_character_ranges(source, location, label, notices)
    notices.add_unused_keys(source)

    messages = [_Message(result, content_label) for result in content.tool_results]
    if content.text or not messages:
        messages.append(_Message(turn, content_label, loss_flag, continues_turn=speaker == "tool_call"))
    return messages


def _take_reasoning(source: dict[Any, Any], location: str, label: str, notices: RowNotices) -> str:
    """Removes and returns a message's reasoning. A second field with another text is left to be named as unused."""
    reasoning = ""
    for field in REASONING_FIELDS:
        value = source.get(field)
        if not value or is_blank(value) or value == reasoning:
            source.pop(field, None)
        elif not reasoning:
            reasoning = read_text(source.pop(field), location, f"{label}.{field}", notices)
    return reasoning


def _flag_of_parts(
    of_message: bool | None, content: Content, location: str, label: str, notices: RowNotices
) -> bool | None:
    """Returns a message's loss flag, which its parts override if they agree."""
    if content.loss_flags <= {None}:
        return of_message
    flags = {of_message is not False if flag is None else flag for flag in content.loss_flags}
    if len(flags) > 1:
        refuse_partly_masked(location, label, notices)
        return of_message
    return flags.pop()


def _turn(messages: list[_Message], location: str, notices: RowNotices) -> Turn:
    """Joins the messages of one turn, and decides whether it is in the loss."""
    first = messages[0]
    if first.turn.role != "assistant":
        if first.loss_flag:
            notices.add("Only the assistant's turns follow their loss flags; data.lossOn: all trains the others")
        return first.turn

    flags = {message.loss_flag for message in messages} - {None}
    if len(flags) > 1:
        refuse_partly_masked(location, messages[-1].label, notices)
    pieces = [message.turn for message in messages]
    turn = Turn(
        "assistant",
        "".join(piece.content for piece in pieces),
        has_loss=False not in flags,
        reasoning="\n\n".join(piece.reasoning for piece in pieces if piece.reasoning),
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
    )
    if not turn.has_loss:
        notices.has_masked_turn = True
    elif not (turn.content.strip() or turn.tool_calls or turn.reasoning):
        raise data_error(location, f"{first.label} is empty")
    return turn
