"""Parses the tool calls in a generated answer, in the syntax that the model's chat template teaches.

JSON, XML tags and Python calls are all one sequence: a name, then keys and values, with fixed text in between.
Rendering a few calls with markers reveals that text, so no model family needs a parser of its own.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tunelet_api.schema import Record
from tunelet_data.formats.turns import ToolCall

_NAME = "qxname"
_NEXT_NAME = "qxnextname"
_KEY = "qxkeya"
_NEXT_KEY = "qxkeyb"
_STRING = "qxstring"
_NUMBER = 7350918264
_IDS = ("qxcallida", "qxcallidb")  # Mistral's templates insist on nine characters.
PROBE_CALL = ToolCall(_NAME, {_KEY: _STRING}, _IDS[0])

_IDENTIFIER = r"[\w$@][\w$@./: -]*?"
_VARIABLE_TEXT = "|".join((_NAME, _NEXT_NAME, *_IDS, r"\d+"))
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^{}\[\],:]+?)\s*:")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class Transitions(Record):
    """The patterns of the text that may follow a name or a value."""

    to_key: str
    to_next_call: str | None = None
    """None if the template shows one call at most."""
    to_end: str


class CallSyntax(Record):
    """How a template writes tool calls. The texts are regular expressions."""

    opening: str
    after_name: Transitions
    before_string: str
    after_string: Transitions
    before_value: str
    """Like `before_string`, for a value of any other type. Where the two are equal, only a schema tells 7 from "7"."""
    after_value: Transitions
    quote: str
    """The plain text that only a string begins with."""
    escapes_strings: bool


def _pattern(text: str, before: str = r"\s*", after: str = r"\s*") -> str:
    """Returns a pattern for a template's text that allows other spacing, ids and call numbers."""
    parts = []
    for part in re.findall(rf"{_VARIABLE_TEXT}|[{{}}\[\](),:]|(?:(?!{_VARIABLE_TEXT})[^\s{{}}\[\](),:])+", text):
        if part.isdigit():
            parts.append(r"\d+")
        elif re.fullmatch(_VARIABLE_TEXT, part):
            parts.append(r"[\w.:-]+?")
        else:
            parts.append(re.escape(part))
    return before + r"\s*".join(parts) + after


def _optional(text: str) -> str:
    """Returns the pattern for a template's whitespace beside a string. Any further whitespace is the string's."""
    return f"(?:{re.escape(text)})?" if text else ""


def _between(text: str, first: str, second: str | None) -> str:
    """Returns the text from the last `first` to the last `second`, or to the end. Some templates repeat the name."""
    start = text.rindex(first) + len(first)
    return text[start : text.rindex(second, start)] if second else text[start:]


