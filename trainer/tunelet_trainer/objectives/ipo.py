"""The loss function of identity preference optimization (IPO; Azar et al., 2023).

As in TRL, the log-ratios are means over an answer's tokens. With sums, the squared loss would grow with its length.
"""

from tunelet_trainer.objectives.paired import PairedObjective, PairTerms
from tunelet_trainer.objectives.preference import Answers


class Ipo(PairedObjective):
    name = "ipo"

    def terms(self, chosen: Answers, rejected: Answers) -> PairTerms:
        gaps = chosen.log_ratios / chosen.lengths - rejected.log_ratios / rejected.lengths
        losses = (gaps - 1 / (2 * self.beta)).square()
        return PairTerms(losses, self.beta * chosen.log_ratios, self.beta * rejected.log_ratios)
