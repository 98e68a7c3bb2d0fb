"""What the objectives on pairs share: the two answers' log-probabilities, `sftWeight`, and the reward metrics."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from tunelet_data.example import Example
from tunelet_data.reference import LogProbs
from tunelet_trainer.objectives.base import Loss, Sample
from tunelet_trainer.objectives.preference import Answers, PreferenceObjective


@dataclass(frozen=True)
class PairTerms:
    """Each is float32 [pairs]."""

    losses: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor


def sigmoid_loss(margins: Tensor, label_smoothing: float) -> Tensor:
    """Returns the cross-entropy of `sigmoid(margins)` against a label that is wrong with that probability."""
    return -(1 - label_smoothing) * logsigmoid(margins) - label_smoothing * logsigmoid(-margins)


class PairedObjective(PreferenceObjective):
    """The mean over pairs of `terms`, plus a multiple of the mean over all chosen tokens of their cross-entropy."""

    metric_names = ("rewardAccuracy", "rewardMargin", "rewardChosen", "rewardRejected")
    _chosen_tokens_per_pair = 1.0

    @property
    def sft_weight(self) -> float:
        return self.settings["sftWeight"]

    @abstractmethod
    def terms(self, chosen: Answers, rejected: Answers) -> PairTerms:
        """Returns each pair's loss and rewards."""

    def normalizer(self, samples: Sequence[Sample]) -> float:
        return len(samples)

    def begin(self, examples: Iterable[Example], log_probs_of: LogProbs) -> None:
        if self.sft_weight:
            counts = [int(example.answers()[0].loss_mask.sum()) for example in examples]
            self._chosen_tokens_per_pair = sum(counts) / max(len(counts), 1)

    def loss(self, log_probs: Tensor, samples: Sequence[Sample]) -> Loss:
        answers = Answers.of(log_probs, samples)
        chosen = answers[0::2]
        terms = self.terms(chosen, answers[1::2])
        total = terms.losses.sum()
        if self.sft_weight:
            total = total - self.sft_weight * chosen.log_probs.sum() / self._chosen_tokens_per_pair
        margins = terms.chosen_rewards - terms.rejected_rewards
        metrics = {
            "rewardAccuracy": (margins > 0).sum(),
            "rewardMargin": margins.sum(),
            "rewardChosen": terms.chosen_rewards.sum(),
            "rewardRejected": terms.rejected_rewards.sum(),
        }
        return Loss(total, metrics)
