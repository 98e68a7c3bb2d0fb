"""A model's scores beside its base's, as they stand in status and in `scores.json`."""

from pydantic import ConfigDict

from tunelet_api.schema import Record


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
