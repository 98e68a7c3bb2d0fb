"""Reads the rows of a CSV or TSV file. The delimiter is detected, and every value stays text."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

from tunelet_api.reasons import JobError
from tunelet_data.readers.columns import WantedColumns
from tunelet_data.readers.table import (
    MAX_TITLE_RECORDS,
    Record,
    count_main_columns,
    guess_header,
    table_rows,
    title_notices,
)
from tunelet_data.readers.text import check_utf8, read_lines
from tunelet_data.readers.values import MAX_ROW_CHARACTERS, FileNotice, Rows, data_error, too_long_error

_SAMPLE_LINES = 100
_DELIMITERS = ",;\t"
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n?', re.IGNORECASE)
_JOINED_LINES = 'A quote joins lines that look like rows into one value; write a quote that is text as "" in quotes'
_SPACES_KEPT = "In a table without a header, the space after each delimiter is read as part of the value"


class _Candidate(NamedTuple):
    """One of the first records, parsed as if it were the header."""

    cells: list[str]
    first_line: int
    """From 0."""
    delimiter: str


def csv_rows(stream: IO[str], file_name: str, columns: WantedColumns, is_tsv: bool) -> Rows:
    """Yields each row, keyed by column name or, without a header, by column number."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = read_lines(stream, file_name)
    sample = _first_lines(lines)
    delimiter = "\t" if is_tsv else None
    stated = _EXCEL_DELIMITER_LINE.fullmatch(sample[0]) if sample else None
    if stated:
        delimiter = stated[1]
        sample[0] = "\n"
    if not sample:
        return

    start = 0
    notices: tuple[FileNotice, ...] = ()
    skip_initial_space = False
    if columns.header:
        candidates = list(islice(_header_candidates(sample, delimiter, columns), MAX_TITLE_RECORDS + 1))
        records = [candidate.cells for candidate in candidates]
        index = guess_header(records, columns)
        start = candidates[index].first_line
        check_utf8("".join(sample[:start]), file_name, 1)
        notices = title_notices(records[:index], file_name)
        header_line = next(filter(str.strip, sample[start:]), "")
        delimiter = candidates[index].delimiter if records[index] else delimiter or _detect_delimiter(header_line)
        # A completion may begin with a space on purpose, unless the header shows that spaces belong to the delimiter.
        skip_initial_space = _is_always_spaced(delimiter, header_line)
    else:
        delimiter = delimiter or _detect_delimiter("".join(sample))
        if _is_always_spaced(delimiter, "".join(sample)):
            notices = (FileNotice(_SPACES_KEPT, file_name),)

    table = _records(chain(sample[start:], lines), start + 1, file_name, delimiter, skip_initial_space)
    advice = f"the table must begin on that line, and a value that contains {delimiter!r} or a line break needs quotes"
    yield from table_rows(table, columns, notices, advice)


def _first_lines(lines: Iterator[str]) -> list[str]:
    """Takes a sample of bounded size from the start of `lines`."""
    sample = []
    characters = 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        characters += len(line)
        if characters > MAX_ROW_CHARACTERS:
            break
    return sample


def _detect_delimiter(sample: str) -> str:
    unquoted = re.sub(r'"[^"]*("|$)', "", sample)
    return max(_DELIMITERS, key=unquoted.count)


def _is_always_spaced(delimiter: str, text: str) -> bool:
    return text.count(delimiter) == text.count(f"{delimiter} ") > 0


def _header_candidates(sample: list[str], delimiter: str | None, columns: WantedColumns) -> Iterator[_Candidate]:
    """Yields the records of the sample, each split by its own delimiter, since a title's says nothing of the table's.

    That is `delimiter` or else the one that the line has most of, unless only another brings out a known column.
    """
    start = 0
    while start < len(sample):
        parsed = []
        for option in dict.fromkeys([delimiter or _detect_delimiter(sample[start]), *_DELIMITERS, "|"]):
            reader = csv.reader(sample[start:], delimiter=option, skipinitialspace=True)
            try:
                cells = next(reader)
            except csv.Error:  # It comes up again, with its line, if this record is read.
                cells = []
            parsed.append((_Candidate(cells, start, option), reader.line_num))
        candidate, length = next((pair for pair in parsed if count_main_columns(pair[0].cells, columns)), parsed[0])
        yield candidate
        start += length


def _records(
    lines: Iterable[str], first_line: int, file_name: str, delimiter: str, skip_initial_space: bool
) -> Iterator[Record | JobError]:
    """Yields each record that is not blank. A record may have several lines."""
    record_lines: list[str] = []
    record_characters = 0

    def lines_within_limit() -> Iterator[str]:
        nonlocal record_characters
        for line in lines:
            record_characters += len(line)
            if record_characters > MAX_ROW_CHARACTERS:
                raise too_long_error(location)
            record_lines.append(line)
            yield line

    reader = csv.reader(lines_within_limit(), delimiter=delimiter, skipinitialspace=skip_initial_space, strict=True)
    while True:
        number = first_line + reader.line_num
        location = f"{file_name}, line {number}"
        record_lines.clear()
        record_characters = 0
        try:
            fields = next(reader, None)
        except csv.Error as error:
            check_utf8("".join(record_lines), file_name, number)
            problem = f'bad quoting ({error}); quote the whole field and write a quote in it as ""'
            if len(record_lines) > 1 or record_lines[0].count('"') % 2:  # Nothing tells where the next row begins.
                raise data_error(location, problem) from None
            yield data_error(location, problem)
            continue
        if fields is None:
            return
        try:
            check_utf8("".join(record_lines), file_name, number)
        except JobError as error:
            yield error
            continue
        if len(record_lines) > 1 and _look_like_rows(record_lines, fields, delimiter):
            yield Record(fields, location, (FileNotice(_JOINED_LINES, location),))
        elif any(field.strip() for field in fields):
            yield Record(fields, location)


def _look_like_rows(lines: list[str], fields: list[str], delimiter: str) -> bool:
    """Returns whether each line of a record has the delimiters of a whole row. In prose, a space follows a comma."""
    if len(fields) < 2 or not any(field.strip() for field in fields):
        return False
    separator = re.compile("\t" if delimiter == "\t" else f"{re.escape(delimiter)}(?![ \n])")
    return all(len(separator.findall(line)) == len(fields) - 1 for line in lines if line.strip())
