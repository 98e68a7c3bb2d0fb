"""`KernelPlan`: which optimizations a job's forward pass uses, and why it does without the others."""

import inspect
from dataclasses import dataclass

from transformers import PreTrainedModel

from tunelet_api.reasons import JobError, Reason
from tunelet_model.compat.transformers import needs_no_mask
from tunelet_model.train_model import TrainModel
from tunelet_trainer.kernels import rope
from tunelet_trainer.kernels.cross_entropy import LogitTransform


@dataclass(frozen=True)
class KernelPlan:
    """The trainer gets it from `probe.probe_kernels`, and the planner, which has no weights, from `expected_plan`."""

    packing: bool
    """Examples are packed, not padded."""
    varlen_attention: bool = False
    """Variable-length attention, which builds no mask."""
    shared_prefixes: bool = False
    blockwise_attention: bool = False
    """On a CPU, variable-length attention uses it for long sequences."""
    logit_transform: LogitTransform | None = None
    """Set if chunked cross-entropy replaces the head."""
    log_lines: tuple[str, ...] = ()
    """What is used, and why the rest is not."""
    notices: tuple[str, ...] = ()
    """One for each kernel that failed its self-check."""


def why_position_matters(model: PreTrainedModel) -> str | None:
    """Returns what makes an example's result depend on where in a packed or padded sequence it starts.

    No short trial shows that, since these count thousands of tokens by their index, and ignore `position_ids`.
    """
    config = model.config.get_text_config()
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        return "its attention's chunks would not start with each example"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention's temperature would depend on the examples before"
    return None


def why_no_varlen(train_model: TrainModel) -> str | None:
    """Returns what rules out variable-length attention, as far as the spec and the model's config tell."""
    model = train_model.model
    spec = train_model.spec
    if spec.model.attention == "flash":
        return None
    if spec.training.kernels == "none" and spec.parallel.context_parallel_size == 1:
        return "training.kernels is none"
    if not spec.data.packing:
        return "data.packing is off"
    if spec.model.attention != "auto":
        return f"model.attention is {spec.model.attention}"
    return _why_model_has_no_varlen(model)


def _why_model_has_no_varlen(model: PreTrainedModel) -> str | None:
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    other_types = layer_types - {"full_attention", "sliding_attention"}
    if other_types:
        return f"the model has layers of type {min(other_types)}"
    return None if needs_no_mask(model) else "the model needs an attention mask"


def _takes_position_ids(model: PreTrainedModel) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def why_no_context_parallel(model: PreTrainedModel) -> str | None:
    """Returns what keeps ranks from sharing a sequence, as far as the model's config tells."""
    cause = _why_model_has_no_varlen(model) or why_position_matters(model)
    if not cause and not _takes_position_ids(model):
        return "the model takes no position_ids"
    return cause


def check_context_parallel(train_model: TrainModel, trial_fault: str | None = None) -> None:
    """Refuses `contextParallel` unless tokens meet only in variable-length attention, and know their positions.

    Without `trial_fault`, which is what the probe has found, it goes by the model's config.
    """
    if train_model.spec.parallel.context_parallel_size == 1:
        return
    cause = why_no_context_parallel(train_model.model) or trial_fault
    if cause:
        advice = "Use contextParallel: 1, with training.gradientCheckpointing or a lower data.maxLength"
        raise JobError(Reason.INVALID_SPEC, f"parallel.contextParallel does not work here: {cause}. {advice}")


def why_no_shared_prefixes(train_model: TrainModel, packing: bool) -> str | None:
    """Returns what rules out shared prefixes, given variable-length attention."""
    if not packing:
        return "the examples are not packed"
    if train_model.spec.training.kernels == "none":
        return "training.kernels is none"
    if train_model.spec.lora.dropout:
        return "lora.dropout is drawn for each example"
    if train_model.prefix_width:
        return "each example begins with its own soft token"
    if rope.depends_on_length(train_model):
        return "the model's rotary embedding depends on each example's length"
    if not _takes_position_ids(train_model.model):
        return "the model takes no position_ids"
    return None


def expected_plan(train_model: TrainModel) -> KernelPlan:
    """Returns the plan that results if the probe finds nothing wrong. The model may be on the meta device."""
    spec = train_model.spec
    varlen = not why_no_varlen(train_model)
    packing = spec.data.packing and not why_position_matters(train_model.model)
    return KernelPlan(
        packing=packing,
        varlen_attention=varlen,
        shared_prefixes=varlen and not why_no_shared_prefixes(train_model, packing),
        logit_transform=None if spec.training.kernels == "none" else LogitTransform.from_config(train_model.model),
    )
