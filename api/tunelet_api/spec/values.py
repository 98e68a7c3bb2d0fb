"""The kinds of value, and of rule, that several sections share."""

from typing import Annotated, Any

from pydantic import Field, WithJsonSchema
from pydantic.alias_generators import to_snake

from tunelet_api.schema import Rule

_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
INT32 = 2**31 - 1

# The API server accepts a CEL rule only over values of bounded size.
Name = Annotated[str, Field(min_length=1, max_length=253)]
Uri = Annotated[str, Field(min_length=1, max_length=1024)]
Count = Annotated[int, Field(ge=1, le=INT32)]
Whole = Annotated[int, Field(ge=0, le=INT32)]
Column = Annotated[Whole | Name, WithJsonSchema({"x-kubernetes-int-or-string": True})]
Quantities = dict[str, Annotated[str | int | float, WithJsonSchema(_ANYTHING)]]
FreeForm = Annotated[dict[str, Any], WithJsonSchema({"type": "object", **_ANYTHING})]


def _is_readable(uri: str | None) -> bool:
    return uri is None or "://" not in uri or uri.startswith(("hf://", "s3://"))


def _readable_cel(name: str) -> str:
    return f"!{name}.contains('://') || {name}.startsWith('hf://') || {name}.startsWith('s3://')"


def readable(field: str) -> Rule:
    return Rule(
        f"!has(self.{field}) || {_readable_cel(f'self.{field}')}",
        lambda section: _is_readable(getattr(section, to_snake(field))),
        f"{field} must be hf://, s3:// or a path",
    )


def all_readable(field: str) -> Rule:
    return Rule(
        f"self.{field}.all(uri, {_readable_cel('uri')})",
        lambda section: all(map(_is_readable, getattr(section, field))),
        f"each of {field} must be hf://, s3:// or a path",
    )


def at_most_one(*fields: str) -> Rule:
    return Rule(
        f"[{', '.join(f'has(self.{field})' for field in fields)}].filter(set, set).size() <= 1",
        lambda section: len(section.plain().keys() & set(fields)) <= 1,
        f"set at most one of {', '.join(fields)}",
    )
