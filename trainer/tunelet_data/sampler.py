"""Which examples a step trains on (a function of seed and step alone), and how they are assigned to ranks."""

import heapq
import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tunelet_api.spec import Checkpoint, Evaluation, Spec, Training

MICRO_BATCH_TOKENS = {"cuda": 4096, "cpu": 512}
"""The micro-batch size where the free memory is not measured."""
_MIN_TOKENS = 512
_MAX_TOKENS = 16384


def steps_per_epoch(examples: int, training: Training) -> int:
    """Counts an epoch's steps, its short last one included."""
    return math.ceil(examples / training.global_batch_size)


def total_steps(examples: int, training: Training) -> int:
    """Returns the length of the job, from `maxSteps` or `epochs`."""
    # Rounded first, or 1.1 epochs of 10 steps would be 12.
    return training.max_steps or max(1, math.ceil(round(training.epochs * steps_per_epoch(examples, training), 6)))


@lru_cache(maxsize=1)
def epoch_order(examples: int, seed: int, epoch: int, shuffle: bool) -> NDArray[np.int64]:
    """Returns the indices of all examples, as an epoch visits them. Epochs are counted from 0."""
    # NumPy promises that RandomState, unlike Generator, gives the same stream in every version.
    return np.random.RandomState([seed, epoch]).permutation(examples) if shuffle else np.arange(examples)


def step_examples(step: int, examples: int, spec: Spec) -> list[int]:
    """Returns the indices of the examples in a step, which is counted from 1. An epoch's last batch may be short."""
    epoch, batch = divmod(step - 1, steps_per_epoch(examples, spec.training))
    size = spec.training.global_batch_size
    order = epoch_order(examples, spec.training.seed, epoch, spec.data.shuffle)
    return [int(index) for index in order[batch * size : (batch + 1) * size]]


def trained_examples(examples: int, steps: int, spec: Spec) -> NDArray[np.int64]:
    """Returns the indices of the examples that any step uses, each once."""
    order = epoch_order(examples, spec.training.seed, 0, spec.data.shuffle)
    return order[: steps * spec.training.global_batch_size]


def search_micro_batch_tokens(fits_twice: Callable[[int], bool], masked: bool, experts_on_cpu: bool) -> int:
    """Doubles the tokens of a micro-batch for as long as twice as many would fit."""
    # With a mask, attention's time is quadratic in the packed length. The host's memory is not measured.
    most = MICRO_BATCH_TOKENS["cuda"] if masked or experts_on_cpu else _MAX_TOKENS
    tokens = _MIN_TOKENS
    while tokens < most and fits_twice(tokens):
        tokens *= 2
    return tokens


def assign_to_ranks(lengths: Sequence[int], ranks: int, budget: int, packed: bool) -> list[list[list[int]]]:
    """Returns each rank's micro-batches of up to `budget` tokens, as indices into `lengths`.

    The longest example goes to the rank with the fewest tokens, and so on. All ranks get equally many micro-batches,
    empty ones if need be, since a strategy may communicate in every pass.
    """
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, rank = loads[0]
        assigned[rank].append(index)
        heapq.heapreplace(loads, (load + lengths[index], rank))
    by_rank = [_first_fit(indices, lengths, budget, packed) for indices in assigned]
    count = max(map(len, by_rank))
    for micro_batches in by_rank:
        micro_batches.extend([] for _ in range(count - len(micro_batches)))
    return by_rank


def _first_fit(longest_first: list[int], lengths: Sequence[int], budget: int, packed: bool) -> list[list[int]]:
    """First-fit-decreasing bin packing. A padded example costs as much as the longest of its micro-batch."""
    micro_batches: list[list[int]] = []
    used: list[int] = []
    for index in longest_first:
        for number, micro_batch in enumerate(micro_batches):
            cost = lengths[index] if packed else lengths[micro_batch[0]]
            if used[number] + cost <= budget:
                micro_batch.append(index)
                used[number] += cost
                break
        else:
            micro_batches.append([index])
            used.append(lengths[index])
    return micro_batches


def is_due(step: int, steps_per_epoch: int, cadence: Checkpoint | Evaluation) -> bool:
    """Returns whether `everySteps` or `perEpoch` falls on this step."""
    if cadence.every_steps:
        return step % cadence.every_steps == 0
    times = cadence.per_epoch or 0
    return step * times // steps_per_epoch > (step - 1) * times // steps_per_epoch
