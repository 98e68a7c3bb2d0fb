"""The rules of a whole spec that tie `evaluation` to the data and the objective."""

import json
from typing import Any

from tunelet_api.schema import Rule
from tunelet_api.spec.grader import WITHOUT_SETTINGS
from tunelet_api.spec.objective import PREFERENCE, is_type_cel

_IS_VALIDATED = "(size(self.data.validation) > 0 || has(self.data.validationFraction))"
_HAS_TEST = "(has(self.data.test) && size(self.data.test) > 0)"
_HAS_GRADERS = "(has(self.evaluation.graders) && size(self.evaluation.graders) > 0)"
_HAS_GATE = "(has(self.evaluation.gate) && size(self.evaluation.gate) > 0)"
_IMPLIES_GRADER = f"threshold.metric in {json.dumps(WITHOUT_SETTINGS)}"
_IS_A_GRADER = (
    f"({_HAS_GRADERS} && self.evaluation.graders.exists(grader, "
    "has(grader.name) ? grader.name == threshold.metric : grader.type == threshold.metric))"
)
_IS_OF_VALIDATION = (
    f"({_IS_VALIDATED} && (threshold.metric == 'evalLoss' "
    "|| (threshold.metric == 'exactMatch' && self.evaluation.exactMatch) "
    f"|| (threshold.metric == 'evalRewardAccuracy' && {is_type_cel(PREFERENCE)})))"
)


def _uses_validation(spec: Any) -> bool:
    settings = spec.evaluation
    cadence = settings.per_epoch or settings.every_steps
    return bool(cadence or settings.early_stopping or settings.keep_best or settings.exact_match)


def _metrics(spec: Any) -> set[str]:
    """Returns the names that the job's `status.scores` will have."""
    names = {grader.metric for grader in spec.graders}
    if spec.data.is_validated:
        names.add("evalLoss")
        if spec.evaluation.exact_match:
            names.add("exactMatch")
        if spec.objective_type in PREFERENCE:
            names.add("evalRewardAccuracy")
    return names


EVALUATION_RULES = (
    Rule(
        f"{_IS_VALIDATED} || !(has(self.evaluation.perEpoch) || has(self.evaluation.everySteps) "
        "|| has(self.evaluation.earlyStopping) || self.evaluation.keepBest || self.evaluation.exactMatch)",
        lambda spec: spec.data.is_validated or not _uses_validation(spec),
        "evaluation needs data.validation or data.validationFraction",
    ),
    Rule(
        f"{_IS_VALIDATED} || {_HAS_TEST} || !({_HAS_GRADERS} || {_HAS_GATE})",
        lambda spec: spec.data.is_validated or spec.data.test or not (spec.evaluation.graders or spec.evaluation.gate),
        "evaluation.graders and .gate need data.test, data.validation or data.validationFraction",
    ),
    Rule(
        f"!has(self.evaluation.maxNewTokens) || {_HAS_TEST} || {_HAS_GRADERS} "
        f"|| ({_HAS_GATE} && self.evaluation.gate.exists(threshold, {_IMPLIES_GRADER}))",
        lambda spec: spec.evaluation.max_new_tokens is None or spec.graders,
        "evaluation.maxNewTokens needs graders, or data.test",
    ),
    Rule(
        f"!{_HAS_GATE} || self.evaluation.gate.all(threshold, "
        f"{_IMPLIES_GRADER} || {_IS_A_GRADER} || {_IS_OF_VALIDATION})",
        lambda spec: {threshold.metric for threshold in spec.evaluation.gate or ()} <= _metrics(spec),
        "a gate's metric must be a grader's name, or exact, number, json or toolCall; or, with validation data, "
        "evalLoss, exactMatch (with evaluation.exactMatch) or evalRewardAccuracy (in preference tuning)",
    ),
)
