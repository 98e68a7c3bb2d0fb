"""Loads the adapter or the projection that `initFrom` names, and validates it against this job's settings."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import RopeScaling
from tunelet_api.stored import TrainedOn
from tunelet_data.readers.files import DataFile
from tunelet_model.architecture import text_model_name, text_prefixes
from tunelet_model.compat.peft import matching_pattern
from tunelet_model.graph_prefix import PROJECTION
from tunelet_model.lora import scale_of
from tunelet_model.peft_layout import PREFIX, from_peft, peft_name, to_peft, without_duplicates
from tunelet_model.saved_adapter import published_config, published_key
from tunelet_model.train_model import TrainModel

# LoRA variants whose tensors have the usual names but another meaning.
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_qalora")


@contextmanager
def _reading(file: DataFile) -> Iterator[Path]:
    try:
        yield file.path
    except (AttributeError, KeyError, SafetensorError, TypeError, ValueError) as error:
        raise JobError(Reason.ADAPTER_INVALID, f"{file.name} does not load: {error!r}") from None


def _mismatch(file: DataFile, problem: str) -> JobError:
    return JobError(Reason.ADAPTER_INVALID, f"{file.name} does not fit this job: {problem}")


def _checked(file: DataFile, name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    if tensor.shape != shape:
        raise _mismatch(file, f"{name} has the shape {list(tensor.shape)}, where {list(shape)} is needed")
    if not tensor.isfinite().all():
        raise _mismatch(file, f"{name} has values that are not finite")
    return tensor.float()


def _is_of_tower(model: TrainModel, key: str) -> bool:
    """Whether an adapter's tensor belongs to a part of this model that text does not reach."""
    name = key.removeprefix(PREFIX)
    language_model = text_model_name(model.model)
    if not language_model or name.startswith(text_prefixes(model.model)):
        return False
    wrapper = language_model.rpartition(".")[0]
    parts = model.model.get_submodule(wrapper).named_children()
    return any(name.startswith(f"{wrapper}.{part}.".lstrip(".")) for part, _ in parts)


def tower_notices(model: TrainModel, weights: DataFile) -> list[str]:
    """Returns a notice if the adapter has trained factors for a tower. Those that are still 0 change nothing."""
    with _reading(weights) as path:
        stored = load_file(path)
    trained = [key for key in stored if _is_of_tower(model, key) and ".lora_B." in key and stored[key].any()]
    if not trained:
        return []
    example = min(trained).removeprefix(PREFIX)
    return [f"lora.initFrom also adapts layers that text never reaches, as in {example}; the new adapter lacks those"]


def check_rope_scaling(scaling: RopeScaling | None, trained_on: DataFile) -> list[str]:
    """Refuses a job that would drop the adapter's RoPE scaling. Returns a notice if the job sets another one."""
    with _reading(trained_on) as path:
        earlier = TrainedOn.model_validate_json(path.read_bytes()).rope_scaling
    if earlier is None or earlier == scaling:
        return []
    setting = f"model.ropeScaling: {json.dumps(earlier.plain())}"
    if scaling is None:
        raise JobError(Reason.ADAPTER_INVALID, f"lora.initFrom was trained with {setting}; set that in this job too")
    return [f"lora.initFrom was trained with another model.ropeScaling: {earlier.rope_type}, factor {earlier.factor:g}"]


