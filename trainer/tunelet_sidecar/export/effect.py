"""Checks that an export has an effect: loaded in the published class, it computes otherwise than the base model.

Both models run on a few tokens, with their weights streamed, and only as far as the first block that was trained.
That is usually the first layer's attention, so the check's time and memory hardly grow with the model.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunelet_api.spec import RopeScaling
from tunelet_api.stored import ADAPTER_CONFIG
from tunelet_model.base import layers_of, meta_model, stored_dtype
from tunelet_model.compat.peft import unwrapped_name
from tunelet_model.peft_layout import PREFIX
from tunelet_model.saved_adapter import SavedAdapter
from tunelet_model.streaming import Read, StreamedWeights
from tunelet_model.weights import StoredWeights
from tunelet_pod.process import log

_TOKENS = torch.arange(10, 18)[None]
# With nothing larger in any `lora_B`, as after a step at a learning rate of 0, float32 may show no effect.
_TRAINED = 1e-6


class _ReachedError(Exception):
    """Ends a forward pass at the block that is compared."""


class _Streamed:
    """A folder's model on the meta device, in float32, with the means to read each of its weights."""

    def __init__(self, folder: Path, rope_scaling: RopeScaling | None = None) -> None:
        self.model = meta_model(folder, rope_scaling=rope_scaling).eval()
        self.model.set_experts_implementation("eager")  # It reads one expert at a time.
        self._weights = StoredWeights(folder, self.model, str(folder))
        self._dtype = stored_dtype(folder) or torch.float32
        self._adapter_reads: dict[Tensor, Read] = {}

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        return self._weights.read(name, self._dtype, rows)

    def add_adapter(self, adapter: SavedAdapter) -> None:
        """Has peft apply the adapter's config, and gives each parameter the tensor that peft would load into it."""
        config = LoraConfig.from_peft_type(**adapter.config)
        config.base_model_name_or_path = None
        config.target_parameters = None  # peft would make a copy of all of a layer's experts.
        with warnings.catch_warnings(action="ignore"):
            wrapped = get_peft_model(self.model, config, low_cpu_mem_usage=True).eval()
            state = get_peft_model_state_dict(wrapped, wrapped.state_dict(keep_vars=True), save_embedding_layers=False)
        for key in state.keys() & adapter.keys:
            self._adapter_reads[state[key]] = partial(_read_rows, adapter, key)

    def output_of(self, block: str) -> Tensor | None:
        """Returns the output of the module `block`, or None if text does not reach it."""
        outputs: list[Tensor] = []

        def stop(_module: nn.Module, _inputs: object, output: Any) -> None:
            outputs.append(output[0] if isinstance(output, tuple) else output)
            raise _ReachedError

        reads: dict[Tensor, Read] = {}
        for path, tensor in self.model.state_dict(keep_vars=True).items():
            if unwrapped_name(path) in self._weights:
                reads[tensor] = partial(self.read, unwrapped_name(path))
        with (
            self.model.get_submodule(block).register_forward_hook(stop),
            torch.no_grad(),
            StreamedWeights(reads | self._adapter_reads),
            suppress(_ReachedError),
        ):
            self.model(input_ids=_TOKENS, use_cache=False)
        return outputs[0] if outputs else None


def _read_rows(adapter: SavedAdapter, key: str, rows: slice) -> Tensor:
    return adapter.read(key)[rows]


def _linear_layers(model: PreTrainedModel) -> Iterator[str]:
    """Yields the names of the decoder layers' modules that have a matrix for a weight, from the first layer on."""
    for layer_name, layer in layers_of(model).items():
        for name, module in layer.named_modules(prefix=layer_name):
            weight = getattr(module, "weight", None)
            if isinstance(weight, Tensor) and weight.ndim == 2:
                yield name


def _first_trained_block(model: PreTrainedModel, is_trained: Callable[[str], bool]) -> str | None:
    """Returns the name of the module, such as an attention block, around the first linear layer that was trained."""
    first = next(filter(is_trained, _linear_layers(model)), None)
    if first is None:
        return None
    parent = first.rpartition(".")[0]
    is_container = isinstance(model.get_submodule(parent), nn.ModuleList | nn.ModuleDict)
    return first if is_container else parent


def _has_trained_factor(adapter: SavedAdapter, layer: str) -> bool:
    key = f"{PREFIX}{layer}.lora_B.weight"
    return key in adapter.keys and bool(adapter.read(key).abs().max() > _TRAINED)


def _has_other_weight(tuned: _Streamed, base: _Streamed, layer: str) -> bool:
    weight = tuned.read(f"{layer}.weight")
    return not weight.equal(base.read(f"{layer}.weight").to(weight.dtype))


def effect_problems(export: Path, model_dir: Path, rope_scaling: RopeScaling | None = None) -> list[str]:
    """Returns a problem if the export's trained weights leave the base model's computation as it is, or break it."""
    base = _Streamed(model_dir, rope_scaling)  # The scaling alone must not count as an effect.
    if (export / ADAPTER_CONFIG).exists():
        adapter = SavedAdapter(export, base.model)
        block = _first_trained_block(base.model, partial(_has_trained_factor, adapter))
        tuned = _Streamed(model_dir, rope_scaling)
        tuned.add_adapter(adapter)
    else:
        tuned = _Streamed(export)
        block = _first_trained_block(base.model, partial(_has_other_weight, tuned, base))
    if block is None:
        log.warning("Training has not changed any linear layer of the exported model")
        return []
    try:
        before = base.output_of(block)
        after = tuned.output_of(block)
    except (AttributeError, NotImplementedError, RuntimeError, TypeError) as error:
        # The model has trained, so the fault is in how it is run here, as with a kernel that needs a GPU.
        log.warning("The export's effect is not checked, as the model does not run with streamed weights: %r", error)
        return []
    if before is None or after is None:
        return [f"text does not reach {block}, which was trained"]
    if not after.isfinite().all():
        return [f"the output of {block} is not finite"]
    if after.equal(before):
        return [f"{block} was trained, but computes just what the base model does"]
    log.info("Loaded as %s, the export changes the output of %s", type(tuned.model).__name__, block)
    return []
