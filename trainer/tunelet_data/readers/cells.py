"""Turns a worksheet's cell into the text that Excel shows in it."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

_CONTROL_CHARACTER = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # openpyxl leaves these escapes in the text.
_SIMPLE_NUMBER_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<whole>0{1,30})(\.(?P<decimals>0{1,30}))?(?P<percent>%)?")
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


def cell_text(value: Any, number_format: str) -> tuple[str, bool]:
    """Returns a cell's text, and whether that is what Excel shows. A date's or a price's depends on the locale."""
    if isinstance(value, str):
        text = _CONTROL_CHARACTER.sub(lambda escape: chr(int(escape[1], 16)), value)
        return text.replace("\r\n", "\n"), True
    if isinstance(value, bool):
        return str(value).upper(), True
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, date | time | timedelta):
        return str(value), False
    return _number_text(value, number_format)


def _number_text(value: float, number_format: str) -> tuple[str, bool]:
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel shows 15 digits at most.
    simple = _SIMPLE_NUMBER_FORMAT.fullmatch(number_format)
    if not simple:
        return f"{number:f}", number_format.lower() in ("general", "@")
    if simple["percent"]:
        number *= 100
    decimals = len(simple["decimals"] or "")
    rounded = number.quantize(Decimal(1).scaleb(-decimals), context=_ROUNDING)
    width = len(simple["whole"]) + (decimals + 1 if decimals else 0) + rounded.is_signed()
    grouping = "," if simple["grouped"] else ""
    return f"{rounded:0{width}{grouping}f}{simple['percent'] or ''}", True
