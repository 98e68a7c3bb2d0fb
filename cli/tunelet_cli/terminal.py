"""Text that others wrote, on its way to a terminal."""

import re
import sys

from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A row, a log or a message must not be able to drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def console(**options: bool) -> Console:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    return Console(highlight=False, markup=False, emoji=False, **options)  # type: ignore[arg-type]
