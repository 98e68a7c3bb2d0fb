"""Tells whether two files of different types hold the same rows, as when a script saves a table in several."""

from contextlib import suppress
from itertools import zip_longest
from typing import Any

from tunelet_api.reasons import JobError
from tunelet_data.readers.files import DataFile, read_rows
from tunelet_data.readers.values import Row, has_value, nested_cell, text_of


def have_same_rows(first: DataFile, second: DataFile) -> bool:
    """Compares the files up to their first difference. A file that cannot be read equals no other."""
    try:
        for one, other in zip_longest(read_rows(first), read_rows(second)):
            if one is None or other is None or _comparable_row(one) != _comparable_row(other):
                return False
    except JobError:
        return False
    return True


def _comparable_row(row: Row) -> dict[str, Any]:
    """Returns a row's values without what depends on the type of file, such as pandas' unnamed index column."""
    values = {name: _comparable(value) for name, value in row.values.items() if name and has_value(value)}
    return {name: value for name, value in values.items() if has_value(value)}


def _comparable(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(JobError):
            value = nested_cell(value, "", "")
    if isinstance(value, dict | list):
        return _without_blanks(value)
    text = text_of(value, "", "")
    return text.lower() if text.lower() in ("true", "false") else text


def _without_blanks(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_blanks(item) for key, item in value.items() if has_value(item)}
    if isinstance(value, list):
        return [_without_blanks(item) for item in value]
    return value
