"""`spec.evaluation.graders`: what makes a generated answer right."""

import ast
import json
import re
import warnings
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.values import BoundedJson

GraderType = Literal["exact", "number", "json", "toolCall", "regex", "python"]
MetricName = Annotated[str, Field(pattern="^[A-Za-z][A-Za-z0-9_-]*$", max_length=63)]
WITHOUT_SETTINGS: tuple[GraderType, ...] = ("exact", "number", "json", "toolCall")
"""The types that a gate may name without listing them in `graders`."""

_RESERVED_NAMES = ["evalLoss", "exactMatch", "evalRewardAccuracy"]
_PARAMETERS = ("answer", "reference", "prompt", "tool_calls", "reference_tool_calls")


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return pattern


def _check_code(code: str) -> str:
    """Checks the syntax, and the signature of `grade`. It runs none of the code."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(code)
            compile(module, "<grader>", "exec", dont_inherit=True)  # Only this finds a `return` outside a function.
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno or 1}: {error.msg}") from None
    except (MemoryError, RecursionError):
        raise ValueError("is nested too deeply") from None
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "grade"]
    if not functions:
        raise ValueError("must define a function such as `def grade(answer, reference):`")
    signature = functions[-1].args
    required = signature.args[: len(signature.args) - len(signature.defaults)]
    required += [name for name, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if not default]
    if signature.posonlyargs or any(parameter.arg not in _PARAMETERS for parameter in required):
        raise ValueError(f"line {functions[-1].lineno}: grade is called by keyword, with {', '.join(_PARAMETERS)}")
    return code


def _only_for(field: str, *types: GraderType) -> Rule:
    return Rule(
        f"!has(self.{field}) || self.type in {json.dumps(types)}",
        lambda grader: field not in grader.plain() or grader.type in types,
        f"{field} is for a grader of type {' or '.join(types)}",
    )


def _needs(grader_type: GraderType, field: str) -> Rule:
    return Rule(
        f"self.type != '{grader_type}' || has(self.{field})",
        lambda grader: grader.type != grader_type or field in grader.plain(),
        f"a grader of type {grader_type} needs {field}",
    )


class Grader(Section):
    """Gives each generated answer a grade. Their mean is a metric of `status.scores`."""

    type: GraderType
    """What is right. `exact`: the reference's text. `number`: its last number. `json`: its JSON value, or one that fits
    `schema`. `toolCall`: its tool calls. `regex`: what matches `pattern`. `python`: what `code` says."""
    name: MetricName | None = None
    """The metric's name. Default: `type`."""
    ignore_case: bool | None = None
    """For `exact` and `regex`: upper and lower case count as the same. Default: false."""
    tolerance: Annotated[float, Field(ge=0)] | None = None
    """For `number`: by how much the number may differ from the reference's. Default: 0."""
    json_schema: BoundedJson | None = Field(None, alias="schema")
    """For `json`: a JSON Schema that the answer must fit, instead of being equal to the reference."""
    pattern: Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_check_pattern)] | None = None
    """For `regex`: a Python regular expression to search the answer for. If it has a group `(?P<answer>...)`, that text
    must also equal the reference's."""
    code: Annotated[str, Field(max_length=32768), AfterValidator(_check_code)] | None = None
    """For `python`: a module with `def grade(answer, reference)`, which returns a bool or a number, higher for better.
    It runs in the trainer's container."""
    timeout_seconds: Annotated[int, Field(ge=1, le=3600)] | None = None
    """For `python`: the time limit for one answer. Default: 30."""

    rules = (
        _only_for("ignoreCase", "exact", "regex"),
        _only_for("tolerance", "number"),
        _only_for("schema", "json"),
        _only_for("pattern", "regex"),
        _only_for("code", "python"),
        _only_for("timeoutSeconds", "python"),
        _needs("regex", "pattern"),
        _needs("python", "code"),
        Rule(
            f"!has(self.name) || !(self.name in {json.dumps(_RESERVED_NAMES)})",
            lambda grader: grader.name not in _RESERVED_NAMES,
            f"name must not be {', '.join(_RESERVED_NAMES)}, which are Tunelet's own metrics",
        ),
    )

    @property
    def metric(self) -> str:
        """`name`, or its default."""
        return self.name or self.type

    @property
    def resolved_timeout_seconds(self) -> int:
        """`timeoutSeconds`, or its default."""
        return self.timeout_seconds or 30


def _metric_cel(grader: str) -> str:
    return f"(has({grader}.name) ? {grader}.name : {grader}.type)"


UNIQUE_NAMES = Rule(
    f"!has(self.graders) || self.graders.all(a, self.graders.exists_one(b, {_metric_cel('a')} == {_metric_cel('b')}))",
    lambda section: len({grader.metric for grader in section.graders or ()}) == len(section.graders or ()),
    "two graders have the same name; a grader without a name has that of its type",
)
"""A rule of the section that lists the graders."""
