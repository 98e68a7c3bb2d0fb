"""Evaluation on the validation data. Each example counts once, however many ranks there are."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from tunelet_data.example import Example
from tunelet_data.reference import ReferencedExamples
from tunelet_data.token_store import Examples
from tunelet_trainer.parallel.world import World
from tunelet_trainer.step import TrainStep

_EXAMPLES_PER_RANK = 64


@dataclass(frozen=True)
class EvaluationResult:
    loss: float
    exact_match: float
    metrics: dict[str, float]
    """The objective's own."""


def exact_answers(examples: Sequence[Example], is_top1: Sequence[bool]) -> int:
    """Counts the rows whose last answer, end token included, greedy decoding would reproduce.

    Greedy decoding follows an answer for as long as each of its tokens is the likeliest after the ones before. One
    forward pass shows that for all of them, and keeps the ranks of a sharded model in step.
    """
    count = 0
    end = 0
    for example in examples:
        supervised = np.flatnonzero(example.loss_mask)
        last_of_prompt = np.flatnonzero(~example.loss_mask[: supervised[-1]])[-1]
        answer_length = supervised[-1] - last_of_prompt
        end += len(supervised)
        if example.ends_row and all(is_top1[end - answer_length : end]):
            count += 1
    return count


def evaluate(
    examples: Examples | ReferencedExamples, train_step: TrainStep, world: World, must_stop: Callable[[], bool]
) -> EvaluationResult | None:
    """Scores all examples, or returns None as soon as `must_stop` holds on any rank."""
    objective = train_step.objective
    batch_size = _EXAMPLES_PER_RANK * world.dims.batch
    stopped = False

    def batches() -> Iterator[list[Example]]:
        nonlocal stopped
        for start in range(0, len(examples), batch_size):
            stopped = stopped or world.any_rank(must_stop())
            if not stopped:
                yield [examples[index] for index in range(start, min(start + batch_size, len(examples)))]

    objective.begin(chain.from_iterable(batches()), train_step.log_probs_of)
    normalizer = 0.0
    totals = torch.zeros(2 + len(objective.metric_names), dtype=torch.float64)  # Exact answers, loss, metrics.
    for samples in map(objective.samples, batches()):
        normalizer += objective.normalizer(samples)
        for scored in train_step.score(samples):
            totals[0] += exact_answers(scored.examples, scored.is_top1.tolist())
            totals[1:] += scored.sums.cpu()
    if stopped:
        return None
    if not normalizer > 0:
        raise ValueError(f"{type(objective).__name__}.normalizer is {normalizer} for the validation data")
    exact, loss, *metrics = world.all_reduce_sum(totals).tolist()
    means = {name: total / normalizer for name, total in zip(objective.metric_names, metrics, strict=True)}
    return EvaluationResult(loss / normalizer, exact / len(examples), objective.reported(means))
