"""`TrainModel`: the root module that a strategy shards. It holds the base model, the adapter and the graph prefix.

It is built on the meta device, and `LayerwiseLoader` then materializes it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunelet_api.spec import Spec
from tunelet_api.stored import TRAINED_ON, TrainedOn
from tunelet_model import moe
from tunelet_model.activation_checkpointing import apply_activation_checkpointing, checkpoint_activations
from tunelet_model.architecture import drop_encoders, text_prefixes
from tunelet_model.base import compute_dtype, embedding_width, save_configuration
from tunelet_model.compat.peft import set_lora_dropout
from tunelet_model.graph_prefix import PROJECTION
from tunelet_model.layer_norm import patch_layer_norms
from tunelet_model.lora import add_adapter
from tunelet_model.quantization import patch_stored_layers
from tunelet_model.sharding import plan_locations

T = TypeVar("T")

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TrainableParameter:
    """Describes a parameter without referring to it, since a strategy may replace the object."""

    path: str
    """For `TrainModel.get_parameter`."""
    shape: torch.Size
    """The unsharded shape, with all experts."""
    experts: range | None
    """This rank's experts, if expert parallelism shards the parameter."""


class TrainModel(nn.Module):
    """A tensor has a path, which leads to it from this module, and a name, which checkpoints and exports use."""

    def __init__(
        self,
        model: PreTrainedModel,
        spec: Spec,
        prefix_width: int | None = None,
        device: torch.device = _CPU,
        rank: int = 0,
        dispatch: moe.Dispatch | None = None,
    ) -> None:
        """Changes `model` in place. `prefix_width` is the size of a graph embedding, if the job has a prefix."""
        super().__init__()
        self.spec = spec
        self.device = device
        self.dtype = compute_dtype(spec, device)
        self.prefix_width = prefix_width
        moe.check_experts(model, spec)
        self.model = model.requires_grad_(False)
        routed = moe.plain_experts(self)
        self.adapter = add_adapter(model, spec.lora) if spec.method == "lora" else None
        drop_encoders(model)
        if self.adapter:
            exported = dict(self.adapter.tensors)
            self.adapter.tensors.clear()  # FSDP replaces the parameters, and these would stay alive, unsharded.
        else:
            reached = text_prefixes(model)
            state = model.state_dict(keep_vars=True)
            exported = {name: tensor for name, tensor in state.items() if name.startswith(reached)}
        if prefix_width:
            self.add_module(PROJECTION, nn.Linear(prefix_width, embedding_width(model), device="meta"))
            exported |= dict(self.get_submodule(PROJECTION).named_parameters(PROJECTION))

        self.trainable: dict[str, TrainableParameter] = {}
        """By name."""
        self.exported_buffers: dict[str, str] = {}
        """Each buffer's path, by its name."""
        tensors = dict(self.named_parameters()) | dict(self.named_buffers())
        shapes = {path: tensor.shape for path, tensor in tensors.items()}
        self.locations = plan_locations(shapes, routed, spec.parallel, rank, device)
        """By path."""
        self._register_exported(exported, tensors)

        for path, experts in routed.items():
            self._patch_moe_block(path, experts, dispatch)
        patch_stored_layers(model, self.dtype)
        if device.type == "cpu" and self.dtype != torch.float32:
            patch_layer_norms(model)
        if spec.training.gradient_checkpointing:
            apply_activation_checkpointing(model)
        # The base model's dropout would make the result depend on the layout.
        self.eval()
        set_lora_dropout(self, True)

    def _register_exported(self, by_name: dict[str, Tensor], by_path: dict[str, Tensor]) -> None:
        """Records the tensors that an export holds, and makes the parameters among them trainable."""
        paths = {id(tensor): path for path, tensor in by_path.items()}
        for name, tensor in by_name.items():
            path = paths.pop(id(tensor), None)
            if path is None:  # It is tied to an earlier one.
                continue
            if isinstance(tensor, nn.Parameter):
                tensor.requires_grad_()
                self.trainable[name] = TrainableParameter(path, tensor.shape, self.locations[path].experts)
            else:
                self.exported_buffers[name] = path

    def _patch_moe_block(self, path: str, experts: nn.Module, dispatch: moe.Dispatch | None) -> None:
        name = path.removeprefix("model.")
        all_scales = self.adapter.scales if self.adapter else {}
        stacks = moe.stacks_of(experts)
        scales = {stack: all_scales[f"{name}.{stack}"] for stack in stacks if f"{name}.{stack}" in all_scales}
        moe.patch_experts(experts, scales, self.dtype, dispatch)
        moe.patch_block(self.get_submodule(path.rpartition(".")[0]))
        if self.spec.parallel.zero_stage == 3 and not self.spec.training.gradient_checkpointing:
            checkpoint_activations(experts)  # The backward pass would otherwise keep every layer's gathered experts.

    def forward(self, compute: Callable[[], T]) -> T:
        """Runs `compute`, which calls this module's children, under autocast.

        FSDP and DeepSpeed hook the root module's forward pass, so all that uses a weight must happen inside it.
        """
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            return compute()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turns off gradients and the adapter's dropout."""
        set_lora_dropout(self, False)
        with torch.no_grad():
            yield
        set_lora_dropout(self, True)

    def sharded_expert_parameters(self) -> set[nn.Parameter]:
        """Returns the parameters that expert parallelism shards."""
        return {parameter for path, parameter in self.named_parameters() if self.locations[path].experts}

    def save_config(self, folder: Path, model_name: str, revision: str | None, fingerprint: str | None = None) -> None:
        """Writes the configuration that an export needs beside the weights."""
        trained_on = TrainedOn.model_validate({"name": model_name, "dtype": str(self.dtype).removeprefix("torch.")})
        trained_on.fingerprint = fingerprint
        trained_on.rope_scaling = self.spec.model.rope_scaling
        (folder / TRAINED_ON).write_text(trained_on.model_dump_json(exclude_none=True) + "\n", encoding="utf-8")
        if self.adapter:
            self.adapter.config.base_model_name_or_path = model_name
            self.adapter.config.revision = revision
            self.adapter.config.save_pretrained(folder)
        else:
            save_configuration(self.model, self.dtype, folder)
