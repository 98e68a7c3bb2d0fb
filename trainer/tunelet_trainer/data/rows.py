"""Reads a data file as rows of named values, each knowing where it stood. Values stay as they were typed."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any, Self, TextIO

from tunelet_api.reasons import JobError, Reason

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_ARRAY_CHARACTERS = 256 * 2**20
SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")

SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str
    """As the user knows it: its URI, not the place that it was downloaded to."""


@dataclass(frozen=True)
class Row:
    values: dict[Any, Any]
    """By `column_key` or, in a table without a header, by number."""
    place: str


class TypedFloat(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 is not trained as 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class Repeated:
    """Stands for the value of a column that a row has twice. It is an error only if that column is used."""


DECODER = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=lambda pairs: _by_name(pairs))


def invalid(place: str, problem: str) -> JobError:
    return JobError(Reason.DATA_INVALID, f"{place}: {problem}")


def column_key(name: str) -> str:
    return name.strip().casefold()


def _by_name(pairs: Any) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    for name, value in pairs:
        key = column_key(name)
        values[key] = Repeated() if key in values else value
    return values


def read_rows(file: DataFile, header: bool = True) -> Iterator[Row]:
    suffix = PurePosixPath(file.name).suffix.lower()
    if suffix not in SUFFIXES:
        raise invalid(file.name, f"the name must end in one of {', '.join(SUFFIXES)}")
    # Bytes that are not UTF-8 pass as surrogates, so that `_lines` can name their line.
    with file.path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        if suffix in (".csv", ".tsv"):
            yield from _table(_lines(stream, file.name, MAX_ROW_CHARACTERS), file.name, header, suffix == ".tsv")
            return
        is_array = stream.read(4096).lstrip().startswith("[")
        stream.seek(0)
        if is_array:
            yield from _json_array(_lines(stream, file.name, MAX_ARRAY_CHARACTERS), file.name)
        else:
            yield from _json_lines(_lines(stream, file.name, MAX_ROW_CHARACTERS), file.name)


def _lines(stream: TextIO, name: str, limit: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise invalid(f"{name}, line {number}", f"longer than the limit of {limit:,} characters")
        if "\0" in line or (not line.isascii() and SURROGATE.search(line)):
            raise invalid(f"{name}, line {number}", "not UTF-8 text; save the file as UTF-8")
        yield line


def _delimiter(sample: str) -> str:
    unquoted = re.sub(r'"[^"]*("|$)', "", sample)
    return max(",;\t", key=unquoted.count)


def _table(lines: Iterator[str], name: str, header: bool, tabs: bool) -> Iterator[Row]:
    head = list(islice(lines, 100))
    sample = next(filter(str.strip, head), "") if header else "".join(head)
    delimiter = "\t" if tabs else _delimiter(sample)
    # A completion may begin with a space on purpose, unless the header shows that spaces belong to the delimiter.
    spaced = header and sample.count(delimiter) == sample.count(f"{delimiter} ")
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(chain(head, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    names: list[str] | None = None
    while True:
        place = f"{name}, line {reader.line_num + 1}"
        try:
            fields = next(reader, None)
        except csv.Error as error:
            raise invalid(
                place, f'bad quoting ({error}); quote the whole field and write a quote in it as ""'
            ) from None
        if fields is None:
            return
        if not any(field.strip() for field in fields):
            continue
        if names is None:
            names = fields
            if header:
                continue
        # A filled field under no name is the tail of a value with a bare delimiter in it.
        width = max(index for index, column in enumerate(names, 1) if column.strip()) if header else len(names)
        if len(fields) < width or any(field.strip() for field in fields[width:]):
            raise invalid(
                place,
                f"{len(fields)} fields, where the first line has {width}; "
                f"the table must begin on that line, and a value that holds {delimiter!r} or a line break needs quotes",
            )
        yield Row(_by_name(zip(names, fields, strict=False)) if header else dict(enumerate(fields)), place)


def _row(value: Any, place: str) -> Row:
    if not isinstance(value, dict):
        raise invalid(place, "a row must be a JSON object")
    return Row(value, place)


def _json_lines(lines: Iterator[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            place = f"{name}, line {number}"
            yield _row(parse_json(line.rstrip("\n"), place, "; a line must hold one whole object"), place)


def parse_json(text: str, place: str, hint: str = "") -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise invalid(place, f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno}){hint}") from None
    except (RecursionError, ValueError):
        raise invalid(place, "JSON that is nested too deeply, or has too long a number") from None


def _json_array(lines: Iterator[str], name: str) -> Iterator[Row]:
    parts, size = [], 0
    for line in lines:
        parts.append(line)
        size += len(line)
        if size > MAX_ARRAY_CHARACTERS:
            raise invalid(name, f"a JSON array may have {MAX_ARRAY_CHARACTERS:,} characters; save it as JSONL")
    try:
        items = DECODER.decode("".join(parts))
    except json.JSONDecodeError as error:
        raise invalid(f"{name}, line {error.lineno}", f"not JSON ({error.msg} at column {error.colno})") from None
    except (RecursionError, ValueError):
        raise invalid(name, "JSON that is nested too deeply, or has too long a number") from None
    for number, item in enumerate(items, 1):
        yield _row(item, f"{name}, item {number}")
