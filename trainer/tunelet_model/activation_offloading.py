"""Activation offloading: the input that a checkpointed layer saves waits in pinned host memory for the backward pass.

The copies are queued on the stream that computes. So they need no events, and the host does not wait for them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tunelet_model.base import layers_of
from tunelet_model.compat.torch import patch_forward

# torch rounds pinned allocations up to a power of two, and keeps them. Blocks of one such size waste little, and serve
# a micro-batch of any length.
_BLOCK_BYTES = 2**24


class _Offloaded(NamedTuple):
    blocks: list[Tensor]
    shape: torch.Size
    device: torch.device


def _pack(offloaded_id: int, tensor: Tensor) -> Tensor | _Offloaded:
    if id(tensor) != offloaded_id:  # Such as a mask, which all layers share.
        return tensor
    parts = tensor.detach().flatten().split(_BLOCK_BYTES // tensor.itemsize)
    blocks = [torch.empty(len(part), dtype=part.dtype, pin_memory=True) for part in parts]
    for block, part in zip(blocks, parts, strict=True):
        block.copy_(part, non_blocking=True)
    return _Offloaded(blocks, tensor.shape, tensor.device)


def _unpack(saved: Tensor | _Offloaded) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    tensor = torch.empty(saved.shape, dtype=saved.blocks[0].dtype, device=saved.device)
    for part, block in zip(tensor.view(-1).split(len(saved.blocks[0])), saved.blocks, strict=True):
        part.copy_(block, non_blocking=True)
    return tensor


def _offloading_forward(checkpointed: Callable[..., object], *args: object, **kwargs: object) -> object:
    # `checkpoint` holds on to keyword arguments itself, where no hook sees them.
    args = args or (kwargs.pop("hidden_states"),)
    # The hooks live until the backward pass, so they must not refer to the tensor.
    with torch.autograd.graph.saved_tensors_hooks(partial(_pack, id(args[0])), _unpack):
        return checkpointed(*args, **kwargs)


def offload_activations(model: nn.Module) -> None:
    """Offloads the hidden states that go into each decoder layer. The layers must be checkpointed, and on a GPU."""
    for layer in layers_of(model).values():
        patch_forward(layer, partial(_offloading_forward, layer.forward))
