"""An all-to-all with a gradient, for expert and context parallelism."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, send_splits: list[int], receive_splits: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.reverse = (receive_splits, send_splits, group)
        received = rows.new_empty(sum(receive_splits), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), receive_splits, send_splits, group)
        return received

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        return exchange(grad_output, *ctx.reverse), None, None, None


exchange: Callable[[Tensor, list[int], list[int], dist.ProcessGroup], Tensor] = _AllToAll.apply
"""Exchanges rows of the first dimension. The splits say how many go to each rank, and how many come from each."""
