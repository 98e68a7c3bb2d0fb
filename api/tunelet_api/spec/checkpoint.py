"""`spec.checkpoint`: saving, keeping and resuming checkpoints."""

from typing import Literal

from tunelet_api.schema import Section
from tunelet_api.spec.values import STORES, Count, Uri, at_most_one, readable


class Checkpoint(Section):
    """When checkpoints are saved, how many are kept, and where to resume from."""

    every_seconds: Count | None = None
    """Seconds of training between checkpoints. Default: 300."""
    every_steps: Count | None = None
    """Steps between checkpoints, instead of `everySeconds`."""
    per_epoch: Count | None = None
    """Checkpoints per epoch, instead of `everySeconds`."""
    keep: Count = 3
    """How many of the newest checkpoints are kept, each with its export."""
    export: Literal["every", "final"] = "every"
    """Convert every checkpoint to Hugging Face files under `exports/`, or write `final/` alone."""
    resume_from: Uri | None = None
    """Another output's `checkpoints/step-N`, to resume from while this one has no checkpoint. The output itself, or its
    `final/`, means its last checkpoint. The length of training and the optimizer's settings may differ from that
    job's; the model, the data and the batches may not."""

    rules = (at_most_one("everySeconds", "everySteps", "perEpoch"), readable("resumeFrom", STORES))
