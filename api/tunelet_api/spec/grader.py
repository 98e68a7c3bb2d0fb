"""`spec.evaluation.graders`: what makes a generated answer right."""

from typing import Annotated, Literal

from pydantic import Field

from tunelet_api.schema import Section

GraderType = Literal["exact", "number", "json", "toolCall", "regex", "python"]
MetricName = Annotated[str, Field(pattern="^[A-Za-z][A-Za-z0-9_-]*$", max_length=63)]
WITHOUT_SETTINGS: tuple[GraderType, ...] = ("exact", "number", "json", "toolCall")
"""The types that a gate may name without listing them in `graders`."""


class Grader(Section):
    """Gives each generated answer a grade. Their mean is a metric of `status.scores`."""

    type: GraderType
    """How an answer is graded."""
    name: MetricName | None = None
    """The metric's name. Default: `type`."""

    @property
    def metric(self) -> str:
        """`name`, or its default."""
        return self.name or self.type
