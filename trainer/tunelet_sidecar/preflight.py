"""Builds the model without weights, to refuse in `stage` what does not fit it, before any weight is downloaded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_sidecar.inputs import Inputs
from tunelet_trainer.data.rows import DataFile
from tunelet_trainer.model.base import outline
from tunelet_trainer.model.experts import fused_experts
from tunelet_trainer.model.learner import Learner
from tunelet_trainer.model.lora import scale_of
from tunelet_trainer.model.peft_layout import PREFIX, from_peft, peft_name, to_peft
from tunelet_trainer.prefix import PROJECTION

# Kinds of LoRA whose tensors have the usual names and another meaning.
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_qalora")


def preflight(spec: Spec, model_dir: Path, inputs: Inputs, prefix_width: int | None, first_values: Path) -> list[str]:
    """Writes what `initFrom` gives to `first_values`, and returns the job's notices."""
    learner = Learner(outline(model_dir, spec), spec, prefix_width)
    given = _adapter(learner, *inputs.adapter) if inputs.adapter else {}
    given |= _projection(learner, inputs.projection) if inputs.projection else {}
    if given:
        save_file(given, first_values)
    notices = learner.adapter.notices if learner.adapter else []
    if spec.model.quantization and (experts := fused_experts(learner.model)):
        share = sum(map(_frozen_values, experts.values())) / _frozen_values(learner)
        notices.insert(0, f"The routed experts, {share:.0%} of the weights, are fused and stay unquantized")
    # They share a pod's termination message with its failure.
    return [notice.encode("ascii", "backslashreplace").decode()[:200] for notice in notices]


def _frozen_values(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not parameter.requires_grad)


@contextmanager
def _reading(file: DataFile) -> Iterator[Path]:
    try:
        yield file.path
    except (AttributeError, KeyError, SafetensorError, TypeError, ValueError) as error:
        raise JobError(Reason.ADAPTER_INVALID, f"{file.name} does not load: {error!r}") from None


def _misfit(file: DataFile, problem: str) -> JobError:
    return JobError(Reason.ADAPTER_INVALID, f"{file.name} does not fit this job: {problem}")


def _checked(file: DataFile, name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    if tensor.shape != shape:
        raise _misfit(file, f"{name} has the shape {list(tensor.shape)}, where {list(shape)} is needed")
    if not tensor.isfinite().all():
        raise _misfit(file, f"{name} has values that are not finite")
    return tensor.float()


def _adapter(learner: Learner, config_file: DataFile, weights: DataFile) -> dict[str, Tensor]:
    with _reading(weights) as path:
        stored = load_file(path)
    ours = {peft_name(name): name for name in learner.trained}
    with _reading(config_file) as path:
        _check_settings(learner, config_file, json.loads(path.read_bytes()), {ours.get(key, "") for key in stored})
    if foreign := stored.keys() - ours.keys() - set(map(peft_name, learner.exported_buffers)):
        problem = f"{len(foreign)} of its tensors, such as {min(foreign).removeprefix(PREFIX)}, would not be trained"
        raise _misfit(weights, f"{problem}; see lora.targets, experts, modulesToSave and bias")
    given = {}
    for key in stored.keys() & ours.keys():
        name, shape = ours[key], learner.trained[ours[key]].shape
        flattened = to_peft(name, torch.empty(shape, device="meta")).shape
        given[name] = from_peft(name, _checked(weights, name, stored[key], flattened), shape[0])
    if not given:
        raise _misfit(weights, "it is empty")
    return given


def _check_settings(learner: Learner, file: DataFile, config: dict[str, object], names: set[str]) -> None:
    """The same tensors under another scale would be another model."""
    assert learner.adapter
    if config["peft_type"] != "LORA" or any(config.get(variant) for variant in _VARIANTS):
        raise _misfit(file, "it is no plain LoRA or DoRA adapter")
    rslora, dora = bool(config.get("use_rslora")), bool(config.get("use_dora"))
    if dora != learner.spec.lora.dora:
        raise _misfit(file, f"it needs lora.dora: {json.dumps(dora)}")
    for layer, scale in learner.adapter.scales.items():
        for name in names & {f"{layer}.lora_A.weight", f"{layer}_lora_A"}:
            rank = _setting(config.get("rank_pattern"), layer, config["r"])
            alpha = _setting(config.get("alpha_pattern"), layer, config["lora_alpha"])
            if (rank, scale_of(rank, alpha, rslora)) != (learner.trained[name].shape[-2], scale):
                raise _misfit(file, f"for {layer} it needs rank: {rank}, alpha: {alpha}, rslora: {json.dumps(rslora)}")


def _setting(pattern: Any, layer: str, default: Any) -> Any:
    return (pattern or {}).get(get_pattern_key(pattern or {}, layer), default)


def _projection(learner: Learner, file: DataFile) -> dict[str, Tensor]:
    with _reading(file) as path:
        stored = load_file(path)
        found = {f"{PROJECTION}.{part}": stored[part] for part in ("weight", "bias")}
    return {name: _checked(file, name, tensor, learner.trained[name].shape) for name, tensor in found.items()}
