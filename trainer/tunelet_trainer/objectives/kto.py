"""The loss function of Kahneman-Tversky optimization (KTO; Ethayarajh et al., 2024), on answers with a label each."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tunelet_data.example import Example
from tunelet_data.reference import LogProbs
from tunelet_trainer.kernels.attention import to_device
from tunelet_trainer.objectives.base import Loss, Sample, examples_of
from tunelet_trainer.objectives.preference import Answers, PreferenceObjective


class Kto(PreferenceObjective):
    """An answer's log-ratio should be above the KL divergence from the reference if it is desirable, else below."""

    name = "kto"
    metric_names = ("rewardAccuracy", "rewardChosen", "rewardRejected", "desirableShare", "kl")
    _kl = 0.0

    def normalizer(self, samples: Sequence[Sample]) -> float:
        return len(examples_of(samples))

    def begin(self, examples: Iterable[Example], log_probs_of: LogProbs) -> None:
        """Estimates the KL divergence, without a gradient, from each prompt with another example's answers."""
        mismatched = (example.mismatched for example in examples if example.mismatched)
        log_ratio = 0.0
        count = 0
        while batch := list(islice(mismatched, self.spec.training.global_batch_size)):
            reference = [answer.reference[0] for answer in examples_of(self.samples(batch))]
            log_ratio += float((log_probs_of(batch) - np.array(reference)).sum())
            count += len(reference)
        self._kl = max(0.0, log_ratio / max(count, 1))

    def loss(self, log_probs: Tensor, samples: Sequence[Sample]) -> Loss:
        log_ratios = Answers.of(log_probs, samples).log_ratios
        labels = np.array([bool(answer.desirable) for answer in examples_of(samples)])
        is_desirable = to_device(labels, log_probs.device)
        advantages = torch.where(is_desirable, log_ratios - self._kl, self._kl - log_ratios)
        weights = torch.where(is_desirable, self.settings["desirableWeight"], self.settings["undesirableWeight"])
        rewards = self.beta * log_ratios
        metrics = {
            "rewardAccuracy": (advantages > 0).sum(),
            "rewardChosen": (rewards * is_desirable).sum(),
            "rewardRejected": (rewards * ~is_desirable).sum(),
            "desirableShare": is_desirable.sum(),
            "kl": torch.full_like(rewards, self._kl).sum(),
        }
        return Loss((weights * torch.sigmoid(-self.beta * advantages)).sum(), metrics)

    def reported(self, means: Mapping[str, float]) -> dict[str, float]:
        """Makes each reward a mean over the answers with its label. Without any, it is left out, as is the margin."""
        metrics = {name: means[name] for name in ("rewardAccuracy", "kl")}
        share = means["desirableShare"]
        for name, label_share in (("rewardChosen", share), ("rewardRejected", 1 - share)):
            if label_share > 1e-6:  # A sum of rounded fractions may just miss 1.
                metrics[name] = means[name] / label_share
        if {"rewardChosen", "rewardRejected"} <= metrics.keys():
            metrics["rewardMargin"] = metrics["rewardChosen"] - metrics["rewardRejected"]
        return metrics
