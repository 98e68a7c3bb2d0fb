"""Turns a row of any format into the one shape that is tokenized: a conversation."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Data
from tunelet_trainer.data.rows import (
    SURROGATE,
    DataFile,
    Repeated,
    Row,
    TypedFloat,
    column_key,
    invalid,
    parse_json,
    read_rows,
)

_ROLES = ("system", "developer", "user", "assistant")
# Training without these would teach something else than the row says, so a row that has one is refused.
_UNSUPPORTED = ("tools", "functions", "tool_calls", "function_call", "reasoning", "reasoning_content", "thinking")


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    trained: bool = False


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    place: str
    graph_id: int | None = None


def read_conversations(
    files: Iterable[DataFile], data: Data, id_column: str | int | None = None
) -> Iterator[Conversation]:
    numbered = {isinstance(column, int) for column in data.columns.plain().values()}
    if len(numbered) > 1:
        raise JobError(Reason.INVALID_SPEC, "data.columns mixes names and numbers")
    if id_column is not None and isinstance(id_column, int) != (numbered == {True}):
        raise JobError(Reason.INVALID_SPEC, "graphPrefix.idColumn must be a number if, and only if, data.columns are")
    for file in files:
        row = None
        for row in read_rows(file, header=numbered != {True}):
            yield Conversation(_turns(row, data), row.place, None if id_column is None else _graph_id(row, id_column))
        if row is None:
            raise invalid(file.name, "the file has no rows")


def _turns(row: Row, data: Data) -> list[Turn]:
    turns = _FORMATS[_format(row, data)](row, data)
    if turns[0].role not in ("system", "developer"):
        own = row.values.get("system") if data.columns.system is None else _value(row, data, "system")
        text = "" if own is None else _text(own, row.place, _label(data, "system"))
        if system := text if text.strip() else data.system_prompt:
            turns.insert(0, Turn("system", system))
    return turns


def _graph_id(row: Row, column: str | int) -> int:
    key = column if isinstance(column, int) else column_key(column)
    text = _text(_field(row, key, "graphPrefix.idColumn"), row.place, f"field {key!r}")
    # pandas writes 7.0 once a column has had a gap.
    if not (number := re.fullmatch(r"(-?[0-9]{1,18})(\.0*)?", text.strip())):
        raise invalid(row.place, f"field {key!r} must be a whole number, not {text[:40]!r}")
    return int(number[1])


def _format(row: Row, data: Data) -> str:
    if data.format != "auto":
        return data.format
    if data.columns.messages is not None:
        return "messages"
    if data.columns.prompt is not None or data.columns.completion is not None:
        return "promptCompletion"
    # An export of mixed rows gives each row all columns, the unused ones empty.
    is_chat = row.values.get("messages") or ("messages" in row.values and "completion" not in row.values)
    return "messages" if is_chat else "promptCompletion"


def _key(data: Data, role: str) -> str | int:
    column: str | int | None = getattr(data.columns, role)
    return column if isinstance(column, int) else column_key(column or role)


def _label(data: Data, role: str) -> str:
    return f"field {_key(data, role)!r}"


def _value(row: Row, data: Data, role: str) -> Any:
    return _field(row, _key(data, role), f"data.columns.{role}")


def _field(row: Row, key: str | int, setting: str) -> Any:
    if key not in row.values:
        found = ", ".join(repr(name)[:40] for name in list(row.values)[:12]) or "none"
        raise invalid(row.place, f"no field {key!r} (it has {found}); {setting} names the one to use")
    return row.values[key]


def _text(value: Any, place: str, label: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and SURROGATE.search(value):
            raise invalid(place, f"{label} holds half of a Unicode surrogate pair")
        return value
    if isinstance(value, TypedFloat):
        return value.text
    if isinstance(value, int):
        return str(value).lower()  # JSON spells booleans in lower case.
    if isinstance(value, Repeated):
        raise invalid(place, f"{label} occurs twice")
    kind = {type(None): "null", list: "a list", dict: "an object"}.get(type(value), repr(value))
    raise invalid(place, f"{label} must be text, not {kind}")


def _prompt_completion(row: Row, data: Data) -> list[Turn]:
    turns = []
    for field, role in (("prompt", "user"), ("completion", "assistant")):
        text = _text(_value(row, data, field), row.place, _label(data, field))
        if not text.strip():
            raise invalid(row.place, f"{_label(data, field)} is empty")
        turns.append(Turn(role, text, trained=role == "assistant"))
    return turns


def _messages(row: Row, data: Data) -> list[Turn]:
    _refuse_unsupported(row.values, row.place, "the row")
    messages = _value(row, data, "messages")
    if isinstance(messages, str):
        messages = parse_json(messages, f"{row.place}, {_label(data, 'messages')}")
    if not isinstance(messages, list) or not messages:
        raise invalid(row.place, f"{_label(data, 'messages')} must be one list of messages, not empty")
    name = _key(data, "messages")
    return [_turn(message, row.place, f"{name}[{index}]") for index, message in enumerate(messages)]


def _refuse_unsupported(values: dict[Any, Any], place: str, label: str) -> None:
    for field in _UNSUPPORTED:
        if values.get(field):
            raise invalid(place, f"{label} has {field!r}; tool use and reasoning fields are not supported")


def _turn(message: Any, place: str, label: str) -> Turn:
    if not isinstance(message, dict):
        raise invalid(place, f"{label} must be an object with role and content")
    _refuse_unsupported(message, place, label)
    role = column_key(_text(message.get("role"), place, f"{label}.role"))
    if role not in _ROLES:
        raise invalid(place, f"{label}.role is {role[:40]!r}, not one of {', '.join(_ROLES)}")
    weight = message.get("weight")
    if weight not in (None, 0, 1):
        raise invalid(place, f"{label}.weight must be 0 or 1")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise invalid(place, f"{label}.content has a part that is not text")
        text = "".join(_text(part.get("text"), place, f"{label}.content") for part in content)
    else:
        text = _text(content, place, f"{label}.content")
    trained = role == "assistant" and weight != 0
    if trained and not text.strip():
        raise invalid(place, f"{label}.content is empty")
    return Turn(role, text, trained)


_FORMATS: dict[str, Callable[[Row, Data], list[Turn]]] = {
    "messages": _messages,
    "promptCompletion": _prompt_completion,
}
