"""The field types and validation rules that several sections share."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, WithJsonSchema
from pydantic.alias_generators import to_snake
from pydantic_core import to_jsonable_python

from tunelet_api.schema import Rule

_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
INT32 = 2**31 - 1
_MAX_DEPTH = 32
_MAX_JSON_CHARACTERS = 32768

# The API server accepts a CEL rule only over values of bounded size.
Name = Annotated[str, Field(min_length=1, max_length=253)]
Uri = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=1, le=INT32)]
Whole = Annotated[int, Field(ge=0, le=INT32)]
Column = Annotated[Whole | Name, WithJsonSchema({"x-kubernetes-int-or-string": True})]
Quantities = dict[str, Annotated[str | int | float, WithJsonSchema(_ANYTHING)]]


def _check_depth(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        # Keyed by identity, because YAML anchors can refer to one list a billion times.
        children = {}
        for node in level:
            items = node.values() if isinstance(node, dict) else node
            children.update({id(item): item for item in items if isinstance(item, dict | list)})
        level = list(children.values())
    if level:
        raise ValueError(f"is nested more than {_MAX_DEPTH} levels deep")
    return value


FreeForm = Annotated[dict[str, Any], AfterValidator(_check_depth), WithJsonSchema({"type": "object", **_ANYTHING})]


def _as_bounded_json(value: dict[str, Any]) -> dict[str, Any]:
    """Returns the value as the pods get it, with YAML's dates as text. CEL cannot measure a free-form field."""
    text = json.dumps(to_jsonable_python(value), ensure_ascii=False, allow_nan=False)
    if len(text) > _MAX_JSON_CHARACTERS:
        raise ValueError(f"may have {_MAX_JSON_CHARACTERS:,} characters as JSON")
    return dict(json.loads(text))


BoundedJson = Annotated[FreeForm, AfterValidator(_as_bounded_json)]

BUCKETS = ("s3://", "gs://", "az://")
STORES = (*BUCKETS, "pvc://")
_SOURCES = ("hf://", *STORES)
# Credentials before the host, where an AWS secret key may contain slashes, or in the query. CEL uses this pattern too.
_CREDENTIALS = re.compile(
    "(?i)^[a-z0-9]+:/{1,2}([^/]*(:.*)?@|.*[?](.*&)?[a-z_-]*(secret|signature|token|password)[a-z_-]*=)"
)
_ACCESS_POINT = "s3://arn:"  # Its colons are not a password's.


def amount(quantity: str | float) -> int:
    """Parses a Kubernetes quantity, rounded to an integer."""
    return round(exact_amount(quantity))


def exact_amount(quantity: str | float) -> float:
    """Parses a Kubernetes quantity, such as 80Gi. Raises ValueError if it is not one."""
    match = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?|[KMGTPE]i|[mkMGTPE]|)", str(quantity))
    if not match:
        raise ValueError(f"{quantity!r} is not a quantity, such as 8 or 80Gi")
    number, unit = match.groups()
    if unit[-1:].isdigit() or not unit:
        return float(number + unit)
    power = "m.KMGTPE".index(unit[0].replace("k", "K")) - 1
    base = 1024.0 if unit.endswith("i") else 1000.0
    return float(number) * pow(base, power)


def has_credentials(uri: str) -> bool:
    """Returns whether a URI contains a user, a password, a token or a signature."""
    return bool(_CREDENTIALS.search(uri)) and not uri.startswith(_ACCESS_POINT)


def _is_readable(uri: str | None, schemes: tuple[str, ...]) -> bool:
    if uri is None:
        return True
    is_supported = "://" not in uri or uri.startswith(schemes)
    return is_supported and not has_credentials(uri)


def has_scheme_cel(name: str, schemes: tuple[str, ...]) -> str:
    """Returns the CEL expression that a URI begins with one of `schemes`."""
    return " || ".join(f"{name}.startsWith('{scheme}')" for scheme in schemes)


def _is_readable_cel(name: str, schemes: tuple[str, ...]) -> str:
    known = has_scheme_cel(name, schemes)
    clean = f"!{name}.matches('{_CREDENTIALS.pattern}') || {name}.startsWith('{_ACCESS_POINT}')"
    return f"(!{name}.contains('://') || {known}) && ({clean})"


def readable(field: str, schemes: tuple[str, ...] = _SOURCES) -> Rule:
    """Returns the rule that a field is a path or a URI of one of `schemes`, without credentials.

    It is a rule of the section, because for a rule or pattern on the field the API server would quote the value.
    """
    return Rule(
        f"!has(self.{field}) || {_is_readable_cel(f'self.{field}', schemes)}",
        lambda section: _is_readable(getattr(section, to_snake(field)), schemes),
        f"{field} must be {', '.join(schemes)} or a path, and hold no credentials",
    )


def all_readable(field: str, is_optional: bool = False) -> Rule:
    """Returns the rule of `readable` for each item of a list field."""
    cel = f"self.{field}.all(uri, {_is_readable_cel('uri', _SOURCES)})"
    return Rule(
        f"!has(self.{field}) || {cel}" if is_optional else cel,
        lambda section: all(_is_readable(uri, _SOURCES) for uri in getattr(section, field) or ()),
        f"each of {field} must be {', '.join(_SOURCES)} or a path, and hold no credentials",
    )


def at_most_one(*fields: str) -> Rule:
    """Returns the rule that at most one of these fields is set."""
    return Rule(
        f"[{', '.join(f'has(self.{field})' for field in fields)}].filter(set, set).size() <= 1",
        lambda section: len(section.plain().keys() & set(fields)) <= 1,
        f"set at most one of {', '.join(fields)}",
    )
