"""Loads the frozen base model."""

from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec


def load_base(model_dir: Path, spec: Spec, device: torch.device) -> PreTrainedModel:
    """In evaluation mode: the model's own dropout would make the result depend on the layout."""
    dtype = spec.model.dtype
    if dtype == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = "bfloat16" if fast else "float32"
    try:
        model, info = AutoModelForCausalLM.from_pretrained(
            model_dir,
            dtype=getattr(torch, dtype),
            device_map={"": device},
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise JobError(Reason.MODEL_INVALID, f"{spec.model.uri} does not load: {error}") from error
    # transformers fills these with random values and only warns.
    if absent := sorted([*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])]):
        raise JobError(
            Reason.MODEL_INVALID,
            f"{spec.model.uri} lacks {len(absent)} of the weights that its config.json describes, such as {absent[0]}",
        )
    return model.requires_grad_(False).eval()


def recompute_activations(model: PreTrainedModel) -> None:
    """transformers' own switch works only in training mode, where some models' layers apply dropout."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise JobError(Reason.INVALID_SPEC, f"{type(model).__name__} does not support training.gradientCheckpointing")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
