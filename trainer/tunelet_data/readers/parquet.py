"""Reads the rows of a Parquet file, with the values that the same rows would have in JSON."""

from collections.abc import Collection
from typing import Any

import pyarrow.parquet as pq

from tunelet_data.readers.arrow import ARROW_ERRORS, BATCH_ROWS, BatchConverter
from tunelet_data.readers.columns import WantedColumns
from tunelet_data.readers.values import Rows, data_error


def parquet_rows(stream: Any, file_name: str, header: bool, used: Collection[str | int] | None) -> Rows:
    """Yields each row, keyed by column name or, without `header`, by number. Only the `used` columns are loaded."""
    try:
        file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        converter = BatchConverter(file.schema_arrow, file_name, WantedColumns(header, used))
        for batch in file.iter_batches(BATCH_ROWS, columns=converter.wanted, use_threads=False):
            yield from converter.rows(batch)
    except ARROW_ERRORS as error:
        raise data_error(file_name, f"not a readable Parquet file ({error})") from None
