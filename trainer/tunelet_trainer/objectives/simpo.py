"""The loss function of simple preference optimization (SimPO; Meng et al., 2024), which needs no reference model."""

from tunelet_trainer.objectives.paired import PairedObjective, PairTerms, sigmoid_loss
from tunelet_trainer.objectives.preference import Answers


class Simpo(PairedObjective):
    name = "simpo"

    def terms(self, chosen: Answers, rejected: Answers) -> PairTerms:
        chosen_rewards = self.beta * chosen.mean_log_probs
        rejected_rewards = self.beta * rejected.mean_log_probs
        margins = chosen_rewards - rejected_rewards - self.settings["gamma"]
        return PairTerms(sigmoid_loss(margins, self.settings["labelSmoothing"]), chosen_rewards, rejected_rewards)
