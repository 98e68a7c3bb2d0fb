"""Opens a data file, compressed or not, and picks its reader by the file's extension."""

import gzip
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from tunelet_api.reasons import JobError
from tunelet_data.readers.columns import WantedColumns
from tunelet_data.readers.csv_rows import csv_rows
from tunelet_data.readers.json_rows import json_rows
from tunelet_data.readers.text import open_text
from tunelet_data.readers.values import Row, Rows, data_error

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_TEXT_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm")
EXTENSIONS = (*_TEXT_EXTENSIONS, ".parquet", ".arrow", *WORKBOOK_EXTENSIONS)
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_OPENERS: dict[str, Callable[..., Any]] = {"": open, "gzip": gzip.open, "zstd": zstd.open}
SUFFIXES = tuple(extension + compression for compression in ("", *_COMPRESSIONS) for extension in EXTENSIONS)
"""Every ending that the name of a data file may have."""


@dataclass(frozen=True)
class DataFile:
    """An input file on the local disk."""

    path: Path
    name: str
    """The name that the user knows, for messages: the file's URI, not the path that it was downloaded to."""
    is_shard: bool = False
    """Whether it was found in a folder or by a glob. Such a file may have no rows, as Spark's often do."""


def split_name(name: str) -> tuple[str, str, str]:
    """Returns a file name's stem and extension in lower case, and its compression: "gzip", "zstd" or ""."""
    stem = name.lower()
    ending = PurePosixPath(stem).suffix
    compression = _COMPRESSIONS.get(ending, "")
    if compression:
        stem = stem.removesuffix(ending)
    extension = PurePosixPath(stem).suffix
    return stem.removesuffix(extension), extension, compression


def read_rows(file: DataFile, header: bool = True, used: Collection[str | int] | None = None) -> Iterator[Row]:
    """Streams the rows of a file, and raises at the first bad one. The arguments are those of `WantedColumns`."""
    for row in rows_or_errors(file, WantedColumns(header, used)):
        if isinstance(row, JobError):
            raise row
        yield row


def rows_or_errors(file: DataFile, columns: WantedColumns) -> Rows:
    """Streams the rows of a file, with its error in place of a bad row. Raises if the rest cannot be read."""
    _, extension, compression = split_name(file.name)
    if extension not in EXTENSIONS:
        problem = f"the name must end in one of {', '.join(EXTENSIONS)}, with .gz or .zst after it if it is compressed"
        if extension in (".xls", ".xlsb", ".ods", ".numbers"):
            problem = "this type of spreadsheet cannot be read; save it as .xlsx"
        raise data_error(file.name, problem)
    try:
        with ExitStack() as stack:
            binary = stack.enter_context(_OPENERS[compression](file.path, "rb"))
            if compression and extension not in _TEXT_EXTENSIONS:  # Their readers seek, which would start over.
                decompressed = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(binary, decompressed)
                decompressed.seek(0)
                binary = decompressed
            yield from _read(binary, file.name, extension, columns)
    except (gzip.BadGzipFile, EOFError, zlib.error, zstd.ZstdError) as error:
        raise data_error(file.name, f"not a complete {compression} file ({error})") from None


def _read(binary: Any, name: str, extension: str, columns: WantedColumns) -> Rows:
    # Importing pyarrow takes a second and 50 MB, so each library is imported only for its type of file.
    if extension == ".parquet":
        from tunelet_data.readers.parquet import parquet_rows

        return parquet_rows(binary, name, columns.header, columns.used)
    if extension == ".arrow":
        from tunelet_data.readers.arrow import arrow_rows

        return arrow_rows(binary, name, columns)
    if extension in WORKBOOK_EXTENSIONS:
        from tunelet_data.readers.workbook import workbook_rows

        return workbook_rows(binary, name, columns)
    if extension in (".csv", ".tsv"):
        return csv_rows(open_text(binary), name, columns, is_tsv=extension == ".tsv")
    return json_rows(open_text(binary), name)
