"""Reads the objects inside a row: messages, content parts and tool calls.

A key is removed from its object when it is read, so that what is left over can be named in a notice.
"""

from typing import Any

from tunelet_data.readers.values import by_name, data_error, has_value, nested_value


def as_object(value: Any, location: str, label: str, expected_fields: str) -> dict[Any, Any]:
    """Returns a copy of an object, or of its JSON text, keyed by `column_key`."""
    value = _parse_if_json_object(value, location, label)
    if not isinstance(value, dict):
        raise data_error(location, f"{label} must be an object with {expected_fields}")
    return by_name(value.items())


def as_list(value: Any, location: str, label: str) -> list[Any]:
    """Returns the items of a value that may be a list, a single item or blank."""
    items = nested_value(value, location, label)
    if not items:
        return []
    if not isinstance(items, list):
        items = [items]
    return [_parse_if_json_object(item, location, label) for item in items]


def take(source: dict[Any, Any], *keys: str) -> Any:
    """Removes and returns the value of the first of `keys` that has one, or else the first key's blank."""
    key = next((key for key in keys if has_value(source.get(key))), keys[0])
    return source.pop(key, None)


def _parse_if_json_object(value: Any, location: str, label: str) -> Any:
    if isinstance(value, str) and value.startswith("{"):
        return nested_value(value, location, label)
    return value
