"""Judges a result's scores: by `evaluation.gate`, and against the base."""

from collections.abc import Iterator

from tunelet_api.scores import EVAL_LOSS, Score, Scores
from tunelet_api.spec import Spec, Threshold

# In binary floats, 0.85 less 0.8 is just below 0.05.
_ROUNDING = 1e-9


def _gain(metric: str, base: float, tuned: float) -> float:
    return base - tuned if metric == EVAL_LOSS else tuned - base


def _beside(value: float, limit: float) -> str:
    """Returns a score with four digits, or with as many as it takes to tell it from the limit."""
    return f"{value:.4g}" if f"{value:.4g}" != f"{limit:.4g}" else f"{value:.10g}"


def _misses(threshold: Threshold, score: Score | None) -> Iterator[str]:
    metric = threshold.metric
    if score is None:
        yield f"it was not scored on {metric}"
        return
    if threshold.at_least is not None and score.tuned < threshold.at_least - _ROUNDING:
        yield f"{metric} is {_beside(score.tuned, threshold.at_least)}, and must be at least {threshold.at_least:g}"
    if threshold.at_most is not None and score.tuned > threshold.at_most + _ROUNDING:
        yield f"{metric} is {_beside(score.tuned, threshold.at_most)}, and must be at most {threshold.at_most:g}"
    if threshold.over_base is None:
        return
    if score.base is None:
        yield f"the base has no {metric} to compare with"
    elif _gain(metric, score.base, score.tuned) < threshold.over_base - _ROUNDING:
        demand = f"must improve by {threshold.over_base:g}"
        if threshold.over_base <= 0:
            demand = (
                f"may get worse by {-threshold.over_base:g} at most" if threshold.over_base else "may not get worse"
            )
        yield f"{metric} went from {score.base:.4g} to {score.tuned:.4g}, and {demand}"


def missed_thresholds(spec: Spec, scores: Scores) -> list[str]:
    """Describes each way in which the scores fail the gate."""
    gate = spec.evaluation.gate or ()
    return [miss for threshold in gate for miss in _misses(threshold, scores.get(threshold.metric))]


def unreachable_notices(spec: Spec) -> list[str]:
    """Returns a notice for each threshold that no model can meet, which may be meant to hold a result back."""
    unbounded = {EVAL_LOSS, *(grader.metric for grader in spec.graders if grader.type == "python")}
    notices = []
    for threshold in spec.evaluation.gate or ():
        metric = threshold.metric
        if metric not in unbounded and max(threshold.at_least or 0, threshold.over_base or 0) > 1:
            notices.append(f"No model can pass the gate: {metric} is a fraction from 0 to 1")
        elif (
            threshold.at_least is not None and threshold.at_most is not None and threshold.at_least > threshold.at_most
        ):
            notices.append(f"No model can pass the gate: atLeast of {metric} is above its atMost")
    return notices


def regression_notice(scores: Scores) -> str | None:
    """Says where the result is worse than its base: in `evalLoss`, or in a grader beyond its confidence interval."""
    changes = []
    for metric, score in scores.items():
        if score.base is None:
            continue
        is_worse = score.tuned > score.base if metric == EVAL_LOSS else score.high is not None and score.high < 0
        if is_worse:
            changes.append(f"{metric} went from {score.base:.4g} to {score.tuned:.4g}")
    return f"Training made the model worse: {', '.join(changes)}" if changes else None


def headline(spec: Spec, scores: Scores) -> str | None:
    """Returns the first metric of the gate, else of the graders, else `evalLoss`, such as `exact 0.03 -> 0.82`."""
    gated = [threshold.metric for threshold in spec.evaluation.gate or ()]
    for metric in (*gated, *(grader.metric for grader in spec.graders), EVAL_LOSS):
        score = scores.get(metric)
        if score:
            base = "" if score.base is None else f"{score.base:.3g} -> "
            return f"{metric} {base}{score.tuned:.3g}"
    return None
