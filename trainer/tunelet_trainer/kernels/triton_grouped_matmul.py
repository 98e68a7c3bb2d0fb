"""Triton kernels for the grouped matmul, which read each expert's token count on the device. Importing it needs Triton.

The libraries' kernels do not serve. Liger's MoE waits for the host and adds floats atomically. DeepSpeed's chooses its
tiles by timing, and its 32-bit offsets overflow on long rows. Here one program computes each tile of a result, in a
fixed order, so the same inputs give the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor

# The sides of a tile. Three stages of such tiles fit the 99 KiB of shared memory that sm86 and sm89 have.
_TILE_BYTES = 256
_REDUCTION_TILE_BYTES = 128
_STAGES = 3
_SMALLEST_TILE = 16  # Of `tl.dot`.


@triton.jit(do_not_specialize=["token_tiles"])
def _grouped_matmul_kernel(
    inputs,
    weights,
    ends,
    outputs,
    token_tiles,
    experts,
    in_features,
    out_features,
    expert_stride,
    out_stride,
    in_stride,
    expert_tile: tl.constexpr,
    token_tile: tl.constexpr,
    out_tile: tl.constexpr,
    in_tile: tl.constexpr,
):
    out_tiles = tl.cdiv(out_features, out_tile)
    # Programs that run together cover 8 tiles of tokens, so that they find each other's weights in the L2 cache.
    program = tl.program_id(0)
    tile, out_index = tl.swizzle2d(program // out_tiles, program % out_tiles, token_tiles, out_tiles, 8)

    # Each expert's tokens start a new tile. This tile's expert is the first whose tiles do not end before it.
    each = tl.arange(0, expert_tile)
    all_ends = tl.load(ends + each, mask=each < experts, other=0)
    all_starts = tl.load(ends + each - 1, mask=(each > 0) & (each < experts), other=0)
    tile_counts = tl.cdiv(all_ends - all_starts, token_tile)
    is_before = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0)
    if expert >= experts:
        return
    first_tile = tl.sum(tl.where(is_before, tile_counts, 0), 0)
    start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    tokens = (start + (tile - first_tile) * token_tile + tl.arange(0, token_tile)).to(tl.int64)
    is_token = tokens < tl.load(ends + expert)
    outs = out_index * out_tile + tl.arange(0, out_tile)
    is_out = outs < out_features

    ins = tl.arange(0, in_tile)
    input_at = inputs + tokens[:, None] * in_features + ins[None, :]
    weight_at = weights + expert.to(tl.int64) * expert_stride + ins[:, None] * in_stride + outs[None, :] * out_stride
    total = tl.zeros((token_tile, out_tile), tl.float32)
    for done in range(0, in_features, in_tile):
        is_in = ins < in_features - done
        left = tl.load(input_at, mask=is_token[:, None] & is_in[None, :], other=0.0)
        right = tl.load(weight_at, mask=is_in[:, None] & is_out[None, :], other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        input_at += in_tile
        weight_at += in_tile * in_stride
    output_at = outputs + tokens[:, None] * out_features + outs[None, :]
    tl.store(output_at, total.to(outputs.dtype.element_ty), mask=is_token[:, None] & is_out[None, :])


@triton.jit
def _grouped_weight_gradient_kernel(
    grad_output,
    inputs,
    ends,
    grad_weights,
    in_features,
    out_features,
    token_tile: tl.constexpr,
    out_tile: tl.constexpr,
    in_tile: tl.constexpr,
):
    ins = tl.program_id(0) * in_tile + tl.arange(0, in_tile)
    outs = tl.program_id(1) * out_tile + tl.arange(0, out_tile)
    expert = tl.program_id(2)
    is_in = ins < in_features
    is_out = outs < out_features
    start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    end = tl.load(ends + expert)

    total = tl.zeros((out_tile, in_tile), tl.float32)
    for first in range(start, end, token_tile):
        tokens = (first + tl.arange(0, token_tile)).to(tl.int64)
        is_token = tokens < end
        grad_at = grad_output + tokens[None, :] * out_features + outs[:, None]
        input_at = inputs + tokens[:, None] * in_features + ins[None, :]
        left = tl.load(grad_at, mask=is_out[:, None] & is_token[None, :], other=0.0)
        right = tl.load(input_at, mask=is_token[:, None] & is_in[None, :], other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    rows = expert.to(tl.int64) * out_features + outs
    result_at = grad_weights + rows[:, None] * in_features + ins[None, :]
    tl.store(result_at, total.to(grad_weights.dtype.element_ty), mask=is_out[:, None] & is_in[None, :])


def _tile(size: int, largest: int) -> int:
    """Returns a tile's side for a dimension of this size. A LoRA rank needs only a small one."""
    return int(min(max(triton.next_power_of_2(size), _SMALLEST_TILE), largest))


def matmul(inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Returns the grouped matmul. `inputs` is contiguous, and `weights` may have any strides."""
    experts, out_features, in_features = weights.shape
    outputs = inputs.new_empty(len(inputs), out_features)
    token_tile = _TILE_BYTES // inputs.itemsize
    out_tile = _tile(out_features, _TILE_BYTES // inputs.itemsize)
    # The host does not know the counts, so it allows for a partial tile for each expert.
    token_tiles = len(inputs) // token_tile + experts
    _grouped_matmul_kernel[(token_tiles * triton.cdiv(out_features, out_tile),)](
        inputs,
        weights,
        ends,
        outputs,
        token_tiles,
        experts,
        in_features,
        out_features,
        *weights.stride(),
        expert_tile=triton.next_power_of_2(experts),
        token_tile=token_tile,
        out_tile=out_tile,
        in_tile=_tile(in_features, _REDUCTION_TILE_BYTES // inputs.itemsize),
        num_warps=8,
        num_stages=_STAGES,
    )
    return outputs


def weight_gradient(grad_output: Tensor, inputs: Tensor, ends: Tensor) -> Tensor:
    """Returns each expert's `grad_output.T @ inputs`, [experts, outputs, inputs]. Without tokens, that is 0."""
    out_features = grad_output.shape[1]
    in_features = inputs.shape[1]
    grad_weights = inputs.new_empty(len(ends), out_features, in_features)
    out_tile = _tile(out_features, _TILE_BYTES // inputs.itemsize)
    in_tile = _tile(in_features, _TILE_BYTES // inputs.itemsize)
    grid = (triton.cdiv(in_features, in_tile), triton.cdiv(out_features, out_tile), len(ends))
    _grouped_weight_gradient_kernel[grid](
        grad_output,
        inputs,
        ends,
        grad_weights,
        in_features,
        out_features,
        token_tile=_REDUCTION_TILE_BYTES // inputs.itemsize,
        out_tile=out_tile,
        in_tile=in_tile,
        num_warps=8,
        num_stages=_STAGES,
    )
    return grad_weights
