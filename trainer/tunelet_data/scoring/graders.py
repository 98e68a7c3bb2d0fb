"""The built-in graders. Each returns whether one answer is right."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Grader
from tunelet_data.formats.turns import ToolCall
from tunelet_data.scoring.answers import ParsedAnswer
from tunelet_data.scoring.rows import ScoringRow
from tunelet_data.scoring.schemas import validator_for

Check = Callable[[ScoringRow, str], bool]

# A minus after a letter or a digit is a hyphen.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\u2212][$€£]?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
    r"(?:/(?P<denominator>[1-9]\d*))?"
)
_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class UnusableReferenceError(Exception):
    """A row's reference lacks what the grader compares with. The message completes "the reference ..."."""


def parse_answer(row: ScoringRow, answer: str) -> ParsedAnswer:
    """Parses an answer. Calls stay in its content unless the reference has calls of its own."""
    return row.syntax.parse(answer, _tools_like(row.reference_calls), with_calls=bool(row.reference_calls))


def parse_calls(row: ScoringRow, answer: str) -> tuple[list[ToolCall], list[ToolCall]]:
    """Returns the calls of an answer and those of the reference, which the data may have written as text."""
    expected = row.reference_calls
    if not expected and row.syntax.calls:
        expected = row.syntax.model_copy(update={"reasoning": None}).parse(row.reference).tool_calls
    return row.syntax.parse(answer, _tools_like(expected)).tool_calls, expected


def _tools_like(calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    """Returns schemas that name the calls' string arguments. A row's own schemas may be missing, or contradict it."""
    tools = []
    for call in calls:
        strings = {key: {"type": "string"} for key, value in call.arguments.items() if isinstance(value, str)}
        tools.append({"name": call.name, "parameters": {"properties": strings}})
    return tools


def _normalized(text: str, grader: Grader) -> str:
    """Returns a text as it is compared. Some tokenizers compose accents, so their models can write no other form."""
    composed = unicodedata.normalize("NFC", text.strip())
    return composed.casefold() if grader.ignore_case else composed


def _canonical(value: Any) -> Any:
    """Returns a JSON value in a form where 1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return {_canonical(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    return (bool, value) if isinstance(value, bool) else value


def _same_calls(first: Sequence[ToolCall], second: Sequence[ToolCall]) -> bool:
    """Whether both have the same calls, in any order."""
    ours, theirs = ([(call.name, _canonical(call.arguments)) for call in calls] for calls in (first, second))
    return len(ours) == len(theirs) and all(ours.count(call) == theirs.count(call) for call in ours)


def _exact(grader: Grader) -> Check:
    def check(row: ScoringRow, answer: str) -> bool:
        parsed = parse_answer(row, answer)
        has_content = _normalized(parsed.content, grader) == _normalized(row.reference, grader)
        return has_content and _same_calls(parsed.tool_calls, row.reference_calls)

    return check


def _last_number(text: str) -> Fraction | None:
    matches = list(_NUMBER.finditer(text))
    if not matches:
        return None
    match = matches[-1]
    number = Fraction(Decimal(match["digits"].replace(",", "") + (match["exponent"] or "")))
    number /= Fraction(Decimal(match["denominator"] or 1))
    return -number if match["minus"] else number


def _number(grader: Grader) -> Check:
    tolerance = Fraction(str(grader.tolerance or 0))

    def check(row: ScoringRow, answer: str) -> bool:
        expected = _last_number(row.reference)
        if expected is None:
            raise UnusableReferenceError("has no number")
        number = _last_number(parse_answer(row, answer).content)
        return number is not None and abs(number - expected) <= tolerance

    return check


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _json_in(text: str) -> Any:
    """Parses a text that is JSON, or one code fence with JSON in it. Raises ValueError."""
    fence = _CODE_FENCE.fullmatch(text.strip())
    return json.loads(fence[1] if fence else text, parse_constant=_refuse_constant)


def _json(grader: Grader) -> Check:
    def equals_reference(row: ScoringRow, answer: str) -> bool:
        try:
            expected = _canonical(_json_in(row.reference))
        except (ValueError, RecursionError):
            raise UnusableReferenceError("is not JSON; with a schema, the grader needs no reference") from None
        with suppress(ValueError, RecursionError):
            return bool(_canonical(_json_in(parse_answer(row, answer).content)) == expected)
        return False

    if grader.json_schema is None:
        return equals_reference
    try:
        is_valid = validator_for(grader.json_schema)
    except ValueError as error:
        raise JobError(Reason.INVALID_SPEC, f"The schema of the grader {grader.metric} {error}") from None

    def fits_schema(row: ScoringRow, answer: str) -> bool:
        with suppress(ValueError, OverflowError, RecursionError):
            return is_valid(_json_in(parse_answer(row, answer).content))
        return False

    return fits_schema


def _tool_call(_: Grader) -> Check:
    def check(row: ScoringRow, answer: str) -> bool:
        if row.syntax.calls is None:
            raise UnusableReferenceError("is for a chat template that shows no tool calls")
        return _same_calls(*parse_calls(row, answer))

    return check


def _regex(grader: Grader) -> Check:
    pattern = re.compile(grader.pattern or "", re.IGNORECASE if grader.ignore_case else 0)

    def matches(row: ScoringRow, answer: str) -> bool:
        return pattern.search(parse_answer(row, answer).content) is not None

    def extracted(text: str) -> str | None:
        found = [match["answer"] for match in pattern.finditer(text) if match["answer"] is not None]
        return _normalized(found[-1], grader) if found else None

    def extracts_reference(row: ScoringRow, answer: str) -> bool:
        expected = extracted(row.reference)
        if expected is None:  # The data holds only the short answer.
            expected = _normalized(row.reference, grader)
        return extracted(parse_answer(row, answer).content) == expected

    return extracts_reference if "answer" in pattern.groupindex else matches


BUILT_IN: dict[str, Callable[[Grader], Check]] = {
    "exact": _exact,
    "number": _number,
    "json": _json,
    "toolCall": _tool_call,
    "regex": _regex,
}
