"""Reads data files as conversations, whatever the format of their rows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Data
from tunelet_api.spec.objective import ObjectiveType
from tunelet_data.formats import preference
from tunelet_data.formats.dialogue import UNUSED_COLUMN_HINTS
from tunelet_data.formats.fields import Column, RowFields, RowFormat, require_column
from tunelet_data.formats.notices import BoundedNotices
from tunelet_data.formats.registry import FORMATS, detect_format
from tunelet_data.formats.turns import BadRow, Conversation
from tunelet_data.formats.unsupported import CHOSEN_COLUMNS, REJECTED_COLUMNS, UNSUPPORTED_COLUMNS
from tunelet_data.readers.columns import WantedColumns
from tunelet_data.readers.files import DataFile, rows_or_errors
from tunelet_data.readers.values import ClassName, Row, column_key, data_error, text_of

# pandas writes 7.0 in a column that has had a missing value.
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(\.0*)?")


def read_conversations(
    files: Iterable[DataFile],
    data: Data,
    id_column: str | int | None = None,
    resumes: bool = False,
    objective: ObjectiveType = "sft",
) -> Iterator[Conversation | BadRow]:
    """Yields a conversation for each row of the files, in order. `id_column` is `graphPrefix.idColumn`.

    A bad row raises its error or, with `data.onBadRow: skip`, is yielded as a `BadRow`. A bad file always raises.

    `resumes` says that a run has trained on these files. Release 0.1.0 ignored some columns and flags for which a row
    is now refused, and such a run must still be able to finish.
    """
    converter = _Converter(data, id_column, resumes and data.on_bad_row != "skip", objective)
    has_rows = False
    empty_shard = None
    for file in files:
        is_empty = True
        for result in converter.convert_file(file):
            is_empty = False
            if isinstance(result, Conversation):
                yield result
            elif data.on_bad_row == "skip":
                yield BadRow(result)
            else:
                raise result
        if not is_empty:
            has_rows = True
        elif file.is_shard:
            empty_shard = file
        else:
            raise data_error(file.name, "the file has no rows")
    if empty_shard and not has_rows:
        raise data_error(empty_shard.name, "the file has no rows")


class _Converter:
    """Converts the rows of one file after another, by the same settings."""

    def __init__(self, data: Data, id_column: str | int | None, resumes: bool, objective: ObjectiveType) -> None:
        self._data = data
        self._objective = objective
        self._resumes = resumes
        self._configured = {field: _normalize(column) for field, column in data.columns.plain().items()}
        self._id_column = None if id_column is None else _normalize(id_column)
        preference_columns = () if objective == "sft" else (*CHOSEN_COLUMNS, *REJECTED_COLUMNS)
        self._columns = WantedColumns(
            header=_has_header(self._configured, self._id_column),
            used=_used_columns(self._configured, self._id_column) | set(preference_columns),
            main=_main_columns(self._configured) | set(preference_columns).intersection(CHOSEN_COLUMNS),
        )
        self._notices = BoundedNotices()

    def convert_file(self, file: DataFile) -> Iterator[Conversation | JobError]:
        """Yields each row's conversation or error."""
        last_row = None
        never_seen = dict(self._configured)
        for row in rows_or_errors(file, self._columns):
            if isinstance(row, JobError):
                yield row
                continue
            last_row = row
            never_seen = {field: column for field, column in never_seen.items() if column not in row.values}
            try:
                conversation = self._convert(row)
            except JobError as error:
                yield error
            else:
                yield conversation
        if last_row is None:
            return
        # One row may lack an optional column, but if a whole file lacks it, its name is probably misspelled.
        for field, column in never_seen.items():
            require_column(replace(last_row, location=file.name), column, f"data.columns.{field}")

    def _format_of(self, row: Row) -> RowFormat:
        name = self._data.format
        if self._objective != "sft" and preference.is_pair(row, self._configured, self._objective):
            return preference.pair_format(row, name, self._configured)
        row_format = FORMATS[detect_format(row, self._configured) if name == "auto" else name]
        return preference.labelled(row_format) if self._objective == "kto" else row_format

    def _convert(self, row: Row) -> Conversation:
        row_format = self._format_of(row)
        fields = RowFields(row, row_format, self._data, self._configured, self._resumes)
        if self._id_column is not None:
            fields.accounted_for.add(self._id_column)
        conversation = row_format.to_conversation(fields)
        if self._id_column is not None:
            conversation = replace(conversation, graph_id=_graph_id(row, self._id_column))
        others = [*map(self._notices.of_file, row.notices), *conversation.notices]
        notices = self._notices.notices(others, fields.notices, fields.unused_columns())
        return replace(conversation, notices=notices) if notices else conversation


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
    if id_column is not None:
        used.add(id_column)
    return used


def _main_columns(configured: Mapping[str, Column]) -> set[Column]:
    """Returns the columns of which every usable row has at least one."""
    main = set(configured.values())
    for row_format in FORMATS.values():
        for field in ("prompt", "completion", "messages", "text"):
            main.update(row_format.default_columns.get(field, ()))
    return main


def _graph_id(row: Row, column: Column) -> int:
    label = f"field {column!r}"
    value = require_column(row, column, "graphPrefix.idColumn")
    if isinstance(value, ClassName):
        return value.number
    text = text_of(value, row.location, label)
    number = _WHOLE_NUMBER.fullmatch(text.strip())
    if not number:
        raise data_error(row.location, f"{label} must be a whole number, not {text[:40]!r}")
    return int(number[1])
