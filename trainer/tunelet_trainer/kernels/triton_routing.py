"""Triton kernels for the functions of `tunelet_model.routing`. Importing it needs Triton.

Each reads a row once, and sums in float32, in a fixed order. Liger has the forward pass only inside its whole MoE.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_ELEMENTS = 4096
_WIDEST_TILE = 1024


@triton.jit(do_not_specialize=["token_count"])
def _sum_rows_kernel(
    rows,
    row_of_choice,
    weights,
    outputs,
    token_count,
    width,
    top_k: tl.constexpr,
    tile_height: tl.constexpr,
    tile_width: tl.constexpr,
):
    tokens = tl.program_id(0).to(tl.int64) * tile_height + tl.arange(0, tile_height)
    columns = tl.program_id(1) * tile_width + tl.arange(0, tile_width)
    is_token = tokens < token_count
    is_inside = is_token[:, None] & (columns < width)[None, :]
    total = tl.zeros((tile_height, tile_width), tl.float32)
    for choice in tl.static_range(top_k):
        row = tl.load(row_of_choice + tokens * top_k + choice, mask=is_token, other=0)
        values = tl.load(rows + row[:, None] * width + columns[None, :], mask=is_inside, other=0.0).to(tl.float32)
        if weights is not None:
            weight = tl.load(weights + tokens * top_k + choice, mask=is_token, other=0.0)
            values *= weight.to(tl.float32)[:, None]
        total += values
    tl.store(outputs + tokens[:, None] * width + columns[None, :], total.to(outputs.dtype.element_ty), mask=is_inside)


@triton.jit(do_not_specialize=["token_count"])
def _weighted_sum_backward_kernel(
    grad_output,
    rows,
    row_of_choice,
    weights,
    grad_rows,
    grad_weights,
    token_count,
    width,
    top_k: tl.constexpr,
    tile_height: tl.constexpr,
    tile_width: tl.constexpr,
):
    # A tile has whole rows, so a weight's gradient is summed within one program.
    tokens = tl.program_id(0).to(tl.int64) * tile_height + tl.arange(0, tile_height)
    columns = tl.arange(0, tile_width)
    is_token = tokens < token_count
    is_inside = is_token[:, None] & (columns < width)[None, :]
    grad = tl.load(grad_output + tokens[:, None] * width + columns[None, :], mask=is_inside, other=0.0).to(tl.float32)
    for choice in range(top_k):
        choices = tokens * top_k + choice
        row = tl.load(row_of_choice + choices, mask=is_token, other=0)
        weight = tl.load(weights + choices, mask=is_token, other=0.0).to(tl.float32)
        offsets = row[:, None] * width + columns[None, :]
        values = tl.load(rows + offsets, mask=is_inside, other=0.0).to(tl.float32)
        tl.store(grad_rows + offsets, (grad * weight[:, None]).to(grad_rows.dtype.element_ty), mask=is_inside)
        tl.store(grad_weights + choices, tl.sum(grad * values, 1).to(grad_weights.dtype.element_ty), mask=is_token)


def weighted_sum(rows: Tensor, row_of_choice: Tensor, weights: Tensor | None) -> Tensor:
    """Computes `routing.weighted_sum`."""
    token_count, top_k = row_of_choice.shape
    width = rows.shape[1]
    outputs = rows.new_empty(token_count, width)
    tile_width = min(triton.next_power_of_2(width), _WIDEST_TILE)
    tile_height = _TILE_ELEMENTS // tile_width
    _sum_rows_kernel[triton.cdiv(token_count, tile_height), triton.cdiv(width, tile_width)](
        rows.contiguous(),
        row_of_choice,
        None if weights is None else weights.contiguous(),
        outputs,
        token_count,
        width,
        top_k=top_k,
        tile_height=tile_height,
        tile_width=tile_width,
        num_warps=8,
    )
    return outputs


def weighted_sum_backward(
    grad_output: Tensor, rows: Tensor, row_of_choice: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Computes `routing.weighted_sum_backward`."""
    token_count, top_k = row_of_choice.shape
    width = rows.shape[1]
    rows = rows.contiguous()
    weights = weights.contiguous()
    grad_rows = torch.empty_like(rows)
    grad_weights = torch.empty_like(weights)
    tile_width = triton.next_power_of_2(width)
    tile_height = max(_TILE_ELEMENTS // tile_width, 1)
    _weighted_sum_backward_kernel[(triton.cdiv(token_count, tile_height),)](
        grad_output.contiguous(),
        rows,
        row_of_choice,
        weights,
        grad_rows,
        grad_weights,
        token_count,
        width,
        top_k=top_k,
        tile_height=tile_height,
        tile_width=tile_width,
        num_warps=8,
    )
    return grad_rows, grad_weights
