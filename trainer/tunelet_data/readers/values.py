"""Data rows and their values, kept as the user wrote them, whatever type of file they came from.

For error messages, `location` names a row ("train.jsonl, line 3") and `label` a value in it ("messages[0].role").
"""

import ast
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tunelet_api.reasons import JobError, Reason

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_DEPTH = 100
SURROGATE = re.compile("[\ud800-\udfff]")

_TOO_DEEP = f"nested too deeply; the limit is {MAX_DEPTH} levels"
_TYPE_NAMES = {type(None): "null", list: "a list", dict: "an object", bytes: "bytes that are not UTF-8"}
_FLAGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
_PYTHON_LITERAL = re.compile(r"\s*[\[{][\s\[{(]*'")
_MAX_LITERAL_CHARACTERS = 2**20  # Python's parser needs up to 500 bytes for each.


class FileNotice(NamedTuple):
    """A doubt about how a file was read. Of those with the same `message`, the user sees the first."""

    message: str
    """It is the same for every file and row."""
    location: str


@dataclass(frozen=True)
class Row:
    """One row of a data file."""

    values: dict[Any, Any]
    """Keyed by `column_key` or, in a table without a header, by column number."""
    location: str
    notices: tuple[FileNotice, ...] = ()


Rows = Iterator[Row | JobError]
"""What a reader yields: each row or, if it can go on after a bad one, that row's error."""


class TypedFloat(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 is not trained as 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class ClassName(str):
    """The name of a class, in a column that stores its number."""

    number: int


class Unusable:
    """The placeholder for a value that cannot be read. It is an error only if its column is used."""

    def __init__(self, problem: str) -> None:
        self.problem = problem


class Repeated(Unusable):
    """The placeholder for a column that a row has twice."""

    def __init__(self) -> None:
        super().__init__("occurs twice")


class Unread(Unusable):
    """The placeholder for a column that was not loaded. It may or may not have a value."""

    def __init__(self) -> None:
        super().__init__("was not loaded")

    def __bool__(self) -> bool:
        return False


def data_error(location: str, problem: str) -> JobError:
    """Returns the `DataInvalid` error for a problem in a file or a row."""
    return JobError(Reason.DATA_INVALID, f"{location}: {problem}")


def too_long_error(location: str) -> JobError:
    """Returns the error for a row that exceeds `MAX_ROW_CHARACTERS`."""
    return data_error(location, f"longer than the limit of {MAX_ROW_CHARACTERS:,} characters")


def listed(names: Sequence[str | int], limit: int = 12) -> str:
    """Returns the first of the names as text for a message, and how many more there are."""
    shown = [_shortened(repr(name)) if name != "" else "one without a name" for name in names[:limit]]
    if len(names) > limit:
        shown.append(f"and {len(names) - limit} more")
    return ", ".join(shown)


def _shortened(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:20]}...{text[-37:]}"


def column_key(name: str) -> str:
    """Normalizes a column's name, whose case and surrounding spaces do not matter."""
    return name.strip().casefold()


def _dict_marking_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    for name, value in pairs:
        values[name] = Repeated() if name in values else value
    return values


def by_name(pairs: Iterable[tuple[str, Any]]) -> dict[Any, Any]:
    """Keys a row's or a message's fields by `column_key`. Nested keys, such as a tool's arguments, keep their case."""
    return _dict_marking_repeats((column_key(name), value) for name, value in pairs)


DECODER = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=_dict_marking_repeats)


@contextmanager
def decoder_limits(location: str) -> Iterator[None]:
    """Reports the limits of Python's JSON decoder as data errors, and leaves syntax errors to the caller."""
    try:
        yield
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise data_error(location, _TOO_DEEP) from None
    except ValueError:
        raise data_error(location, "a number has too many digits") from None


def check_depth(value: Any, location: str) -> None:
    """Raises if lists and objects are nested more than `MAX_DEPTH` levels deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise data_error(location, _TOO_DEEP)


def parse_json(text: str, location: str, hint: str = "") -> Any:
    """Parses one JSON value. `hint` is appended to the message of a syntax error."""
    try:
        with decoder_limits(location):
            value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        problem = f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno}){hint}"
        raise data_error(location, problem) from None
    check_depth(value, location)
    return value


def is_blank(value: Any) -> bool:
    """Returns whether a value is absent, null, false or empty, or the NaN that pandas writes for a missing value."""
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is False or value in ([], {})


def has_value(value: Any) -> bool:
    """Returns whether a value is not blank. Here `false` counts, as it does where a text is expected."""
    return value is False or not is_blank(value)


def flag_of(value: Any) -> bool | None:
    """Returns the truth value of a boolean, of 0 or 1, or of their text. Returns None for anything else."""
    if isinstance(value, str):
        return _FLAGS.get(column_key(value))
    if isinstance(value, int | float) and value in (0, 1):
        return bool(value)
    return None


def nested_cell(value: Any, location: str, label: str) -> Any:
    """Returns `nested_value` of a column, whose text may also be a Python literal, as pandas writes lists to CSV."""
    if not isinstance(value, str) or not _PYTHON_LITERAL.match(value):
        return nested_value(value, location, label)
    problem = f"{label} is not JSON, and cannot be read as a Python literal; write it with json.dumps"
    if len(value) > _MAX_LITERAL_CHARACTERS:
        raise data_error(location, problem)
    try:
        as_json = json.dumps(ast.literal_eval(value.strip()))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise data_error(location, problem) from None
    return parse_json(as_json, f"{location}, {label}")


def nested_value(value: Any, location: str, label: str) -> Any:
    """Returns a list or an object, or None if blank. Text is parsed: CSV, and many JSON files, store these as text."""
    if isinstance(value, Unusable):
        raise data_error(location, f"{label} {value.problem}")
    if is_blank(value):
        return None
    if isinstance(value, str):
        return parse_json(value, f"{location}, {label}")
    return value


def text_of(value: Any, location: str, label: str) -> str:
    """Returns a string, a number or a boolean as the text that the user wrote. Raises for any other value."""
    if isinstance(value, str):
        if not value.isascii() and SURROGATE.search(value):
            raise data_error(location, f"{label} holds half of a Unicode surrogate pair")
        return value
    if isinstance(value, TypedFloat):
        return value.text
    if isinstance(value, int):
        return str(value).lower()  # JSON spells booleans in lower case.
    if isinstance(value, Unusable):
        raise data_error(location, f"{label} {value.problem}")
    found = _TYPE_NAMES.get(type(value), repr(value)[:40])
    raise data_error(location, f"{label} must be text, not {found}")


def optional_text(value: Any, location: str, label: str) -> str:
    """Returns `text_of` the value, or "" if it is blank."""
    return "" if is_blank(value) else text_of(value, location, label)


def plain_json(value: Any, location: str, label: str) -> Any:
    """Returns the value as `json.loads` would have, for a chat template to print."""
    if isinstance(value, dict):
        return {
            text_of(key, location, label): plain_json(item, location, f"{label}.{key}") for key, item in value.items()
        }
    if isinstance(value, list):
        return [plain_json(item, location, label) for item in value]
    if isinstance(value, float):
        return float(value)
    if value is None or isinstance(value, int):
        return value
    return text_of(value, location, label)
