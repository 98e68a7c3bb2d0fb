"""`spec.model.ropeScaling`: rope parameters that stretch the model's context. They keep transformers' names."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.values import Count

_Positive = Annotated[float, Field(gt=0)]
_Factors = Annotated[list[_Positive], Field(min_length=1, max_length=512)]


def _only_for(rope_types: tuple[str, ...], *fields: str) -> Rule:
    """Returns the rule that no other type has these fields, which transformers would ignore there."""
    has_any = " || ".join(f"has(self.{field})" for field in fields)
    return Rule(
        f"self.rope_type in {list(rope_types)} || !({has_any})",
        lambda scaling: scaling.rope_type in rope_types or not scaling.plain().keys() & set(fields),
        f"only rope_type {' or '.join(rope_types)} takes {', '.join(fields)}",
    )


class RopeScaling(Section):
    """A part of transformers' `rope_parameters`. Those that are left out keep the model's values."""

    model_config = ConfigDict(alias_generator=None)

    rope_type: Literal["yarn", "linear", "dynamic", "llama3", "longrope"]
    """The method. For a model that scales its RoPE already, it must be the model's own."""
    factor: float = Field(ge=1, le=65536)
    """How many times as long as the unscaled context the new one is."""
    original_max_position_embeddings: Count | None = None
    """The unscaled context, for `yarn`, `llama3` and `longrope`. Default: the model's."""
    rope_theta: Annotated[float, Field(gt=1)] | None = None
    """The base of the frequencies. Default: the model's."""
    attention_factor: _Positive | None = None
    """Multiplies the queries and keys, for `yarn` and `longrope`. Default: derived from `factor`."""
    beta_fast: _Positive | None = None
    """`yarn` leaves a frequency unscaled that turns more often than this in the unscaled context. Default: 32."""
    beta_slow: _Positive | None = None
    """`yarn` fully scales a frequency that turns less often than this. Default: 1."""
    low_freq_factor: _Positive | None = None
    """As `beta_slow`, for `llama3`."""
    high_freq_factor: _Positive | None = None
    """As `beta_fast`, for `llama3`."""
    short_factor: _Factors | None = None
    """For `longrope`: the divisor of each frequency, in a sequence within the unscaled context."""
    long_factor: _Factors | None = None
    """For `longrope`: the divisor of each frequency, in a longer sequence."""

    rules = (
        _only_for(("yarn", "llama3", "longrope"), "original_max_position_embeddings"),
        _only_for(("yarn", "longrope"), "attention_factor"),
        _only_for(("yarn",), "beta_fast", "beta_slow"),
        _only_for(("llama3",), "low_freq_factor", "high_freq_factor"),
        _only_for(("longrope",), "short_factor", "long_factor"),
    )
