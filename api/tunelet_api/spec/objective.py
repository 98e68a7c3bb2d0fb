"""`spec.objective`: the loss that a job minimizes."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.alias_generators import to_snake

from tunelet_api.schema import Rule, Section

ObjectiveType = Literal["sft", "dpo", "ipo", "simpo", "orpo", "kto"]
PAIRED = ("dpo", "ipo", "simpo", "orpo")
"""The types that compare two answers to one prompt."""
PREFERENCE = (*PAIRED, "kto")
WITH_REFERENCE = ("dpo", "ipo", "kto")
"""The types that compare the model with the one that the job began with."""

# The settings that each type has, with their defaults.
_DEFAULTS: dict[str, dict[str, float]] = {
    "sft": {},
    "dpo": {"beta": 0.1, "labelSmoothing": 0.0, "sftWeight": 0.0},
    "ipo": {"beta": 0.1, "sftWeight": 0.0},
    "simpo": {"beta": 2.0, "gamma": 0.5, "labelSmoothing": 0.0, "sftWeight": 0.0},
    "orpo": {"beta": 0.1, "sftWeight": 0.0},
    "kto": {"beta": 0.1, "desirableWeight": 1.0, "undesirableWeight": 1.0},
}

_Positive = Annotated[float, Field(gt=0)]
_NotNegative = Annotated[float, Field(ge=0)]


def _used_by_type(field: str) -> Rule:
    types = [name for name, defaults in _DEFAULTS.items() if field in defaults]
    return Rule(
        f"!has(self.{field}) || self.type in {json.dumps(types)}",
        lambda objective: getattr(objective, to_snake(field)) is None or objective.type in types,
        f"{field} is only for type {', '.join(types)}",
    )


class Objective(Section):
    """The loss function and its hyperparameters."""

    type: ObjectiveType = "sft"
    """`sft` learns the rows' answers. `dpo`, `ipo`, `simpo` and `orpo` learn to prefer a row's chosen answer to its
    rejected one. `kto` learns from such pairs, or from single answers with a label."""
    beta: _Positive | None = None
    """The scale of the rewards. Under `dpo`, `ipo` and `kto`, a higher one keeps the model closer to where it began.
    Under `orpo` it is the weight of the odds ratio. Default: 0.1, and 2 for `simpo`."""
    gamma: _NotNegative | None = None
    """For `simpo`: the margin by which the chosen answer's reward should win. Default: 0.5."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] | None = None
    """For `dpo` and `simpo`: the probability that a pair is labelled the wrong way round. Default: 0."""
    sft_weight: _NotNegative | None = None
    """For all paired types: adds the chosen answers' cross-entropy to the loss, times this. Default: 0."""
    desirable_weight: _Positive | None = None
    """For `kto`: the weight of a desirable answer's loss. Default: 1."""
    undesirable_weight: _Positive | None = None
    """For `kto`: the weight of an undesirable answer's loss. Default: 1."""

    rules = tuple(map(_used_by_type, sorted(set().union(*_DEFAULTS.values()))))

    def with_defaults(self) -> dict[str, Any]:
        """Returns all settings of this type, by their names in the job manifest."""
        return _DEFAULTS[self.type] | self.plain()


def is_type_cel(types: tuple[str, ...]) -> str:
    """Returns the CEL test that a spec's objective is one of `types`, which do not include the default."""
    return f"(has(self.objective) && self.objective.type in {json.dumps(types)})"
