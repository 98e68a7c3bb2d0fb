"""`spec.training`: the length of training, the batch size and the optimizer."""

from typing import Annotated, Literal

from pydantic import Field

from tunelet_api.schema import Section
from tunelet_api.spec.checkpoint import Checkpoint
from tunelet_api.spec.evaluation import Evaluation
from tunelet_api.spec.values import INT32, Count, Whole, at_most_one

# The two other sections are public under this module too.
__all__ = ["Checkpoint", "Evaluation", "Training"]


class Training(Section):
    """The training hyperparameters."""

    epochs: float = Field(1.0, gt=0, le=INT32)
    """Passes over the data; a fraction is allowed."""
    max_steps: Count | None = None
    """Optimizer steps to train. It overrides `epochs`."""
    global_batch_size: Count = 32
    """Examples per optimizer step, over all ranks."""
    micro_batch_tokens: Count | None = None
    """Maximum tokens in one forward pass; a longer example is a micro-batch by itself. Lower it to save memory: the
    result stays the same. Default: on a GPU as many as fit in its free memory, up to 16384; on a CPU 512. It is halved
    when a GPU runs out of memory."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """Peak learning rate of AdamW. Default: 0.0002, or 0.00002 with `method: full`. For preference tuning: 0.00002,
    or 0.000001 with `method: full`."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate decays after the warmup."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """Fraction of the steps over which the learning rate warms up. Default: 0.03."""
    warmup_steps: Whole | None = None
    """The warmup as a number of steps, instead of `warmupRatio`."""
    weight_decay: float = Field(0.0, ge=0)
    """Weight decay of AdamW, on matrices only: not on biases and norms."""
    max_grad_norm: float = Field(1.0, ge=0)
    """The gradient is clipped to this global norm; 0 turns clipping off."""
    gradient_checkpointing: bool = False
    """Activation checkpointing: recompute activations in the backward pass. Less memory, more time, the same result."""
    kernels: Literal["auto", "none", "liger"] | None = None
    """`auto` uses every optimization and fused kernel that the model supports, and `none` uses none. `liger` is
    `auto`, but needs a GPU and Liger, and prefers its RMSNorm to torch's. The result stays the same.
    Default: `auto`."""
    seed: Whole = 0
    """Seeds the order of the examples and the adapter's initialization."""
    report_to: list[Literal["tensorboard", "mlflow", "wandb"]] = Field([], max_length=3)
    """Where the sidecar sends each step's metrics. TensorBoard's files go to `tensorboard/` under `output.uri`."""

    rules = (at_most_one("warmupRatio", "warmupSteps"),)
