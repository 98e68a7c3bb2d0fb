"""The loss function of direct preference optimization (DPO; Rafailov et al., 2023)."""

from tunelet_trainer.objectives.paired import PairedObjective, PairTerms, sigmoid_loss
from tunelet_trainer.objectives.preference import Answers


class Dpo(PairedObjective):
    name = "dpo"

    def terms(self, chosen: Answers, rejected: Answers) -> PairTerms:
        chosen_rewards = self.beta * chosen.log_ratios
        rejected_rewards = self.beta * rejected.log_ratios
        losses = sigmoid_loss(chosen_rewards - rejected_rewards, self.settings["labelSmoothing"])
        return PairTerms(losses, chosen_rewards, rejected_rewards)
