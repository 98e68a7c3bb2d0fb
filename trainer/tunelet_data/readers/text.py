"""Decodes a text file as UTF-8, and names the line of any byte that is not."""

import io
import re
from collections.abc import Iterator
from typing import IO, Any

from tunelet_data.readers.values import MAX_ROW_CHARACTERS, SURROGATE, data_error, too_long_error

# How other types of file begin, as `open_text` decodes that.
_ADVICE_BY_MAGIC = {
    "\x1f\udc8b": "add .gz to its name",
    "(\udcb5/\udcfd": "add .zst to its name",
    "PAR1": "end its name in .parquet",
    "PK\x03\x04": "end its name in .xlsx if it is a workbook, and unzip it otherwise",
}


def open_text(binary: Any) -> IO[str]:
    """Wraps a binary stream. Bytes that are not UTF-8 become surrogates, so that `check_utf8` can name their line."""
    return io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape")


def check_utf8(text: str, file_name: str, first_line: int) -> None:
    """Raises if `text`, which starts on `first_line` of its file, has a NUL or a byte that was not UTF-8."""
    has_nul = "\0" in text
    if not has_nul and (text.isascii() or not SURROGATE.search(text)):
        return
    valid_start = re.split("[\0\ud800-\udfff]", text, maxsplit=1)[0]
    line = first_line + valid_start.count("\n")
    advice = next((advice for magic, advice in _ADVICE_BY_MAGIC.items() if text.startswith(magic)), None)
    if advice and first_line == 1:
        problem = f"not UTF-8 text; {advice}"
    elif has_nul:
        problem = "not UTF-8 text (it has a NUL, as UTF-16 and padded exports do); save the file as UTF-8"
    else:
        problem = "not UTF-8 text; save the file as UTF-8"
    raise data_error(f"{file_name}, line {line}", problem)


def read_lines(stream: IO[str], file_name: str) -> Iterator[str]:
    """Yields each line, for the caller to `check_utf8`. It never reads more of a line than a row may have."""
    number = 0
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long_error(f"{file_name}, line {number}")
        yield line
