"""Joins a preference row's tokenized answers into one example, and checks that the data can teach a preference."""

from dataclasses import replace

import numpy as np

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Objective
from tunelet_data.example import Example, common_length, paired

# KTO's authors advise a ratio of 1 to 4/3 between the weights of all desirable and all undesirable answers.
_MAX_IMBALANCE = 1.5


def pair_of(chosen: Example, rejected: Example, is_plain_text: bool) -> Example:
    """Returns the example of a pair. Two plain texts have as their prompt the tokens that they begin with alike."""
    if is_plain_text:
        prompt_length = min(common_length(chosen.ids, rejected.ids), len(chosen) - 1, len(rejected) - 1)
        chosen, rejected = (
            replace(text, loss_mask=text.loss_mask & (np.arange(len(text)) >= prompt_length))
            for text in (chosen, rejected)
        )
    return paired(chosen, rejected)


def has_equal_answers(example: Example) -> bool:
    """Returns whether an example is a pair whose answers have the same tokens."""
    answers = example.answers()
    return len(answers) == 2 and np.array_equal(answers[0].ids, answers[1].ids)


def balance_notices(desirable: int, undesirable: int, objective: Objective) -> list[str]:
    """Returns a notice if KTO's answers of one label outweigh the others. Raises if there are no others."""
    if not desirable or not undesirable:
        label = "desirable" if desirable else "undesirable"
        cause = f"Every answer in the training data is labelled {label}, and objective.type: kto needs both labels"
        raise JobError(Reason.DATA_INVALID, cause)
    settings = objective.with_defaults()
    ratio = settings["desirableWeight"] * desirable / (settings["undesirableWeight"] * undesirable)
    if 1 / _MAX_IMBALANCE <= ratio <= _MAX_IMBALANCE:
        return []
    lighter = "undesirableWeight" if ratio > 1 else "desirableWeight"
    balanced = settings[lighter] * max(ratio, 1 / ratio)
    return [
        f"An epoch has {desirable:,} desirable and {undesirable:,} undesirable answers; "
        f"objective.{lighter}: {balanced:.3g} would balance them"
    ]
