"""`spec.lora`: the LoRA adapter."""

from typing import Literal

from pydantic import Field

from tunelet_api.schema import Section
from tunelet_api.spec.values import Count, Name, Uri, readable


class Lora(Section):
    """The adapter's settings, which correspond to those of peft's `LoraConfig`."""

    rank: Count = 8
    """Rank of the LoRA matrices A and B."""
    alpha: Count = 32
    """The update is scaled by alpha / rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input. Above 0, the result depends on the node count and on packing."""
    targets: list[Name] = Field(["all-linear"], min_length=1, max_length=256)
    """Target modules: linear layers by the end of their name, such as `q_proj`. `all-linear` is all but the LM head,
    routers, routed experts and Mamba's `out_proj`. A name that matches nothing is a warning; no match at all fails
    the job."""
    experts: bool = False
    """Adapt each routed expert of a mixture of experts too."""
    rslora: bool = False
    """Scale the update by alpha / sqrt(rank) instead (rsLoRA)."""
    dora: bool = False
    """Train each weight's magnitude separately from its direction (DoRA)."""
    rank_pattern: dict[str, Count] = Field({}, max_length=256)
    """Other ranks for some layers, by the end of their name. The longest match wins."""
    alpha_pattern: dict[str, Count] = Field({}, max_length=256)
    """Other alphas for some layers, in the same way."""
    modules_to_save: list[Name] = Field([], max_length=256)
    """Modules to train in full and export with the adapter, by the end of their name, such as `lm_head`."""
    bias: Literal["none", "loraOnly", "all"] = "none"
    """Which of the model's biases are trained too: none, those of the adapted layers, or all."""
    init_from: Uri | None = None
    """A PEFT adapter to start from, named like `model.uri`, or an earlier job's `output.uri`. The settings here must
    give its layers the rank and scale that they have; other layers are initialized as usual."""

    rules = (readable("initFrom"),)
