"""Builds the model without weights, to refuse in `stage` what does not fit it, before any weight is downloaded."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from tunelet_api.spec import Spec
from tunelet_sidecar.inputs import Inputs
from tunelet_sidecar.merge import refuse_if_quantized
from tunelet_sidecar.starting_point import adapter_values, projection_values
from tunelet_trainer.model.base import outline
from tunelet_trainer.model.experts import fused_experts
from tunelet_trainer.model.learner import Learner


def preflight(spec: Spec, model_dir: Path, inputs: Inputs, prefix_width: int | None, first_values: Path) -> list[str]:
    """Writes what `initFrom` gives to `first_values`, and returns the job's notices."""
    learner = Learner(outline(model_dir, spec), spec, prefix_width)
    if spec.output.merged:
        refuse_if_quantized(learner.model, spec.model.uri)
    given = adapter_values(learner, *inputs.adapter) if inputs.adapter else {}
    given |= projection_values(learner, inputs.projection) if inputs.projection else {}
    if given:
        save_file(given, first_values)
    notices = learner.adapter.notices if learner.adapter else []
    if spec.model.quantization and (experts := fused_experts(learner.model)):
        share = sum(map(_frozen_values, experts.values())) / _frozen_values(learner)
        notices.insert(0, f"The routed experts, {share:.0%} of the weights, are fused and stay unquantized")
    if inputs.adapter and prefix_width and not inputs.projection:
        notices.append(
            "The adapter goes on from lora.initFrom, but the projection starts afresh: see graphPrefix.initFrom"
        )
    return notices


def _frozen_values(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not parameter.requires_grad)
