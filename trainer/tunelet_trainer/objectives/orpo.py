"""The loss function of odds ratio preference optimization (ORPO; Hong et al., 2024), which needs no reference model."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from tunelet_trainer.objectives.paired import PairedObjective, PairTerms
from tunelet_trainer.objectives.preference import Answers

# In float32 a memorized answer's probability rounds to 1, and its odds would be infinite.
_MAX_LOG_PROB = -1e-7


def _log_odds(log_probs: Tensor) -> Tensor:
    log_probs = log_probs.clamp(max=_MAX_LOG_PROB)
    return log_probs - log_probs.expm1().neg().log()


class Orpo(PairedObjective):
    name = "orpo"

    @property
    def sft_weight(self) -> float:
        """The chosen answers' cross-entropy is part of ORPO itself."""
        return 1 + super().sft_weight

    def terms(self, chosen: Answers, rejected: Answers) -> PairTerms:
        losses = -self.beta * logsigmoid(_log_odds(chosen.mean_log_probs) - _log_odds(rejected.mean_log_probs))
        return PairTerms(losses, self.beta * chosen.mean_log_probs, self.beta * rejected.mean_log_probs)
