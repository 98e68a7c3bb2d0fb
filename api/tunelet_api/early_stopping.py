"""Early stopping, as a function of the metrics alone, so that a resumed job stops where an uninterrupted one would."""

import math
from collections.abc import Iterable

from tunelet_api.scores import EVAL_LOSS
from tunelet_api.spec import EarlyStopping
from tunelet_api.stored import Baseline, StepMetrics


class Patience:
    """Counts the evaluations since `evalLoss` last improved. Without `settings`, it never runs out."""

    def __init__(self, settings: EarlyStopping | None, baseline: Baseline, history: Iterable[StepMetrics]) -> None:
        self._limit = settings.patience if settings else math.inf
        self._min_delta = settings.min_delta if settings else 0
        self._best = baseline.metrics.get(EVAL_LOSS, math.inf)
        self._waited = 0
        self.has_run_out = False
        """Whether the last step that was recorded ends training."""
        for metrics in history:
            self.record(metrics)

    def record(self, metrics: StepMetrics) -> None:
        """Counts a step, if it was evaluated."""
        self.has_run_out = False
        if metrics.eval_loss is None:
            return
        if metrics.eval_loss < self._best - self._min_delta:
            self._best = metrics.eval_loss
            self._waited = 0
        else:
            self._waited += 1
        self.has_run_out = self.left <= 0

    @property
    def left(self) -> float:
        """How many more evaluations without an improvement end training."""
        return self._limit - self._waited

    def notice(self, step: int, planned_steps: int) -> str:
        """Explains why training has ended at `step`."""
        evaluations = "the last evaluation" if self._waited == 1 else f"the last {self._waited} evaluations"
        return f"Stopped early, after step {step} of {planned_steps}: evalLoss did not improve in {evaluations}"
