"""`LayerwiseLoader`: materializes a `TrainModel` that was built on the meta device, one layer at a time.

A strategy shards each layer before the next is read, so no rank ever needs to hold the whole model.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from tunelet_model.base import layers_of
from tunelet_model.compat.peft import DORA_MAGNITUDE, unwrapped_name
from tunelet_model.initialization import initial_magnitude, initial_value
from tunelet_model.quantization import quantizable, quantize_block
from tunelet_model.range_reader import ALONE, Readers
from tunelet_model.train_model import TrainModel
from tunelet_model.weights import StoredWeights
from tunelet_pod import heartbeat


class LayerwiseLoader:
    """Loads the base model's weights, quantizes them if the job says so, and initializes the new parameters."""

    def __init__(
        self,
        train_model: TrainModel,
        weights: StoredWeights | None,
        initial_weights: Mapping[str, Tensor],
        same_experts: Readers = ALONE,
    ) -> None:
        """Without `weights`, the base model is loaded already. `initial_weights` are those of `initFrom`, by name.

        `same_experts` are the ranks that hold the same experts as this one, under expert parallelism.
        """
        self._same_experts = same_experts
        self.train_model = train_model
        self._weights = weights
        self._initial_weights = initial_weights
        self._trainable_names = {parameter.path: name for name, parameter in train_model.trainable.items()}

    def blocks(self) -> Iterator[nn.Module]:
        """Yields each decoder layer once it is materialized, and last the whole model, once the rest of it is too."""
        train_model = self.train_model
        quantization = train_model.spec.model.quantization
        pending = dict(train_model.named_parameters()) | dict(train_model.named_buffers())
        to_quantize = quantizable(train_model.model) if quantization else set()
        blocks = {f"{path}.": layer for path, layer in layers_of(train_model).items()}
        blocks[""] = train_model
        unassigned = list(pending)
        paths_of = {}
        for prefix in blocks:
            paths_of[prefix] = [path for path in unassigned if path.startswith(prefix)]
            unassigned = [path for path in unassigned if not path.startswith(prefix)]
        with self._reading_ahead(path for paths in paths_of.values() for path in paths):
            for prefix, block in blocks.items():
                for path in paths_of[prefix]:
                    if DORA_MAGNITUDE not in path:
                        self._materialize(path, pending.pop(path))
                if quantization:
                    quantize_block(block, to_quantize, quantization, train_model.dtype)
                for path in paths_of[prefix]:
                    if DORA_MAGNITUDE in path:  # It is computed from the quantized weight.
                        self._materialize(path, pending.pop(path))
                heartbeat.send()
                yield block

    def _stored_name(self, path: str) -> str | None:
        """Returns the base model's weight that the tensor at `path` starts as, if it starts as one."""
        name = unwrapped_name(path.removeprefix("model."))
        is_initialized = self._trainable_names.get(path) in self._initial_weights or DORA_MAGNITUDE in path
        if is_initialized or self._weights is None or name not in self._weights:
            return None
        return name

    def _reading_ahead(self, paths: Iterable[str]) -> AbstractContextManager[None]:
        if self._weights is None:
            return nullcontext()
        reads = []
        for path in paths:
            name = self._stored_name(path)
            if name:
                reads.append((name, self.train_model.locations[path].local_slice))
        return self._weights.reading_ahead(reads, self._same_experts)

    @property
    def fetches_weights(self) -> bool:
        """Whether the weights are read by range, so that `read_again` would fetch them again."""
        return self._weights is not None and not self._weights.is_in_place

    def load_all(self) -> None:
        """Materializes the whole model, for a caller that shards nothing."""
        for _block in self.blocks():
            pass

    def read_again(self, name: str) -> Tensor:
        """Returns the initial float32 value of a trainable parameter under `method: full`."""
        return self._value(self.train_model.trainable[name].path, torch.empty(0, device="meta"))

    def _value(self, path: str, tensor: Tensor) -> Tensor:
        """Returns what the tensor at `path` starts as. Of sharded experts, it has only this rank's."""
        train_model = self.train_model
        name = self._trainable_names.get(path)
        experts = train_model.locations[path].local_slice
        stored_name = self._stored_name(path)
        if name and name in self._initial_weights:
            return self._initial_weights[name][experts].clone()
        if DORA_MAGNITUDE in path:
            return initial_magnitude(train_model.get_submodule(path.partition(DORA_MAGNITUDE)[0]))
        if self._weights is not None and stored_name:
            return self._weights.read(stored_name, tensor.dtype, experts)
        if name and tensor.is_meta:
            full = initial_value(name, train_model.trainable[name].shape, train_model.spec.training.seed)
            return full[experts].clone()
        return tensor.detach()

    def _materialize(self, path: str, tensor: Tensor) -> None:
        """Swaps the value into the same object, which tied modules share. Trainable parameters are float32."""
        is_trainable = path in self._trainable_names
        if self._weights is None and not is_trainable:
            return
        dtype = torch.float32 if is_trainable else tensor.dtype
        value = self._value(path, tensor).to(self.train_model.locations[path].device, dtype)
        if isinstance(tensor, nn.Parameter):
            value = nn.Parameter(value, requires_grad=is_trainable)
        torch.utils.swap_tensors(tensor, value)
