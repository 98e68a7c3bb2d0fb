"""Runs a model that is on the meta device, reading each weight when an operation uses it and dropping it afterwards.

So a forward pass needs the memory of one weight, whatever the model's size.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Read = Callable[[slice], Tensor]
"""Returns a slice of a weight's first dimension, in any dtype."""

_ALL = slice(None)
_CHUNK_OUT_FEATURES = 1024
_METADATA = (Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.ndim.__get__, Tensor.size, Tensor.dim)  # type: ignore[attr-defined]


class StreamedWeights(TorchFunctionMode):
    """While it is entered, each tensor in `reads` stands for the values that its function returns, on the CPU."""

    def __init__(self, reads: Mapping[Tensor, Read]) -> None:
        super().__init__()
        self._reads = {id(tensor): read for tensor, read in reads.items()}

    def _loaded(self, value: Any) -> Any:
        if isinstance(value, list | tuple) and any(id(item) in self._reads for item in value):
            return [self._loaded(item) for item in value]
        read = self._reads.get(id(value))
        return read(_ALL).to(value.dtype) if read else value

    def _row(self, weight: Tensor, index: int) -> Tensor:
        """Reads one token's embedding, or one expert's weight."""
        return self._reads[id(weight)](slice(index, index + 1))[0].to(weight.dtype)

    def _embedding(self, input_ids: Tensor, weight: Tensor) -> Tensor:
        rows = [self._row(weight, token) for token in input_ids.flatten().tolist()]
        return torch.stack(rows).view(*input_ids.shape, -1)

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Upcasts the weight in chunks, since a copy in float32 would triple its memory."""
        chunks = self._reads[id(weight)](_ALL).split(_CHUNK_OUT_FEATURES)
        outputs = torch.cat([functional.linear(inputs, chunk.to(inputs.dtype)) for chunk in chunks], dim=-1)
        return outputs if bias is None else outputs + self._loaded(bias)

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_method_of_weight = bool(args) and id(args[0]) in self._reads
        takes_weight = len(args) > 1 and id(args[1]) in self._reads
        if is_method_of_weight and func in _METADATA:
            return func(*args, **kwargs)
        if is_method_of_weight and func == Tensor.device.__get__:
            return torch.device("cpu")
        if is_method_of_weight and func is Tensor.__getitem__ and _is_scalar(args[1]):
            return self._row(args[0], int(args[1]))
        if takes_weight and func is functional.embedding:
            return self._embedding(args[0], args[1])
        if takes_weight and func is functional.linear:
            return self._linear(*args, **kwargs)
        return func(*map(self._loaded, args), **{name: self._loaded(value) for name, value in kwargs.items()})


def _is_scalar(index: object) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
