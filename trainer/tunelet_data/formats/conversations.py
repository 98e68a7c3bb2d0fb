"""Reads data files as conversations, whatever the format of their rows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Data
from tunelet_data.formats.dialogue import UNUSED_COLUMN_HINTS
from tunelet_data.formats.fields import Column, RowFields, require_column
from tunelet_data.formats.notices import BoundedNotices
from tunelet_data.formats.registry import FORMATS, detect_format
from tunelet_data.formats.turns import BadRow, Conversation
from tunelet_data.formats.unsupported import UNSUPPORTED_COLUMNS
from tunelet_data.readers.files import DataFile, read_rows
from tunelet_data.readers.values import Row, column_key, data_error, text_of

# pandas writes 7.0 in a column that has had a missing value.
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(\.0*)?")


def read_conversations(
    files: Iterable[DataFile], data: Data, id_column: str | int | None = None
) -> Iterator[Conversation | BadRow]:
    """Yields a conversation for each row of the files, in order. `id_column` is `graphPrefix.idColumn`."""
    configured = {field: _normalize(column) for field, column in data.columns.plain().items()}
    if id_column is not None:
        id_column = _normalize(id_column)
    header = _has_header(configured, id_column)
    used = _used_columns(configured, id_column)
    notice_limit = BoundedNotices()

    for file in files:
        row = None
        never_seen = dict(configured)
        for row in read_rows(file, header=header, used=used):
            format_name = detect_format(row, configured) if data.format == "auto" else data.format
            row_format = FORMATS[format_name]
            fields = RowFields(row, row_format, data, configured)
            if id_column is not None:
                fields.accounted_for.add(id_column)
            conversation = row_format.to_conversation(fields)
            if id_column is not None:
                conversation = replace(conversation, graph_id=_graph_id(row, id_column))
            notices = notice_limit.notices(conversation.notices, fields.notices, fields.unused_columns())
            conversation = replace(conversation, notices=notices)
            never_seen = {field: column for field, column in never_seen.items() if column not in row.values}
            yield conversation
        if row is None:
            raise data_error(file.name, "the file has no rows")
        # One row may lack an optional column, but if a whole file lacks it, its name is probably misspelled.
        for field, column in never_seen.items():
            require_column(replace(row, location=file.name), column, f"data.columns.{field}")


def _normalize(column: str | int) -> Column:
    return column if isinstance(column, int) else column_key(column)


def _has_header(configured: Mapping[str, Column], id_column: Column | None) -> bool:
    """Returns False if the spec numbers its columns. Raises if it both names and numbers them."""
    is_number = [isinstance(column, int) for column in configured.values()]
    numbered = any(is_number)
    if numbered and not all(is_number):
        raise JobError(Reason.INVALID_SPEC, "data.columns mixes names and numbers")
    if id_column is not None and isinstance(id_column, int) != numbered:
        raise JobError(Reason.INVALID_SPEC, "graphPrefix.idColumn must be a number if, and only if, data.columns are")
    return not numbered


def _used_columns(configured: Mapping[str, Column], id_column: Column | None) -> set[Column]:
    """Returns every column whose value some format may look at."""
    used = {*configured.values(), *UNUSED_COLUMN_HINTS, *UNSUPPORTED_COLUMNS}
    for row_format in FORMATS.values():
        for columns in row_format.default_columns.values():
            used.update(columns)
    used.add("" if id_column is None else id_column)
    return used


def _graph_id(row: Row, column: Column) -> int:
    label = f"field {column!r}"
    text = text_of(require_column(row, column, "graphPrefix.idColumn"), row.location, label)
    number = _WHOLE_NUMBER.fullmatch(text.strip())
    if not number:
        raise data_error(row.location, f"{label} must be a whole number, not {text[:40]!r}")
    return int(number[1])
