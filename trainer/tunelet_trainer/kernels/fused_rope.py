"""Liger's RoPE kernel, for the attention modules whose `apply_rotary_pos_emb` computes what it does.

Many families have a function of that name, and some pair other channels or rotate the other way. So each module's own
function is compared with the kernel's formula, on the tables that the model passes to it and on random ones.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tunelet_model.compat.torch import patch_forward
from tunelet_model.compat.transformers import rope_function, with_rope_function
from tunelet_trainer.kernels import liger


def rotate(states: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int) -> Tensor:
    """Computes in plain torch what the kernel does to the first `rotary_dim` channels of each head.

    `states` is [batch, heads, tokens, head dim], and the tables are [batch, tokens, at least rotary_dim / 2].
    """
    half = rotary_dim // 2
    cos = cos[:, None, :, :half]
    sin = sin[:, None, :, :half]
    first, second, rest = states.split([half, half, states.shape[-1] - rotary_dim], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _rotary_dim(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """Returns how many channels this call rotates, or None if it computes anything else than `rotate`."""
    if kwargs or [getattr(argument, "ndim", None) for argument in args] != [4, 4, 3, 3]:
        return None
    generator = torch.Generator().manual_seed(0)
    query, key, random_cos, random_sin = (torch.randn(tensor.shape, generator=generator) for tensor in args)
    _, tokens, width = random_cos.shape
    if query.shape[2:] != key.shape[2:] or query.shape[2] != tokens or args[2].requires_grad:
        return None

    def agrees(rotary_dim: int, cos: Tensor, sin: Tensor) -> bool:
        expected = torch.cat(function(query, key, cos, sin), 1)
        return torch.allclose(rotate(torch.cat([query, key], 1), cos, sin, rotary_dim), expected, rtol=0, atol=1e-5)

    own_tables = [table.float().cpu() for table in args[2:]]
    for rotary_dim in (width, 2 * width):  # Most tables hold each angle twice.
        if rotary_dim % 2 or rotary_dim > query.shape[-1]:
            continue
        # The model's own tables show little where its angles are small.
        random_tables = [table[..., torch.arange(width) % (rotary_dim // 2)] for table in (random_cos, random_sin)]
        if agrees(rotary_dim, *own_tables) and agrees(rotary_dim, *random_tables):
            return rotary_dim
    return None


@contextmanager
def detect_rotary_dims(model: nn.Module) -> Iterator[dict[nn.Module, int]]:
    """Watches a pass. The dict receives the modules that the kernel suits, with the channels that each rotates."""
    seen: dict[nn.Module, set[int | None]] = {}

    def watch(module: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        seen.setdefault(module, set()).add(_rotary_dim(function, args, kwargs))
        return function(*args, **kwargs)

    rotary_dims: dict[nn.Module, int] = {}
    with ExitStack() as patches:
        for module in model.modules():
            function = rope_function(module)
            if function:
                patches.callback(patch_forward, module, module.forward)
                patch_forward(module, with_rope_function(module, partial(watch, module, function)))
        yield rotary_dims
    for module, (rotary_dim, *others) in seen.items():
        if rotary_dim and not others:
            rotary_dims[module] = rotary_dim


def patch_attention_modules(rotary_dims: dict[nn.Module, int]) -> None:
    """Switches these modules to the kernel."""
    for module, rotary_dim in rotary_dims.items():
        patch_forward(module, with_rope_function(module, partial(liger.rope, rotary_dim=rotary_dim)))
