"""The module that a strategy is given: the base model with all that is trained on it, and its loss as the output.

It is built without values. A strategy takes it block by block from `fill`, and keeps what it wants of each before the
next is read, so that no process need ever hold the whole model.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunelet_api.spec import Spec
from tunelet_trainer.model import experts
from tunelet_trainer.model.base import compute_dtype, layers_of, recompute_activations, stored_quantization
from tunelet_trainer.model.first_values import first_value, row_lengths
from tunelet_trainer.model.lora import add_adapter
from tunelet_trainer.model.loss import MicroBatch, score
from tunelet_trainer.model.placement import plan_places
from tunelet_trainer.model.quantization import quantizable, quantized
from tunelet_trainer.model.weights import StoredWeights
from tunelet_trainer.prefix import PROJECTION

_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.default)(?=\.)")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Trained:
    path: str
    """In the learner. A strategy may put another object there."""
    shape: torch.Size
    """With all experts."""
    experts: range | None
    """Those of this process, if they are divided."""


class Learner(nn.Module):
    def __init__(
        self,
        model: PreTrainedModel,
        spec: Spec,
        prefix_width: int | None = None,
        device: torch.device = _CPU,
        rank: int = 0,
        route: experts.Route | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.device, self.dtype = spec, device, compute_dtype(spec, device)
        experts.check_experts(model, spec)
        self.model = model.requires_grad_(spec.method == "full")
        routed = experts.plain_experts(self)
        self.adapter = add_adapter(model, spec.lora) if spec.method == "lora" else None
        exported = dict(self.adapter.tensors if self.adapter else model.state_dict(keep_vars=True))
        if prefix_width:
            self.add_module(PROJECTION, nn.Linear(prefix_width, _embedding_width(model), device="meta"))
            exported |= dict(self.get_submodule(PROJECTION).named_parameters(PROJECTION))

        tensors = dict(self.named_parameters()) | dict(self.named_buffers())
        self._places = plan_places({path: t.shape for path, t in tensors.items()}, routed, spec.parallel, rank, device)
        paths = {id(tensor): path for path, tensor in tensors.items()}
        self.trained: dict[str, Trained] = {}
        self.exported_buffers: dict[str, str] = {}
        for name, tensor in exported.items():
            if (path := paths.pop(id(tensor), None)) is None:  # Tied to an earlier one.
                continue
            if isinstance(tensor, nn.Parameter):
                self.trained[name] = Trained(path, tensor.requires_grad_().shape, self._places[path].experts)
            else:
                self.exported_buffers[name] = path

        for path, module in routed.items() if not stored_quantization(model) else ():
            scales, name = self.adapter.scales if self.adapter else {}, path.removeprefix("model.")
            own = {stack: scales[f"{name}.{stack}"] for stack in experts.STACKS if f"{name}.{stack}" in scales}
            experts.take_over(module, own, self.dtype, route)
        if spec.training.gradient_checkpointing:
            recompute_activations(model)
        # The model's own dropout would make the result depend on the layout.
        self.eval()
        self._set_dropout(True)

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            soft_tokens = self.get_submodule(PROJECTION)(batch["vectors"]) if "vectors" in batch else None
            return score(self.model, batch, soft_tokens)

    def _set_dropout(self, active: bool) -> None:
        for module in self.modules():
            if isinstance(module, LoraLayer):
                module.lora_dropout.train(active)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._set_dropout(False)
        with torch.no_grad():
            yield
        self._set_dropout(True)

    def divided_experts(self) -> set[nn.Parameter]:
        return {parameter for path, parameter in self.named_parameters() if self._places[path].experts}

    def draw_from(self, weights: StoredWeights | None, given: Mapping[str, Tensor]) -> None:
        """`weights` is for a skeleton. `given` has the values that `initFrom` gives, by name."""
        self._weights, self._given = weights, given

    def fill(self) -> Iterator[nn.Module]:
        """Yields each layer once it has its values, and at last itself, with all that lies outside the layers."""
        names = {trained.path: name for name, trained in self.trained.items()}
        waiting = dict(self.named_parameters()) | dict(self.named_buffers())
        to_quantize = quantizable(self.model) if self.spec.model.quantization else set()
        for prefix, block in (*((f"{path}.", layer) for path, layer in layers_of(self).items()), ("", self)):
            own = {path: waiting.pop(path) for path in list(waiting) if path.startswith(prefix)}
            magnitudes = [path for path in own if "lora_magnitude_vector" in path]
            for path in (path for path in own if path not in magnitudes):
                self._set(path, own[path], names.get(path))
            self._quantize(block, to_quantize)
            for path in magnitudes:
                self._set(path, own[path], names[path])
            own.clear()  # Or it would keep alive what the strategy lets go of.
            yield block

    def starting_value(self, name: str) -> Tensor:
        """Of a trained parameter under `method: full`, read once more."""
        path = self.trained[name].path
        return self._value(path, torch.empty(0, device="meta"), name)

    def _value(self, path: str, tensor: Tensor, name: str | None) -> Tensor:
        rows, stored_name = self._places[path].rows, _WRAPPERS.sub("", path.removeprefix("model."))
        if name and name in self._given:
            return self._given[name][rows].clone()
        if "lora_magnitude_vector" in path:
            return row_lengths(self.get_submodule(path.partition(".lora_magnitude_vector")[0]))
        if self._weights is not None and stored_name in self._weights:
            return self._weights.read(stored_name, tensor.dtype, rows)
        if name and tensor.is_meta:
            return first_value(name, self.trained[name].shape, self.spec.training.seed)[rows].clone()
        return tensor.detach()

    def _set(self, path: str, tensor: Tensor, name: str | None) -> None:
        """In the same object, which tied modules share. What is trained is float32."""
        if self._weights is None and name is None:
            return
        value = self._value(path, tensor, name).to(self._places[path].device, torch.float32 if name else tensor.dtype)
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(value, requires_grad=bool(name)) if is_parameter else value)

    def _quantize(self, block: nn.Module, waiting: set[nn.Module]) -> None:
        for path, linear in [(path, module) for path, module in block.named_modules() if module in waiting]:
            assert self.spec.model.quantization
            block.set_submodule(path, quantized(linear, self.spec.model.quantization, self.dtype))
            waiting.remove(linear)
            if path.endswith(".base_layer"):  # Its weight is no longer a Conv1D's transposed one.
                for module in block.get_submodule(path.removesuffix(".base_layer")).modules():
                    vars(module).update({"fan_in_fan_out": False} if "fan_in_fan_out" in vars(module) else {})

    def describe(self, folder: Path, model_name: str, revision: str | None) -> None:
        """Writes the configuration that an export needs beside the weights."""
        if self.adapter:
            self.adapter.config.base_model_name_or_path, self.adapter.config.revision = model_name, revision
            self.adapter.config.save_pretrained(folder)
            return
        config = self.model.config
        config.dtype, config.architectures = self.dtype, [type(self.model).__name__]
        vars(config).pop("quantization_config", None)
        config.save_pretrained(folder)
        # Not `save_pretrained`, which refuses settings that many published models have.
        self.model.generation_config.to_json_file(folder / "generation_config.json")


def _embedding_width(model: PreTrainedModel) -> int:
    return int(model.get_input_embeddings().weight.shape[1])
