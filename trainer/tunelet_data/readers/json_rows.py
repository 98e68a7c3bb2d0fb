"""Reads the rows of JSON Lines, of one JSON array or of indented objects. The content decides, not the extension."""

import json
import re
from typing import IO, Any

from tunelet_api.reasons import JobError
from tunelet_data.readers.text import check_utf8, read_lines
from tunelet_data.readers.values import (
    DECODER,
    MAX_ROW_CHARACTERS,
    Row,
    Rows,
    by_name,
    check_depth,
    data_error,
    decoder_limits,
    parse_json,
    too_long_error,
)

CHUNK_CHARACTERS = 2**16
"""How much of an array, or of indented objects, is read at a time."""

_WHITESPACE = re.compile(r"[ \t\n]*")


def json_rows(stream: IO[str], file_name: str) -> Rows:
    """Yields a row for each line, for each item if the file starts as an array, or for each indented object."""
    is_array = stream.read(4096).lstrip().startswith("[")
    stream.seek(0)
    if is_array:
        yield from _ValueReader(stream, file_name).array()
        return
    first_line = next(filter(str.strip, read_lines(stream, file_name)), "").strip()
    stream.seek(0)
    if first_line.startswith("{") and first_line.endswith(("{", "[", ",")):
        yield from _ValueReader(stream, file_name).objects()
    else:
        yield from _json_lines(stream, file_name)


def _row(value: Any, location: str) -> Row | JobError:
    if not isinstance(value, dict):
        return data_error(location, "a row must be a JSON object")
    return Row(by_name(value.items()), location)


def _json_lines(stream: IO[str], file_name: str) -> Rows:
    hint = "; a line must hold one whole object, or the file one array"
    for number, line in enumerate(read_lines(stream, file_name), 1):
        text = line.rstrip("\n").removeprefix("\ufeff")
        if not text.strip():
            continue
        location = f"{file_name}, line {number}"
        try:
            check_utf8(text, file_name, number)
            value = parse_json(text, location, hint)
        except JobError as error:
            yield error
        else:
            yield _row(value, location)


class _ValueReader:
    """Streams JSON values one at a time, since the standard library decodes only what is in memory.

    A syntax error ends the file: without a row on each line, nothing tells where the next one begins.
    """

    def __init__(self, stream: IO[str], file_name: str) -> None:
        self._stream = stream
        self._file_name = file_name
        self._buffer = ""
        self._position = 0
        self._line = 1
        self._items = 0

    def array(self) -> Rows:
        """Yields the items of a file that is one array."""
        self._expect("[")
        while self._peek() != "]":
            if self._items:
                self._expect(",")
            yield self._next_row()
        self._expect("]")
        if self._peek():
            raise data_error(self._location(self._line), "more follows the array; the file must hold just one")

    def objects(self) -> Rows:
        """Yields the objects of a file that has one after another, each on any number of lines, as jq prints them."""
        while self._peek():
            yield self._next_row()
            if self._peek() == ",":
                self._expect(",")

    def _next_row(self) -> Row | JobError:
        self._skip_whitespace()
        self._items += 1
        location = f"{self._location(self._line)}, item {self._items}"
        item = self._decode_item(location)
        try:
            check_depth(item, location)
        except JobError as error:
            return error
        return _row(item, location)

    def _location(self, line: int) -> str:
        return f"{self._file_name}, line {line}"

    def _read_more(self) -> bool:
        """Drops what was consumed from the buffer and at least doubles the rest. Returns False at the file's end."""
        unconsumed = self._buffer[self._position :]
        chunk = self._stream.read(max(CHUNK_CHARACTERS, len(unconsumed)))
        check_utf8(chunk, self._file_name, self._line + unconsumed.count("\n"))
        self._buffer = unconsumed + chunk
        self._position = 0
        return bool(chunk)

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._position, end)
        self._position = end

    def _skip_whitespace(self) -> None:
        while True:
            whitespace = _WHITESPACE.match(self._buffer, self._position)
            if whitespace:
                self._advance(whitespace.end())
            if self._position < len(self._buffer):
                return
            if not self._read_more():
                return

    def _peek(self) -> str:
        """Returns the next character that is not whitespace, or "" at the end of the file."""
        self._skip_whitespace()
        return self._buffer[self._position : self._position + 1]

    def _expect(self, character: str) -> None:
        found = self._peek()
        if found != character:
            problem = f"expected {character!r}, found {found!r}" if found else "the file ends before the array does"
            raise data_error(self._location(self._line), f"not JSON ({problem})")
        self._position += 1

    def _decode_item(self, location: str) -> Any:
        while True:
            try:
                with decoder_limits(location):
                    value, end = DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                # An error at the buffer's very end, or an unterminated string, may only mean that the item continues.
                may_continue = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if may_continue:
                    if len(self._buffer) - self._position > MAX_ROW_CHARACTERS:
                        raise too_long_error(location) from None
                    if self._read_more():
                        continue
                raise data_error(self._location(line), f"not JSON ({error.msg.removesuffix(' at')})") from None
            if end - self._position > MAX_ROW_CHARACTERS:
                raise too_long_error(location)
            self._advance(end)
            return value