def adapter_values(model: TrainModel, config_file: DataFile, weights: DataFile) -> dict[str, Tensor]:
    """Returns a peft adapter's tensors in float32, with the names and shapes of `model.trainable`."""
    with _reading(weights) as path:
        stored = without_duplicates(load_file(path))
    stored = {published_key(model.model, key): tensor for key, tensor in stored.items()}
    stored = {key: tensor for key, tensor in stored.items() if not _is_of_tower(model, key)}
    names_by_peft_key = {peft_name(name): name for name in model.trainable}
    unused = stored.keys() - names_by_peft_key.keys() - set(map(peft_name, model.exported_buffers))
    with _reading(config_file) as path:
        config = published_config(model.model, json.loads(path.read_bytes()))
        if config["peft_type"] != "LORA" or any(config.get(variant) for variant in _VARIANTS):
            raise _mismatch(config_file, "it is not a plain LoRA or DoRA adapter")
        problem = _settings_mismatch(model, config, {names_by_peft_key.get(key, "") for key in stored})
        if unused and not problem:
            example = min(unused).removeprefix(PREFIX)
            problem = f"{len(unused)} of its tensors, such as {example}, would not be trained"
        if problem:
            raise _mismatch(weights, f"{problem}. It was trained with lora: {json.dumps(_as_lora_section(config))}")
    tensors = {}
    for key in stored.keys() & names_by_peft_key.keys():
        name = names_by_peft_key[key]
        shape = model.trainable[name].shape
        peft_shape = to_peft(name, torch.empty(shape, device="meta")).shape
        tensors[name] = from_peft(name, _checked(weights, name, stored[key], peft_shape), shape[0])
    if not tensors:
        raise _mismatch(weights, "it is empty")
    return tensors


def _settings_mismatch(model: TrainModel, config: dict[str, Any], names: set[str]) -> str | None:
    """Returns how peft's `config` differs from the job's. The same tensors at another scale would be another model."""
    assert model.adapter
    if bool(config.get("use_dora")) != model.spec.lora.dora:
        return "lora.dora differs"
    for layer, scale in model.adapter.scales.items():
        for name in names & {f"{layer}.lora_A.weight", f"{layer}_lora_A"}:
            rank = _setting(config.get("rank_pattern"), layer, config["r"])
            alpha = _setting(config.get("alpha_pattern"), layer, config["lora_alpha"])
            stored_scale = scale_of(rank, alpha, config.get("use_rslora", False))
            if rank != model.trainable[name].shape[-2] or stored_scale != scale:
                return f"{layer} has another rank or scale"
    return None


def _as_lora_section(config: dict[str, Any]) -> dict[str, Any]:
    """Translates peft's `config` into a job's `lora` section. Module names lose their layer, to fit in a message."""

    def short(name: str) -> str:
        return re.sub(r"^.*\.\d+\.", "", name)

    def pattern(values: dict[str, int]) -> dict[str, int]:
        shortened = {short(name): value for name, value in values.items()}
        is_lossless = all(shortened[short(name)] == value for name, value in values.items())
        return shortened if is_lossless else values

    targets = config.get("target_modules") or []
    settings = {
        "rank": config["r"],
        "alpha": config["lora_alpha"],
        "rslora": config.get("use_rslora"),
        "dora": config.get("use_dora"),
        "experts": bool(config.get("target_parameters")),
        "bias": {"all": "all", "lora_only": "loraOnly"}.get(config.get("bias", "none")),
        "modulesToSave": sorted(set(map(short, config.get("modules_to_save") or ()))),
        "targets": [] if isinstance(targets, str) else sorted(set(map(short, targets))),
        "rankPattern": pattern(config.get("rank_pattern") or {}),
        "alphaPattern": pattern(config.get("alpha_pattern") or {}),
    }
    return {name: value for name, value in settings.items() if value}


def _setting(pattern: Any, layer: str, default: Any) -> Any:
    """Returns a layer's value in peft's `rank_pattern` or `alpha_pattern`."""
    return (pattern or {}).get(matching_pattern(pattern or {}, layer), default)


def projection_values(model: TrainModel, file: DataFile) -> dict[str, Tensor]:
    """Returns a graph projection's weight and bias in float32, with the names and shapes of `model.trainable`."""
    with _reading(file) as path:
        stored = load_file(path)
        tensors = {f"{PROJECTION}.{part}": stored[part] for part in ("weight", "bias")}
    return {name: _checked(file, name, tensor, model.trainable[name].shape) for name, tensor in tensors.items()}