def learn_call_syntax(render: Callable[[Sequence[ToolCall]], str]) -> CallSyntax | None:
    """Returns the syntax in which `render` writes calls, or None if it does not show their names and arguments."""

    def rendered(arguments: dict[str, Any], *others: ToolCall) -> str:
        return render([ToolCall(_NAME, arguments, _IDS[0]), *others])

    def transitions(marker: str, arguments: dict[str, Any]) -> Transitions:
        def pattern(text: str) -> str:
            if marker == _STRING:
                return _pattern(text, before=_optional(text.removesuffix(text.lstrip())))
            return _pattern(text)

        two_calls = rendered(arguments, ToolCall(_NEXT_NAME, {_NEXT_KEY: 0}, _IDS[1]))
        return Transitions(
            to_key=pattern(_between(rendered(arguments | {_NEXT_KEY: 0}), marker, _NEXT_KEY)),
            to_next_call=pattern(_between(two_calls, marker, _NEXT_NAME)) if _NEXT_NAME in two_calls else None,
            to_end=pattern(_between(rendered(arguments), marker, None)),
        )

    try:
        with_string = rendered({_KEY: _STRING})
        before_string = _between(with_string, _KEY, _STRING)
        before_value = _between(rendered({_KEY: _NUMBER}), _KEY, str(_NUMBER))
        string_pattern = _pattern(before_string, after=_optional(before_string.removeprefix(before_string.rstrip())))
        return CallSyntax(
            opening=_pattern(with_string[: with_string.rindex(_NAME)], before=""),
            after_name=transitions(_NAME, {}),
            before_string=string_pattern,
            after_string=transitions(_STRING, {_KEY: _STRING}),
            before_value=string_pattern if before_value == before_string else _pattern(before_value),
            after_value=transitions(str(_NUMBER), {_KEY: _NUMBER}),
            quote=before_string.removeprefix(before_value) if before_string.startswith(before_value) else "",
            escapes_strings=rf"{_STRING}\n" in rendered({_KEY: f"{_STRING}\n."}),
        )
    except ValueError:  # A marker is missing.
        return None


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _literal(text: str) -> Any:
    """Parses JSON, a Python literal, or a mix of both, into JSON values. Raises ValueError."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    try:
        with warnings.catch_warnings(action="ignore"):  # About unknown escapes.
            tree = ast.parse(text.strip(), mode="eval")
        return json.loads(json.dumps(ast.literal_eval(_JsonConstants().visit(tree))))
    except (MemoryError, RecursionError, SyntaxError, TypeError) as error:
        raise ValueError(text) from error


def _with_json_quotes(text: str, quote: str) -> str:
    """Rewrites a value whose strings stand between special tokens and whose keys are bare, as Gemma's are."""
    pieces = text.split(quote)
    pieces[0::2] = [_BARE_KEY.sub(lambda key: f"{json.dumps(key[1])}:", piece) for piece in pieces[0::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return "".join(pieces)


class ParsedCalls(NamedTuple):
    calls: list[ToolCall]
    rest: str
    """The text around the calls. A call that is malformed or cut off stays in it."""


class CallParser:
    """Finds the calls in an answer. `tools` say which arguments are strings, where the syntax does not."""

    def __init__(self, syntax: CallSyntax, tools: Sequence[dict[str, Any]] = ()) -> None:
        self._syntax = syntax
        self._tools = tools
        self._after_name = self._following(syntax.after_name)
        self._after_string = self._following(syntax.after_string)
        self._after_value = self._following(syntax.after_value)
        self._name = re.compile(f"(?P<name>{_IDENTIFIER})(?={self._after_name.pattern})")

    def _following(self, transitions: Transitions) -> re.Pattern[str]:
        """Returns the pattern from the end of a name or value to the next value, the next name, or the end."""
        before_either = f"(?:(?P<string>{self._syntax.before_string})|{self._syntax.before_value})"
        choices = [f"{transitions.to_key}(?P<key>{_IDENTIFIER}){before_either}"]
        if transitions.to_next_call:
            choices.append(rf"(?P<next>{transitions.to_next_call})(?=[\w$@])")
        return re.compile("|".join([*choices, transitions.to_end]))

    def parse(self, text: str) -> ParsedCalls:
        calls: list[ToolCall] = []
        rest = ""
        position = 0
        for opening in re.finditer(self._syntax.opening, text):
            if opening.start() < position:
                continue
            with suppress(ValueError):
                found, end = self._calls_at(text, opening.end())
                calls += found
                rest += text[position : opening.start()]
                position = end
        return ParsedCalls(calls, rest + text[position:])

    def _calls_at(self, text: str, position: int) -> tuple[list[ToolCall], int]:
        """Returns the calls from a name at `position` on, and where they end. Raises ValueError if one is malformed."""
        calls = []
        while True:
            name = self._name.match(text, position)
            following = name and self._after_name.match(text, name.end())
            if not name or not following:
                raise ValueError("no name")
            arguments = {}
            while following["key"]:
                key = following["key"]
                arguments[key], following = self._value_after(following, name["name"])
            calls.append(ToolCall(name["name"], arguments))
            position = following.end()
            if following.groupdict().get("next") is None:
                return calls, position

    def _value_after(self, key: re.Match[str], name: str) -> tuple[Any, re.Match[str]]:
        """Returns the shortest text that is a value and has a valid continuation, parsed, and that continuation."""
        text = key.string
        is_string = key["string"] is not None
        ending = self._after_string if is_string else self._after_value
        following = ending.search(text, key.end())
        while following and following.start() < len(text):
            written = text[key.end() : following.start()]
            with suppress(ValueError):
                value = self._string(written, name, key["key"]) if is_string else self._value(written)
                return value, following
            following = ending.search(text, following.start() + 1)
        raise ValueError("no value")

    def _value(self, written: str) -> Any:
        quote = self._syntax.quote
        return _literal(_with_json_quotes(written, quote) if len(quote) > 1 else written)

    def _string(self, written: str, name: str, key: str) -> Any:
        syntax = self._syntax
        if syntax.escapes_strings:
            return _literal(syntax.quote + written + syntax.quote)
        if syntax.before_string == syntax.before_value and not self._expects_string(name, key):
            with suppress(ValueError):
                return _literal(written)
        return written

    def _expects_string(self, name: str, key: str) -> bool:
        for tool in self._tools:
            with suppress(AttributeError, KeyError, TypeError):
                function = tool.get("function", tool)
                if function["name"] == name and "string" in function["parameters"]["properties"][key]["type"]:
                    return True
        return False
