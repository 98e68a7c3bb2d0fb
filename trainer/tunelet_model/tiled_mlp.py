"""A tiled MLP: it runs on a few tokens at a time, and the backward pass recomputes one such tile at a time.

All tiles are in one autograd graph, so a weight's gradient arrives once, as FSDP and DeepSpeed expect.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunelet_model.base import layers_of
from tunelet_model.compat.torch import patch_forward

_is_untiled = ContextVar("is_untiled", default=False)


def _is_dense_mlp(module: nn.Module) -> bool:
    """Returns whether the module is an MLP that maps each token by itself, and takes nothing else."""
    if not type(module).__name__.endswith("MLP") or hasattr(module, "experts"):
        return False
    if any(isinstance(part, nn.Conv1d) for part in module.modules()):
        return False
    return len(inspect.signature(type(module).forward).parameters) == 2


def dense_mlps(module: nn.Module) -> list[nn.Module]:
    """Returns the MLPs in a decoder layer that can be tiled. Shared experts are among them, and routed ones not."""
    if _is_dense_mlp(module):
        return [module]
    return [mlp for name, child in module.named_children() if name != "experts" for mlp in dense_mlps(child)]


def _tiled_forward(forward: Callable[[Tensor], Tensor], fixed_tiles: int | None, hidden: Tensor) -> Tensor:
    """Maps `hidden`, [..., width], in tiles of at most `width` tokens, or in `fixed_tiles` tiles."""
    width = hidden.shape[-1]
    tokens = hidden.numel() // width
    tiles = fixed_tiles or math.ceil(tokens / width)
    if tiles <= 1 or _is_untiled.get():
        return forward(hidden)
    flat = hidden.reshape(1, tokens, width)
    if tokens < tiles:  # Not every kernel takes an empty input.
        flat = nn.functional.pad(flat, (0, 0, 0, tiles - tokens))
    size, larger = divmod(flat.shape[1], tiles)
    # Not `tensor_split`, whose backward pass makes a gradient of the whole size for each tile.
    parts = flat.split([size + 1] * larger + [size] * (tiles - larger), dim=1)
    output = torch.cat([checkpoint(forward, part, use_reentrant=False) for part in parts], dim=1)
    if tokens < tiles:
        output = output[:, :tokens]
    return output.view(*hidden.shape[:-1], -1)


def tile_mlps(model: nn.Module, fixed_tiles: int | None = None) -> None:
    """Tiles the forward pass that each dense MLP has now, which may be a fused one.

    ZeRO-3 gathers a linear layer's weight whenever that is called. So there all ranks need the same `fixed_tiles`,
    however many tokens each has.
    """
    for layer in layers_of(model).values():
        for mlp in dense_mlps(layer):
            patch_forward(mlp, partial(_tiled_forward, mlp.forward, fixed_tiles))


@contextmanager
def untiled() -> Iterator[None]:
    """Has the MLPs run whole, as suits generation with its few tokens in each pass."""
    token = _is_untiled.set(True)
    try:
        yield
    finally:
        _is_untiled.reset(token)
