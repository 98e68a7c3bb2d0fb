"""The interface of a dataset format, and its view of a row.

A field is what a value means ("prompt"), and a column is where the row keeps it ("instruction"). `data.columns` maps
fields to columns, and each format has defaults for the rest.
"""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tunelet_api.spec import Data
from tunelet_data.formats.notices import RowNotices
from tunelet_data.formats.turns import Conversation
from tunelet_data.readers.values import Row, data_error, has_value, optional_text, text_of

Column = str | int
"""A column's `column_key` or, in a table without a header, its number."""


@dataclass(frozen=True)
class RowFormat:
    """A dataset format: where its rows keep each field, and how they become a conversation."""

    default_columns: Mapping[str, tuple[str, ...]]
    """For each field, the columns to try where `data.columns` names none."""
    to_conversation: Callable[["RowFields"], Conversation]


class RowFields:
    """A row's values, looked up by field. It records which columns were read, so that the others get a notice."""

    def __init__(
        self, row: Row, row_format: RowFormat, data: Data, configured: Mapping[str, Column], resumes: bool = False
    ) -> None:
        self.row = row
        self.location = row.location
        self.data = data
        self.configured = configured
        """The column of each field that `data.columns` names."""
        self.notices = RowNotices(resumes)
        self.accounted_for: set[Column] = set()
        """The columns that were read, or that have a notice of their own."""
        self._default_columns = row_format.default_columns

    def column(self, field: str) -> Column:
        """Returns the field's column, or "" if it has none. Of several defaults, the first with a value wins."""
        if field in self.configured:
            return self.configured[field]
        defaults = self._default_columns.get(field, ("",))
        if len(defaults) == 1:
            return defaults[0]
        present = [name for name in defaults if name in self.row.values and name not in self.configured.values()]
        non_empty = [name for name in present if has_value(self.row.values[name])]
        return (non_empty or present or defaults)[0]

    def label(self, field: str) -> str:
        """Returns how messages name the field's column."""
        return f"field {self.column(field)!r}"

    def required(self, field: str) -> Any:
        """Returns the field's value, and raises if the row lacks its column."""
        column = self.column(field)
        self.accounted_for.add(column)
        return require_column(self.row, column, f"data.columns.{field}")

    def optional(self, field: str) -> Any:
        """Returns the field's value or None. A default column that `data.columns` assigns elsewhere is not used."""
        column = self.column(field)
        if field not in self.configured and (not column or column in self.configured.values()):
            return None
        self.accounted_for.add(column)
        return self.row.values.get(column)

    def required_text(self, field: str) -> str:
        """Returns the field's text, and raises if it is missing or empty."""
        text = text_of(self.required(field), self.location, self.label(field))
        if not text.strip():
            raise data_error(self.location, f"{self.label(field)} is empty")
        return text

    def optional_text(self, field: str) -> str:
        """Returns the field's text, or "" if it is missing or blank."""
        return optional_text(self.optional(field), self.location, self.label(field))

    def is_unused(self, column: Column) -> bool:
        """Returns whether the row has a value in this column that nothing has read so far."""
        return column not in self.accounted_for and has_value(self.row.values.get(column))

    def unused_columns(self) -> list[Column]:
        """Returns the columns with a value that nothing has read so far."""
        return [column for column in self.row.values if self.is_unused(column)]


def require_column(row: Row, column: Column, setting: str) -> Any:
    """Returns a column's value. If the row lacks it, the error points to the spec field `setting`."""
    if column in row.values:
        return row.values[column]
    found = ", ".join(reprlib.repr(name) for name in list(row.values)[:12]) or "none"
    problem = f"no field {column!r} (it has {found}); "
    wrapper = next((name for name, value in row.values.items() if _holds_rows(value)), None)
    if wrapper is not None:
        problem += f"if the rows are the items of {reprlib.repr(wrapper)}, save that array alone; otherwise "
    problem += f"{setting} names the one to use"
    if isinstance(column, str):
        problem += ", or gives its number in a table without a header"
    raise data_error(row.location, problem)


def _holds_rows(value: Any) -> bool:
    """Returns whether a value is a list of objects other than messages."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    return value[0].keys().isdisjoint(("role", "from"))
