"""Moves tokens to their experts' rows and back: the gather before the experts, and the weighted sum after them.

A token has one row for each of its top-k experts, and the rows are sorted by expert. Both directions only read by
index. Autograd's own backward pass would scatter, which takes more passes over memory, and on a GPU adds floats
atomically, in an order that differs from run to run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


def _inverse(order: Tensor) -> Tensor:
    positions = torch.arange(len(order), device=order.device)
    return torch.empty_like(order).scatter_(0, order, positions)


@dataclass(frozen=True)
class Permutation:
    """A stable sort by expert. Both tensors are [rows]."""

    order: Tensor
    """For each sorted row, where it was before."""
    inverse: Tensor
    """For each row as it was before, where it is when sorted."""

    @classmethod
    def sorting(cls, expert_of_row: Tensor) -> Self:
        order = expert_of_row.argsort(stable=True)
        return cls(order, _inverse(order))

    def inverted(self) -> "Permutation":
        return Permutation(self.inverse, self.order)


def weighted_sum(rows: Tensor, row_of_choice: Tensor, weights: Tensor | None) -> Tensor:
    """Sums each token's rows, times the router's `weights` if there are any: [rows, hidden] to [tokens, hidden].

    `row_of_choice` and `weights` are [tokens, top k].
    """
    chosen: Tensor = rows.index_select(0, row_of_choice.flatten()).unflatten(0, row_of_choice.shape)
    if weights is not None:
        chosen = chosen * weights[..., None]
    return chosen.sum(1).to(rows.dtype)


def weighted_sum_backward(
    grad_output: Tensor, rows: Tensor, row_of_choice: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `weighted_sum`'s `rows` and `weights`."""
    choices = row_of_choice.flatten()
    order = _inverse(choices)
    grad_of_row = grad_output.index_select(0, order // weights.shape[1])
    grad_weights = (grad_of_row * rows).sum(1, dtype=weights.dtype).index_select(0, choices)
    grad_of_row *= weights.flatten().index_select(0, order)[:, None]
    return grad_of_row, grad_weights.view_as(weights)


@dataclass(frozen=True)
class RoutingKernels:
    """The two functions above, or fused kernels that compute the same."""

    weighted_sum: Callable[[Tensor, Tensor, Tensor | None], Tensor] = weighted_sum
    weighted_sum_backward: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = weighted_sum_backward


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, by_expert: Permutation, kernels: RoutingKernels) -> Tensor:
        top_k = len(by_expert.order) // len(tokens)
        ctx.kernels = kernels
        ctx.save_for_backward(by_expert.inverse.view(-1, top_k))
        return tokens.index_select(0, by_expert.order // top_k)

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor) -> tuple[Tensor, None, None]:
        (row_of_choice,) = ctx.saved_tensors
        return ctx.kernels.weighted_sum(grad_rows, row_of_choice, None), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, by_expert: Permutation, kernels: RoutingKernels) -> Tensor:
        row_of_choice = by_expert.inverse.view(weights.shape)
        ctx.kernels = kernels
        ctx.save_for_backward(rows, row_of_choice, weights)
        return kernels.weighted_sum(rows, row_of_choice, weights)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None, None]:
        grad_rows, grad_weights = ctx.kernels.weighted_sum_backward(grad_output, *ctx.saved_tensors)
        return grad_rows, grad_weights, None, None


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Permutation) -> Tensor:
        ctx.save_for_backward(permutation.inverse)
        return rows.index_select(0, permutation.order)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (inverse,) = ctx.saved_tensors
        return grad_output.index_select(0, inverse), None


gather: Callable[[Tensor, Permutation, RoutingKernels], Tensor] = _Gather.apply
"""Copies each token to its experts' rows: [tokens, hidden] to [rows, hidden]."""
combine: Callable[[Tensor, Tensor, Permutation, RoutingKernels], Tensor] = _Combine.apply
"""Sums each token's rows, times the router's weights: [rows, hidden] and [tokens, top k] to [tokens, hidden]."""
permute: Callable[[Tensor, Permutation], Tensor] = _Permute.apply
"""Reorders rows, [rows, hidden]."""
