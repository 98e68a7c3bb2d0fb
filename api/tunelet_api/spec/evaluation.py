"""`spec.evaluation`: how the model is scored, and what it must reach to be released."""

from typing import Annotated

from pydantic import Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.grader import UNIQUE_NAMES, Grader, MetricName
from tunelet_api.spec.values import Count, at_most_one


class EarlyStopping(Section):
    """Ends training once `evalLoss` has stopped falling."""

    patience: Count = 3
    """How many evaluations in a row may fail to improve on the best `evalLoss`, that of step 0 included."""
    min_delta: float = Field(0.0, ge=0)
    """By how much `evalLoss` must fall to count as an improvement."""


class Threshold(Section):
    """What one metric of the result must reach."""

    metric: MetricName
    """A grader's name, `evalLoss`, `exactMatch` or `evalRewardAccuracy`. Naming `exact`, `number`, `json` or `toolCall`
    adds that grader."""
    at_least: float | None = None
    """The lowest score that passes."""
    at_most: float | None = None
    """The highest score that passes."""
    over_base: float | None = None
    """By how much the score must be better than the base's: higher or, for `evalLoss`, lower. A negative value allows
    that much loss."""

    rules = (
        Rule(
            "has(self.atLeast) || has(self.atMost) || has(self.overBase)",
            lambda threshold: len(threshold.plain()) > 1,
            "set atLeast, atMost or overBase",
        ),
    )


class Evaluation(Section):
    """When the validation data is evaluated, how the result is scored, and what it must reach."""

    per_epoch: Count | None = None
    """Evaluations per epoch. Step 0 and the last step are always evaluated. Default: 4."""
    every_steps: Count | None = None
    """Steps between evaluations, instead of `perEpoch`."""
    keep_best: bool = False
    """Make `final/` from the step with the lowest `evalLoss`, whose checkpoint is then never pruned."""
    exact_match: bool = False
    """Also report the fraction of the examples whose last answer greedy decoding reproduces token for token."""
    early_stopping: EarlyStopping | None = None
    """End training once `evalLoss` has stopped falling. With `keepBest`, `final/` is the best step, else the last."""
    graders: Annotated[list[Grader], Field(max_length=16)] | None = None
    """Grade the answers that the base and the result generate for `data.test` or, without it, the validation data.
    Default, with `data.test`: `exact`."""
    max_new_tokens: Count | None = None
    """The most tokens to generate for one answer. Default: 256."""
    gate: Annotated[list[Threshold], Field(max_length=16)] | None = None
    """A result that misses any of these is not released: the job fails with `GateFailed`, and has no `final/`. After an
    edit, the job judges again without training."""

    rules = (
        at_most_one("perEpoch", "everySteps"),
        UNIQUE_NAMES,
    )

    @property
    def resolved_max_new_tokens(self) -> int:
        """`maxNewTokens`, or its default."""
        return self.max_new_tokens or 256
