"""Merges an exported LoRA adapter into its base model, one tensor at a time."""

import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import PROJECTION_FILE, TRAINED_ON, TrainedOn
from tunelet_model.base import meta_model, save_configuration, stored_dtype
from tunelet_model.dequantization import stored_quantization
from tunelet_model.expert_lora import as_adapted
from tunelet_model.lora import scale_of
from tunelet_model.peft_layout import from_peft, peft_name
from tunelet_model.quantization import fake_quantize, quantizable
from tunelet_model.saved_adapter import SavedAdapter
from tunelet_model.weights import StoredWeights
from tunelet_pod.workdir import read
from tunelet_sidecar.export.shards import PushShard
from tunelet_sidecar.export.tensor_files import write_shards
from tunelet_sidecar.export.whole_model import as_in_base

_CHUNK_OUT_FEATURES = 1024


def refuse_if_quantized(model: Any, name: str) -> None:
    """Raises `JobError` if the base model `name` is stored in a format that cannot be dequantized."""
    method = stored_quantization(model)
    if method:
        raise JobError(
            Reason.INVALID_SPEC, f"{name} is stored quantized ({method}), and cannot be merged; name the original model"
        )


def _training_dtype(export: Path, model_dir: Path, spec: Spec) -> torch.dtype:
    """Returns the dtype that the frozen weights had in training."""
    trained_on = read(export / TRAINED_ON, TrainedOn)
    name = trained_on.dtype if trained_on else spec.model.dtype
    if name == "auto":
        return stored_dtype(model_dir) or torch.float32
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _add_lora(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float, magnitude: Tensor | None) -> None:
    """Adds `scale * lora_b @ lora_a` to `weight` in place. The sum is computed in float32 and rounded once.

    Shapes: `weight` [out, in], `lora_a` [rank, in], `lora_b` [out, rank]. With DoRA, each output feature's weights are
    then rescaled to the norm in `magnitude` [out].
    """
    for start in range(0, len(weight), _CHUNK_OUT_FEATURES):
        chunk = slice(start, start + _CHUNK_OUT_FEATURES)
        total = torch.addmm(weight[chunk].float(), lora_b[chunk], lora_a, alpha=scale)
        if magnitude is not None:
            total = total * (magnitude[chunk] / total.norm(dim=1))[:, None]
        weight[chunk] = total


class Merger:
    """Computes the merged model's weights on demand. `model` is on the meta device, and only supplies the structure."""

    def __init__(self, export: Path, model_dir: Path, spec: Spec) -> None:
        self._spec = spec.resolved()
        self._used_keys: set[str] = set()
        self.dtype = _training_dtype(export, model_dir, spec)
        self.model = meta_model(model_dir, self.dtype, spec.model.rope_scaling).requires_grad_(False)
        refuse_if_quantized(self.model, spec.model.uri)
        self._adapter = SavedAdapter(export, self.model)
        self.base = StoredWeights(model_dir, self.model, spec.model.uri)
        self._meta_tensors = self.model.state_dict(keep_vars=True)
        self._quantized_modules = quantizable(self.model) if spec.model.quantization else set()
        self.names = self._names_to_write()

    def _names_to_write(self) -> list[str]:
        """Returns one name for each set of tied weights, or unties them if the adapter has trained one of them."""
        tensors = self._meta_tensors
        name_counts = Counter(id(tensor) for tensor in tensors.values())
        tied_names = [name for name, tensor in tensors.items() if name_counts[id(tensor)] > 1]
        if any(peft_name(name) in self._adapter.keys for name in tied_names):
            for config in (self.model.config, self.model.config.get_text_config()):
                config.tie_word_embeddings = False
            return list(tensors)
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        return list(first_names.values())

    def _adapter_tensor(self, name: str) -> Tensor | None:
        """Reads a tensor of the adapter, if it has one by that name, and marks it as used."""
        key = peft_name(name)
        if key not in self._adapter.keys:
            return None
        self._used_keys.add(key)
        return self._adapter.read(key)

    def _scale(self, layer: str) -> float:
        config = self._adapter.config
        rank = config["rank_pattern"].get(layer, config["r"])
        alpha = config["alpha_pattern"].get(layer, config["lora_alpha"])
        return scale_of(rank, alpha, config["use_rslora"])

    def merged_weight(self, name: str) -> Tensor:
        """Returns the merged model's tensor `name`, with the shape and dtype that it has in `model`."""
        layer, _, attribute = name.rpartition(".")
        meta_tensor = self._meta_tensors[name]
        for key in (name, f"{layer}.base_layer.{attribute}"):  # One of `modulesToSave`, or a trained bias.
            trained = self._adapter_tensor(key)
            if trained is not None:
                return trained.to(meta_tensor.dtype)
        weight: Tensor = self.base.read(name, meta_tensor.dtype) if name in self.base else meta_tensor.detach()
        if peft_name(f"{name}_lora_A") in self._adapter.keys:
            self._merge_experts(name, weight)
        elif name.endswith(".weight"):
            self._merge_linear(layer, weight)
        return weight

    def _merge_experts(self, name: str, weight: Tensor) -> None:
        """Merges into fused experts' `weight` [experts, out, in] in place, if the adapter has factors for it."""
        lora_a = self._adapter_tensor(f"{name}_lora_A")
        lora_b = self._adapter_tensor(f"{name}_lora_B")
        if lora_a is None or lora_b is None:
            return
        lora_a = from_peft(f"{name}_lora_A", lora_a, len(weight))  # [experts, rank, in]
        lora_b = from_peft(f"{name}_lora_B", lora_b, len(weight))  # [experts, out, rank]
        for expert, expert_a, expert_b in zip(as_adapted(self.model, name, weight), lora_a, lora_b, strict=True):
            _add_lora(expert, expert_a, expert_b, self._scale(name), magnitude=None)

    def _merge_linear(self, layer: str, weight: Tensor) -> None:
        """Merges into a layer's `weight` [out, in] in place, if the adapter has factors for it."""
        module = self.model.get_submodule(layer)
        if isinstance(module, Conv1D):  # It stores [in, out].
            weight = weight.T
        quantization = self._spec.model.quantization
        if quantization and module in self._quantized_modules:  # The adapter was trained on the quantized values.
            weight.copy_(fake_quantize(weight, quantization))
        lora_a = self._adapter_tensor(f"{layer}.lora_A.weight")
        lora_b = self._adapter_tensor(f"{layer}.lora_B.weight")
        if lora_a is not None and lora_b is not None:
            magnitude = self._adapter_tensor(f"{layer}.lora_magnitude_vector")
            _add_lora(weight, lora_a, lora_b, self._scale(layer), magnitude)

    def check_all_used(self) -> None:
        """Raises `JobError` if one of the adapter's tensors went into no weight."""
        unused = self._adapter.keys - self._used_keys
        if unused:
            raise JobError(
                Reason.EXPORT_INVALID, f"{len(unused)} of the adapter's tensors fit no weight: {min(unused)}"
            )


def merge(export: Path, model_dir: Path, spec: Spec, target: Path, push: PushShard | None = None) -> None:
    """Writes the base model in `model_dir` with the adapter of `export` merged in, in the dtype of training."""
    target.mkdir(parents=True, exist_ok=True)
    merger = Merger(export, model_dir, spec)
    write_shards(as_in_base(merger.model, merger.names, merger.merged_weight, merger.base), target, push=push)
    merger.check_all_used()
    save_configuration(merger.model, merger.dtype, target)
    if (export / PROJECTION_FILE).exists():
        shutil.copyfile(export / PROJECTION_FILE, target / PROJECTION_FILE)
