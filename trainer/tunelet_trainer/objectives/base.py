"""`Objective`: what a job minimizes, as a function of the model's per-token log-probabilities.

To add one, put a file with a subclass into this package. Packing, micro-batches, sharding, evaluation and checkpoints
need no change.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from tunelet_api.spec import Spec
from tunelet_api.stored import StepMetrics
from tunelet_data.example import Example
from tunelet_data.reference import LogProbs

Sample = tuple[Example, ...]
"""The sequences that one term of the loss is computed from. They are never split over ranks or micro-batches."""

_BUILT_IN_METRICS = {key for name, info in StepMetrics.model_fields.items() for key in (name, info.alias)}


def evaluation_name(metric: str) -> str:
    """Returns the key in metrics.jsonl of a metric's value on the validation data, such as `evalMargin`."""
    return f"eval{metric[0].upper()}{metric[1:]}"


def examples_of(samples: Sequence[Sample]) -> list[Example]:
    """Returns the samples' sequences, in the order in which their log-probabilities reach `Objective.loss`."""
    return [example for sample in samples for example in sample]


def summed_by_example(log_probs: Tensor, examples: Sequence[Example]) -> Tensor:
    """Sums `log_probs`, [supervised tokens], over each of the examples, of which there is at least one."""
    return torch.stack([part.sum() for part in log_probs.split([int(example.loss_mask.sum()) for example in examples])])


@dataclass(frozen=True)
class Loss:
    """The loss of one micro-batch. Every tensor is a scalar: a sum over the samples, not yet normalized."""

    total: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """One entry for each of `Objective.metric_names`."""


class Objective(ABC):
    """A loss that is a sum over samples, divided by a normalizer of the global batch.

    That form keeps the result independent of how a batch is split over ranks and micro-batches. So a sample's term
    must not depend on which other samples `loss` is given with it. What it needs to know of the whole global
    batch, it finds out in `begin`.
    """

    metric_names: ClassVar[tuple[str, ...]] = ()
    """Extra keys of metrics.jsonl, in camelCase. They are normalized like the loss. Evaluation adds `evalName`."""

    weighs_tokens_equally: ClassVar[bool] = False
    """Whether the loss is a constant times the sum of the log-probabilities, which saves a trainable head one pass.

    It would give any other loss a wrong gradient, so a subclass that overrides `loss` does not inherit it.
    """

    def __init_subclass__(cls) -> None:
        if "loss" in vars(cls) and "weighs_tokens_equally" not in vars(cls):
            cls.weighs_tokens_equally = False
        for name in cls.metric_names:
            if {name, evaluation_name(name)} & _BUILT_IN_METRICS:
                raise TypeError(f"{cls.__name__}'s metric {name} would replace one that every job has")

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @classmethod
    @abstractmethod
    def applies(cls, spec: Spec) -> bool:
        """Returns whether the job asks for this objective."""

    def samples(self, examples: Sequence[Example]) -> list[Sample]:
        """Groups the examples of a global batch into samples. By default each of their sequences is one.

        They have been shuffled and batched one by one, so neighbours in a file meet only with `data.shuffle: false`.
        """
        return [(sequence,) for example in examples for sequence in example.sequences()]

    @abstractmethod
    def normalizer(self, samples: Sequence[Sample]) -> float:
        """Returns the positive number that a global batch's summed loss is divided by, such as its count of tokens."""

    def begin(self, examples: Iterable[Example], log_probs_of: LogProbs) -> None:  # noqa: B027
        """Is called on every rank with a whole global batch, or all validation data, before `loss` is on its parts."""

    def reported(self, means: Mapping[str, float]) -> dict[str, float]:
        """Returns the metrics for metrics.jsonl, given the normalized sums of `metric_names`."""
        return dict(means)

    @abstractmethod
    def loss(self, log_probs: Tensor, samples: Sequence[Sample]) -> Loss:
        """Returns the summed loss of one micro-batch, which has at least one sample.

        `log_probs` is float32 [supervised tokens], sequence after sequence. To get one tensor for each sequence, use
        `log_probs.split([int(example.loss_mask.sum()) for example in examples_of(samples)])`.
        """
