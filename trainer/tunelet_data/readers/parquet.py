"""Reads the rows of a Parquet file, with the values that the same rows would have in JSON."""

import gzip
import math
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tunelet_data.readers.values import (
    MAX_ROW_CHARACTERS,
    Row,
    by_name,
    check_depth,
    column_key,
    data_error,
    too_long_error,
)

_BATCH_ROWS = 64


def parquet_rows(stream: Any, file_name: str, header: bool, used: Collection[str | int] | None) -> Iterator[Row]:
    """Yields each row, keyed by column name or, without `header`, by number. Columns not in `used` are None."""
    with ExitStack() as stack:
        if isinstance(stream, gzip.GzipFile):  # pyarrow seeks, and gzip would start over each time.
            decompressed = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, decompressed)
            stream = decompressed
        try:
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            yield from _rows(file, file_name, header, used)
        except (pa.ArrowException, OSError, KeyError, ValueError) as error:
            raise data_error(file_name, f"not a readable Parquet file ({error})") from None


def _rows(file: Any, file_name: str, header: bool, used: Collection[str | int] | None) -> Iterator[Row]:
    names = file.schema_arrow.names
    keys = map(column_key, names) if header else range(len(names))
    # Other columns may hold images, or types that Python lacks.
    wanted = [name for name, key in zip(names, keys, strict=True) if used is None or key in used]
    rows_read = 0
    for batch in file.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False):
        locations = [f"{file_name}, row {rows_read + offset + 1}" for offset in range(len(batch))]
        _check_row_sizes(batch, locations)
        columns = dict(zip(batch.schema.names, map(_python_values, batch.columns), strict=True))
        for offset, location in enumerate(locations):
            values = [columns[name][offset] if name in columns else None for name in names]
            check_depth(values, location)
            values = _without_nulls(values)
            keyed = by_name(zip(names, values, strict=True)) if header else dict(enumerate(values))
            yield Row(keyed, location)
        rows_read += len(batch)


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
        with suppress(pa.ArrowInvalid):  # Bytes that are no text are an error only if they are used.
            column = column.cast(pa.large_string())
    return column.to_pylist(maps_as_pydicts="strict")


def _without_nulls(value: Any) -> Any:
    """Drops null fields. A struct has the fields of all rows, so one tool's arguments would gain every other's."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
