"""What all preference objectives share: a row's answers are one sample, and each has one log-probability."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from torch import Tensor

from tunelet_api.spec import Spec
from tunelet_data.example import Example
from tunelet_trainer.kernels.attention import to_device
from tunelet_trainer.objectives.base import Objective, Sample, examples_of, summed_by_example


@dataclass(frozen=True)
class Answers:
    """Each tensor is float32 [answers]."""

    log_probs: Tensor
    """The sum over an answer's tokens."""
    reference: Tensor
    """The same sum, of the model that the job began with. It is NaN for an objective that needs no reference."""
    lengths: Tensor
    """The number of those tokens."""

    @classmethod
    def of(cls, log_probs: Tensor, samples: Sequence[Sample]) -> Self:
        """Sums `log_probs`, [supervised tokens], over each of the samples' answers."""
        answers = examples_of(samples)
        reference = np.array([answer.reference[0] for answer in answers], np.float32)
        lengths = np.array([answer.loss_mask.sum() for answer in answers], np.float32)
        device = log_probs.device
        return cls(summed_by_example(log_probs, answers), to_device(reference, device), to_device(lengths, device))

    def __getitem__(self, which: slice) -> "Answers":
        return Answers(self.log_probs[which], self.reference[which], self.lengths[which])

    @property
    def log_ratios(self) -> Tensor:
        return self.log_probs - self.reference

    @property
    def mean_log_probs(self) -> Tensor:
        return self.log_probs / self.lengths


class PreferenceObjective(Objective):
    """A row's answers share a micro-batch, in which packing stores their prompt once."""

    name: ClassVar[str]
    """Its `objective.type`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        assert spec.objective
        self.settings: dict[str, float] = spec.objective.with_defaults()
        self.beta = self.settings["beta"]

    @classmethod
    def applies(cls, spec: Spec) -> bool:
        return spec.objective_type == cls.name

    def samples(self, examples: Sequence[Example]) -> list[Sample]:
        return [tuple(example.answers()) for example in examples]
