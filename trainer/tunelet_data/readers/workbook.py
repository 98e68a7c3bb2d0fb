"""Reads the rows of an Excel workbook: those of the first visible sheet that has a known column in its header."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import openpyxl

from tunelet_api.reasons import JobError
from tunelet_data.readers.cells import cell_text
from tunelet_data.readers.columns import WantedColumns
from tunelet_data.readers.table import (
    MAX_TITLE_RECORDS,
    Record,
    cell_key,
    count_main_columns,
    find_header,
    guess_header,
    table_rows,
    title_notices,
)
from tunelet_data.readers.values import (
    MAX_ROW_CHARACTERS,
    FileNotice,
    Rows,
    Unusable,
    data_error,
    has_value,
    listed,
    too_long_error,
)

MAX_UNZIPPED_BYTES = 2**29
"""A workbook's texts are in one table, which is held in memory."""

_MAX_SHEET_ROWS = 2**20  # Excel's own limit.
_MERGED_RANGE = re.compile(rb'mergeCell ref="[A-Z]+(\d+):[A-Z]+(\d+)"')
_NOT_AS_SHOWN = "Dates, and numbers in formats such as a currency, are read as in 2030-12-31 and 1234.5, not as shown"
_MERGED_CELLS = "A cell that is merged across rows has its value only in the first of them"


def workbook_rows(stream: Any, file_name: str, columns: WantedColumns) -> Rows:
    """Yields each row, with the text that its cells show. A formula gives the result that was saved with it."""
    try:
        yield from _rows(stream, file_name, columns)
    except JobError:
        raise
    except Exception as error:  # A damaged file can make openpyxl raise nearly anything.
        problem = f"not a readable Excel workbook ({error}); save it as .xlsx, without a password"
        raise data_error(file_name, problem) from None


def _rows(stream: Any, file_name: str, columns: WantedColumns) -> Rows:
    with zipfile.ZipFile(stream) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNZIPPED_BYTES:
            problem = f"larger than the limit of {MAX_UNZIPPED_BYTES // 2**20} MiB when unzipped; save it as CSV"
            raise data_error(file_name, problem)
        notices = [FileNotice(_MERGED_CELLS, file_name)] if _merges_rows(archive) else []

    sheets = [_Sheet(stream, worksheet, file_name) for worksheet in _load(stream, results=False).worksheets]
    sheets = [sheet for sheet in sheets if not sheet.is_empty()]
    if not sheets:
        return
    sheets.sort(key=lambda sheet: not sheet.is_visible)
    chosen = max(sheets, key=lambda sheet: _header_names(sheet, columns))
    others = [sheet.title for sheet in sheets if sheet is not chosen]
    if others:
        location = f"{file_name}: {chosen.title!r}, and not {listed(others)}"
        notices.append(FileNotice("Only one sheet of a workbook is read", location))

    top = chosen.top()
    start = guess_header(top, columns) if columns.header else 0
    notices += title_notices(top[:start], file_name)
    records = _as_table(islice(chosen.records(), start, None), columns)
    yield from table_rows(records, columns, tuple(notices), "a value stands to the right of the last column")


def _header_names(sheet: "_Sheet", columns: WantedColumns) -> int:
    """Returns whether a sheet's header has none, one or several of the known columns. A legend's lines have one."""
    top = sheet.top()
    index = find_header(top, columns)
    return 0 if index is None else min(2, count_main_columns(top[index], columns))


def _load(stream: Any, results: bool) -> Any:
    """Opens the workbook with either its formulas or their results."""
    with warnings.catch_warnings(action="ignore"):  # Of styles and extensions that openpyxl would not write back.
        return openpyxl.load_workbook(stream, read_only=True, data_only=results, keep_links=False)


def _merges_rows(archive: zipfile.ZipFile) -> bool:
    """Returns whether a sheet has a cell that spans rows. When it streams, openpyxl does not tell."""
    for name in archive.namelist():
        if not name.startswith("xl/worksheets/"):
            continue
        with archive.open(name) as sheet:
            text = b""
            while chunk := sheet.read(2**20):
                text = text[-64:] + chunk
                if any(first != last for first, last in _MERGED_RANGE.findall(text)):
                    return True
    return False


class _Approximate(str):
    """The text of a cell that Excel shows otherwise."""


class _Sheet:
    """A worksheet, which is streamed anew for each use."""

    def __init__(self, stream: Any, worksheet: Any, file_name: str) -> None:
        self._stream = stream
        self._worksheet = worksheet
        self.title = worksheet.title
        self.is_visible = worksheet.sheet_state == "visible"
        self._name = f"{file_name}, sheet {self.title!r}"

    def is_empty(self) -> bool:
        return all(cell.value is None for row in _cell_rows(self._worksheet) for cell in row)

    def top(self) -> list[list[Any]]:
        """Returns the cells of the rows among which the header must be."""
        return [record.cells for record in islice(self.records(), MAX_TITLE_RECORDS + 1)]

    def records(self) -> Iterator[Record]:
        """Yields a record for each row, blank or not."""
        # Only the formulas tell a result that was never computed from an empty cell. So the results are a second
        # stream, from the first formula on.
        results = None
        for index, row in enumerate(_cell_rows(self._worksheet)):
            location = f"{self._name}, row {index + 1}"
            if results is None and any(cell.data_type == "f" for cell in row):
                results = islice(_cell_rows(_load(self._stream, results=True)[self.title]), index, None)
            computed = row if results is None else next(results)
            cells = [_cell(result, cell.data_type == "f") for cell, result in zip(row, computed, strict=True)]
            if sum(len(cell) for cell in cells if isinstance(cell, str)) > MAX_ROW_CHARACTERS:
                raise too_long_error(location)
            yield Record(cells, location)


def _cell_rows(worksheet: Any) -> Iterator[Any]:
    worksheet.reset_dimensions()  # Some programs state a wrong size, past which openpyxl would not read.
    rows = worksheet.iter_rows()
    yield from islice(rows, _MAX_SHEET_ROWS)
    if next(rows, None) is not None:
        raise ValueError(f"a sheet has more than {_MAX_SHEET_ROWS:,} rows")


def _cell(cell: Any, is_formula: bool) -> Any:
    if cell.value is None:
        if is_formula and cell.data_type == "n":
            return Unusable("is a formula without a result; open the workbook in a spreadsheet program and save it")
        return ""
    if cell.data_type == "e":
        return Unusable(f"is the error {cell.value[:20]}")
    text, is_as_shown = cell_text(cell.value, cell.number_format)
    return text if is_as_shown else _Approximate(text)


def _as_table(records: Iterator[Record], columns: WantedColumns) -> Iterator[Record]:
    """Drops blank records, and pads the others to the first one's width: a sheet omits a row's last empty cells."""
    filled = (record for record in records if any(map(has_value, record.cells)))
    first = next(filled, None)
    if first is None:
        return
    keys: list[str | int] = [cell_key(cell) if columns.header else index for index, cell in enumerate(first.cells)]
    used = [index for index, key in enumerate(keys) if columns.is_used(key)]
    for record in chain([first], filled):
        cells = record.cells + [""] * (len(keys) - len(record.cells))
        is_approximate = any(isinstance(cells[index], _Approximate) for index in used)
        yield Record(cells, record.location, (FileNotice(_NOT_AS_SHOWN, record.location),) if is_approximate else ())
