"""A model's scores beside its base's, as they stand in status and in `scores.json`."""

from pydantic import ConfigDict, TypeAdapter

from tunelet_api import identity
from tunelet_api.schema import Record
from tunelet_api.spec import Spec
from tunelet_api.stored import StepMetrics

EVAL_LOSS = "evalLoss"
EXACT_MATCH = "exactMatch"
EVAL_REWARD_ACCURACY = "evalRewardAccuracy"


class Score(Record):
    """One metric of the model that the job began with, and of its result."""

    model_config = ConfigDict(allow_inf_nan=False)  # The API server would reject a status with NaN or infinity.

    base: float | None = None
    """The score at step 0: of the base model, with `lora.initFrom` if that is set."""
    tuned: float
    """The score of the result."""
    low: float | None = None
    """For a grader, the lower end of the 95% confidence interval of `tuned` less `base`."""
    high: float | None = None
    """The upper end of that interval."""


Scores = dict[str, Score]
"""By the metric's name."""

_SCORES = TypeAdapter(Scores)


def encode_scores(scores: Scores) -> bytes:
    """Returns the content of scores.json."""
    return _SCORES.dump_json(scores, exclude_none=True, indent=2) + b"\n"


def decode_scores(content: bytes) -> Scores:
    """Parses scores.json."""
    return _SCORES.validate_json(content)


def validation_metrics(metrics: StepMetrics) -> dict[str, float]:
    """Returns those of a step's metrics on the validation data that count as scores."""
    values = {
        EVAL_LOSS: metrics.eval_loss,
        EXACT_MATCH: metrics.exact_match,
        EVAL_REWARD_ACCURACY: metrics.of_objective(EVAL_REWARD_ACCURACY),
    }
    return {name: value for name, value in values.items() if value is not None}


def settings_digest(spec: Spec) -> str:
    """Returns a digest of the settings that the graders' scores depend on, besides the model and the data's content."""
    graders = sorted(spec.graders, key=lambda grader: grader.metric)
    explicit = [grader.model_dump(mode="json", exclude_defaults=True) for grader in graders]
    return identity.digest([explicit, spec.evaluation.resolved_max_new_tokens, spec.data.test or []])
