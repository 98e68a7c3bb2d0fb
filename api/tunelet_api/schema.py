"""The two base models: `Section` for what users write (strict), `Record` for what our programs exchange (tolerant)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from tunelet_api.spelling import meant


@dataclass(frozen=True)
class Rule:
    """A validation rule across fields, written twice: in CEL for the API server, and in Python for the CLI.

    A cluster test checks that the two agree.
    """

    cel: str
    holds: Callable[[Any], object]
    message: str


class _CamelCase(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, serialize_by_alias=True, use_attribute_docstrings=True)

    def plain(self) -> dict[str, Any]:
        """Returns the model as JSON values, with camelCase keys and without nulls."""
        return self.model_dump(mode="json", exclude_none=True)


class Section(_CamelCase):
    """A part of the job manifest. The string under a field is its text in `kubectl explain`."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, hide_input_in_errors=True)
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, value: Any) -> Any:
        """Drops nulls, as the API server does."""
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise ValueError(rule.message)
        return self


class Record(_CamelCase):
    """A message or a stored file. Unknown fields are ignored, so that an older operator can read a newer pod."""

    model_config = ConfigDict(validate_by_name=True)


_ERROR_WORDING = {
    "dict_type": "must be a mapping, written inline",
    "extra_forbidden": "no such field",
    "list_type": "must be a list, such as [a, b]",
    "missing": "required",
    "model_type": "must be a mapping",
}
_MAX_ERRORS = 50


def _section_in(annotation: Any) -> type[Section] | None:
    """Returns the section in a field's type, such as `list[Source] | None`, if there is one."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _field_paths(section: type[Section]) -> Iterator[str]:
    """Yields the dotted path of every field in a section, at any depth."""
    for name, field in section.model_fields.items():
        path = field.alias or name
        yield path
        inner = _section_in(field.annotation)
        if inner:
            yield from (f"{path}.{rest}" for rest in _field_paths(inner))


def _suggestion(error: ValidationError, location: tuple[int | str, ...]) -> str:
    """Returns the question whether an unknown field was meant to be a known one, or nothing."""
    root = next((section for section in Section.__subclasses__() if section.__name__ == error.title), None)
    if root is None:
        return ""
    parent = ".".join(part for part in location[:-1] if isinstance(part, str))
    paths = list(_field_paths(root))
    # Fields are named as in the manual, which leaves out `spec.`.
    siblings = [path.removeprefix("spec.") for path in paths if path.rpartition(".")[0] == parent]
    elsewhere = [path.removeprefix("spec.") for path in paths]
    fields = meant(str(location[-1]), siblings, elsewhere)
    if not parent and "spec" in paths:  # The name is outside `spec`, which may be all that is wrong with it.
        fields = [field if field in paths else f"spec.{field}" for field in fields]
    return f"; did you mean {' or '.join(fields)}?" if fields else ""


def explain(error: ValidationError, separator: str = "\n") -> str:
    """Describes each validation error by its field's path. The value is left out, because it may be a secret."""
    descriptions = []
    for detail in error.errors()[:_MAX_ERRORS]:
        path = ".".join(map(str, detail["loc"]))
        problem = _ERROR_WORDING.get(detail["type"], detail["msg"].removeprefix("Value error, "))
        if detail["type"] == "extra_forbidden":
            problem += _suggestion(error, detail["loc"])
        description = f"{path}: {problem}" if path else problem
        descriptions.append(description.replace("\n", "\\n"))
    if error.error_count() > _MAX_ERRORS:
        descriptions.append(f"and {error.error_count() - _MAX_ERRORS} more")
    return separator.join(descriptions)
