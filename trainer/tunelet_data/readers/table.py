"""What CSV files and worksheets share: finding the header below a title, and keying the records by it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tunelet_api.reasons import JobError
from tunelet_data.readers.columns import WantedColumns
from tunelet_data.readers.values import FileNotice, Row, Rows, by_name, column_key, data_error, has_value

MAX_TITLE_RECORDS = 30
"""How many records, blank ones included, may stand above the header."""


class Record(NamedTuple):
    """The cells of one line of a table. Each is a text or a placeholder."""

    cells: list[Any]
    location: str
    notices: tuple[FileNotice, ...] = ()


def cell_key(cell: Any) -> str:
    """Returns the name that a cell would give its column. Files joined with `cat` have byte-order marks inside."""
    return column_key(cell).strip('\ufeff"') if isinstance(cell, str) else ""


def count_main_columns(cells: Iterable[Any], columns: WantedColumns) -> int:
    """Returns how many of the columns by which a header is known these cells name."""
    return len({key for key in map(cell_key, cells) if key in columns.main})


def find_header(records: Sequence[Sequence[Any]], columns: WantedColumns) -> int | None:
    """Returns the index of the header among the first records, blank ones included, or None if none looks like one."""
    widths = [sum(map(has_value, cells)) for cells in records]
    matches = [count_main_columns(cells, columns) for cells in records]
    index = next((index for index, count in enumerate(matches) if count), None)
    if index is None:
        return None
    better = next((later for later, count in enumerate(matches) if count > 1), index)
    # A title may have a column's name, such as "Conversations". Amid the rows, a line of such names is a value.
    if better == index + 1 or not widths[better - 1]:
        index = better
    # One name is weak evidence, since a table without a header may have that word as a value.
    is_set_apart = index == 0 or widths[index - 1] == 0 or max(widths[:index]) < widths[index]
    return index if matches[index] > 1 or is_set_apart else None


def guess_header(records: Sequence[Sequence[Any]], columns: WantedColumns) -> int:
    """Returns `find_header` or else the first record of several cells, so that an error lists the real columns."""
    index = find_header(records, columns)
    if index is not None:
        return index
    if not columns.main:
        return 0
    return next((index for index, cells in enumerate(records) if sum(map(has_value, cells)) > 1), 0)


def title_notices(above: Iterable[Sequence[Any]], file_name: str) -> tuple[FileNotice, ...]:
    """Returns a notice if the records above the header are not all blank."""
    if any(has_value(cell) for cells in above for cell in cells):
        return (FileNotice("The lines above a table's header are skipped as its title", file_name),)
    return ()


def table_rows(
    records: Iterable[Record | JobError], columns: WantedColumns, notices: tuple[FileNotice, ...], advice: str
) -> Rows:
    """Keys records, none of them blank, by the first one or by number. `advice` is for a record of the wrong width."""
    first: list[Any] | None = None
    for record in records:
        if isinstance(record, JobError):
            if first is None:
                raise record
            yield record
            continue
        cells = record.cells
        if first is None:
            first = cells
            names = [cell if isinstance(cell, str) else "" for cell in first]
            keys = [cell_key(cell) for cell in first]
            if columns.header:
                width = max(number for number, cell in enumerate(first, 1) if has_value(cell))
                continue
            width = len(first)
            if count_main_columns(first, columns) > 1:
                message = "A first line that looks like a header is trained on, since data.columns has numbers"
                notices = (*notices, FileNotice(message, record.location))
        elif columns.header and len(keys) > 1 and _repeats_header(record, keys):
            continue

        # A value past the last column is the tail of one with an unquoted delimiter in it.
        if len(cells) < width or any(map(has_value, cells[width:])):
            yield data_error(record.location, f"{len(cells)} fields, where the first line has {width}; {advice}")
        elif columns.header:
            yield Row(by_name(zip(names[:width], cells, strict=False)), record.location, notices + record.notices)
        else:
            yield Row(dict(enumerate(cells)), record.location, notices + record.notices)


def _repeats_header(record: Record, header: list[str]) -> bool:
    """Returns whether a record is the header again, as in files that were joined with `cat`."""
    if len(record.cells) != len(header):
        return False
    found = [cell_key(cell) for cell in record.cells]
    if found != header and sorted(found) == sorted(header):
        raise data_error(record.location, "a second header, with the columns in another order")
    return found == header
