"""Reads Arrow files, as `save_to_disk` writes them, and converts Arrow's values to those that JSON would have."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from tunelet_api.reasons import JobError
from tunelet_data.readers.columns import WantedColumns
from tunelet_data.readers.values import (
    MAX_ROW_CHARACTERS,
    ClassName,
    Row,
    Rows,
    Unread,
    Unusable,
    by_name,
    check_depth,
    column_key,
    data_error,
    parse_json,
    too_long_error,
)

BATCH_ROWS = 64
ARROW_ERRORS = (pa.ArrowException, OSError, KeyError, ValueError, OverflowError, MemoryError)
"""What pyarrow raises for a damaged file, in which a length may be any number."""

_FILE_MAGIC = b"ARROW1"
_UNREAD = Unread()


def arrow_rows(stream: Any, file_name: str, columns: WantedColumns) -> Rows:
    """Yields each row of a file in Arrow's streaming format or its file format."""
    try:
        schema, batches = _open(stream)
        converter = BatchConverter(schema, file_name, columns)
        for batch in batches:
            batch.validate(full=True)  # Arrow trusts the offsets in a file, and would read outside its memory.
            wanted = batch.select([index for index, name in enumerate(schema.names) if name in converter.wanted])
            for start in range(0, len(batch), BATCH_ROWS):
                yield from converter.rows(wanted.slice(start, BATCH_ROWS))
    except ARROW_ERRORS as error:
        raise data_error(file_name, f"not a readable Arrow file ({error})") from None


def _open(stream: Any) -> tuple[Any, Iterator[Any]]:
    is_file_format = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    stream.seek(0)
    if is_file_format:
        file = pa.ipc.open_file(stream)
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    reader = pa.ipc.open_stream(stream)
    return reader.schema, iter(reader)


class BatchConverter:
    """Converts the record batches of one file, in order, to rows."""

    def __init__(self, schema: Any, file_name: str, columns: WantedColumns) -> None:
        self._names = schema.names
        self._file_name = file_name
        self._header = columns.header
        self._class_names = _class_names(schema)
        self._json_types = {field.name: field.type for field in schema if _has_json(field.type)}
        self._rows_read = 0
        keys: list[str | int] = [column_key(name) if columns.header else n for n, name in enumerate(self._names)]
        self.wanted = [name for name, key in zip(self._names, keys, strict=True) if columns.is_used(key)]
        """The columns to load. The others may be large, or hold types that Python lacks."""

    def rows(self, batch: Any) -> Rows:
        """Yields the rows of a batch that has the `wanted` columns."""
        first = self._rows_read + 1
        locations = [f"{self._file_name}, row {number}" for number in range(first, first + len(batch))]
        self._rows_read += len(batch)
        _check_row_sizes(batch, locations)
        columns = dict(zip(batch.schema.names, map(_python_values, batch.columns), strict=True))
        for offset, location in enumerate(locations):
            loaded = {name: column[offset] for name, column in columns.items()}
            try:
                row = self._row(loaded, location)
            except JobError as error:
                yield error
            else:
                yield row

    def _row(self, loaded: dict[str, Any], location: str) -> Row:
        check_depth(loaded, location)
        values = [self._value(name, loaded[name], location) if name in loaded else _UNREAD for name in self._names]
        return Row(
            by_name(zip(self._names, values, strict=True)) if self._header else dict(enumerate(values)), location
        )

    def _value(self, name: str, value: Any, location: str) -> Any:
        if value is None:
            return None
        if name in self._class_names:
            return _class_name(int(value), self._class_names[name])
        value = _without_nulls(value)
        if name in self._json_types:
            return _with_json_parsed(value, self._json_types[name], f"{location}, field {name!r}")
        return value


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the names of each `ClassLabel` column's classes, which Hugging Face's datasets keeps in the metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}
    if not isinstance(features, dict):
        return {}
    class_names = {}
    for field in schema:
        feature = features.get(field.name)
        # pyarrow keeps the metadata of a column that has been replaced by the names.
        if not isinstance(feature, dict) or not pa.types.is_integer(field.type):
            continue
        if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
            class_names[field.name] = [str(name) for name in feature["names"]]
    return class_names


def _class_name(number: int, names: list[str]) -> ClassName | Unusable:
    if not 0 <= number < len(names):  # -1 marks a row without a label.
        return Unusable(f"is {number}, which is none of its {len(names)} classes")
    name = ClassName(names[number])
    name.number = number
    return name


def _check_row_sizes(batch: Any, locations: list[str]) -> None:
    if batch.nbytes <= MAX_ROW_CHARACTERS:
        return
    for offset, location in enumerate(locations):
        if batch.take([offset]).nbytes > MAX_ROW_CHARACTERS:
            raise too_long_error(location)


def _python_values(column: Any) -> Any:
    """Converts a column to a list. Scalars become text; lists and structs stay nested."""
    if pa.types.is_floating(column.type):
        numbers = column.to_numpy(zero_copy_only=False)  # NumPy prints a float32 with only its significant digits.
        return [None if math.isnan(number) else str(number) for number in numbers]
    if not column.type.num_fields:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # What is no text is an error only if it is used.
            column = column.cast(pa.large_string())
    return column.to_pylist(maps_as_pydicts="strict")


def _without_nulls(value: Any) -> Any:
    """Drops null fields. A struct has the fields of all rows, so one tool's arguments would gain every other's."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _has_json(data_type: Any) -> bool:
    fields = (data_type.field(index) for index in range(data_type.num_fields))
    return isinstance(data_type, pa.JsonType) or any(_has_json(field.type) for field in fields)


def _with_json_parsed(value: Any, data_type: Any, location: str) -> Any:
    """Parses the values of Arrow's JSON type, in which datasets stores a field whose type varies from row to row."""
    if isinstance(data_type, pa.JsonType) and isinstance(value, str):
        return parse_json(value, location)
    if isinstance(value, list):
        return [_with_json_parsed(item, data_type.value_type, location) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(data_type):
        return {key: _with_json_parsed(item, data_type.field(key).type, location) for key, item in value.items()}
    return value
