"""Blockwise attention for a CPU: causal attention within one long sequence, a block of queries at a time.

torch's fused kernel scores queries against 512 keys at a time, of which a causal mask hides many, and multiplies one
head at a time through MKL. Here a block meets only the keys that it can see, and the query heads that share a key head
are one matmul of oneDNN. As in flash attention, the backward pass computes the probabilities again.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunelet_model import onednn
from tunelet_model.onednn import matmul

# A block's scores have one row for each query and head. With a thousand keys, they about fill a core's cache.
_BLOCK_ROWS = 384
# With fewer scores for each key head, or with more threads, the calls' overhead takes what the matmuls gain.
_MIN_SCORES = 100_000
_MAX_THREADS = 2


def is_faster(device: torch.device) -> bool:
    """Returns whether it beats torch's kernel in this process, given a sequence that `is_long_enough`."""
    return onednn.is_faster(device, torch.float32) and torch.get_num_threads() <= _MAX_THREADS


def is_long_enough(query: Tensor, key: Tensor) -> bool:
    """The tensors are those of one sequence, [batch, tokens, heads, head dim]."""
    heads_per_key = query.shape[2] // key.shape[2]
    return query.shape[1] * key.shape[1] * heads_per_key >= _MIN_SCORES


def block_size(heads_per_key: int) -> int:
    """Returns how many queries a block has."""
    return max(1, _BLOCK_ROWS // heads_per_key)


class _Block(NamedTuple):
    """Consecutive queries, and the consecutive keys that they are scored against."""

    queries: slice
    keys: slice
    mask: Tensor
    """[queries, the last few keys], to be added to the scores. Every query sees the keys before those."""


def _key_multiple(key_count: int) -> int:
    """Returns what a block's keys are rounded up to a multiple of. oneDNN compiles a kernel for each new shape."""
    return 1 << max(5, key_count.bit_length() - 4)


def _blocks(query_count: int, key_count: int, heads_per_key: int, window: int | None) -> Iterator[_Block]:
    """Splits the queries, which are those of the last keys. All masks are views of one."""
    size = block_size(heads_per_key)
    window = window if window and window < key_count else None
    earlier = window - 1 if window else 0  # The mask's columns before the block's own keys.
    hidden = torch.full((size, earlier + size + _key_multiple(key_count)), -torch.inf)
    mask = hidden.triu(earlier + 1)
    if window:
        mask += hidden.tril(-1)
    for start in range(0, query_count, size):
        count = min(size, query_count - start)
        position = key_count - query_count + start
        first_key = max(0, position - earlier) if window else 0
        end = position + count
        if first_key == 0:  # Once the window is full, all blocks have one shape anyway.
            end = min(key_count, end + -end % _key_multiple(end))
        columns = slice(max(0, earlier - position), earlier + end - position)
        yield _Block(slice(start, start + count), slice(first_key, end), mask[:count, columns])


def _by_key_head(states: Tensor, key_heads: int) -> Tensor:
    """[batch, tokens, heads, head dim] -> [batch * key heads, tokens, heads per key head, head dim], as a copy."""
    grouped = torch.unflatten(states, 2, (key_heads, -1)).transpose(1, 2)
    return grouped.clone(memory_format=torch.contiguous_format).flatten(0, 1)


def _by_token(states: Tensor, batch: int) -> Tensor:
    """Undoes `_by_key_head`."""
    return torch.unflatten(states, 0, (batch, -1)).transpose(1, 2).flatten(2, 3)


def _probabilities(query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
    """Maps [queries, heads, head dim] and [keys, head dim] to [queries * heads, keys]."""
    scores = matmul(query, key)
    scores[..., -mask.shape[1] :].add_(mask[:, None])
    return scores.softmax(-1).flatten(0, 1)


class _BlockwiseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        batch, _, key_heads, _ = key.shape
        queries = _by_key_head(query, key_heads).mul_(scale)
        keys = _by_key_head(key, key_heads).squeeze(2)
        values = _by_key_head(value, key_heads).squeeze(2)
        outputs = queries.new_empty(*queries.shape[:-1], value.shape[-1])
        for rows, columns, mask in _blocks(queries.shape[1], keys.shape[1], queries.shape[2], window):
            for head in range(len(keys)):
                probabilities = _probabilities(queries[head, rows], keys[head, columns], mask)
                outputs[head, rows].flatten(0, 1).copy_(matmul(probabilities, values[head, columns].T))
        output = _by_token(outputs, batch).detach()
        ctx.save_for_backward(queries, keys, values, output)
        ctx.scale = scale
        ctx.window = window
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, output = ctx.saved_tensors
        batch = len(output)
        key_heads = len(keys) // batch
        grad_outputs = _by_key_head(grad_output, key_heads)
        # The softmax's backward pass subtracts each query's mean gradient, weighted by its probabilities.
        means = _by_key_head((grad_output * output).sum(-1, keepdim=True), key_heads)
        grad_queries = torch.empty_like(queries)
        # These two are [heads, head dim, tokens]. The other way round, oneDNN would copy each block's scores.
        grad_keys = keys.new_zeros(keys.mT.shape)
        grad_values = values.new_zeros(values.mT.shape)
        for rows, columns, mask in _blocks(queries.shape[1], keys.shape[1], queries.shape[2], ctx.window):
            for head in range(len(keys)):
                query = queries[head, rows]
                key = keys[head, columns]
                grad = grad_outputs[head, rows].flatten(0, 1)
                probabilities = _probabilities(query, key, mask)
                grad_values[head, :, columns].add_(matmul(grad.T, probabilities.T))
                grad_scores = matmul(grad, values[head, columns])
                grad_scores.sub_(means[head, rows].flatten(0, 1)).mul_(probabilities)
                grad_queries[head, rows].flatten(0, 1).copy_(matmul(grad_scores, key.T))
                grad_keys[head, :, columns].add_(matmul(query.flatten(0, 1).T, grad_scores.T))
        grads = grad_queries.mul_(ctx.scale), grad_keys.mT.unsqueeze(2), grad_values.mT.unsqueeze(2)
        return *(_by_token(grad, batch) for grad in grads), None, None


_blockwise_attention: Callable[..., Tensor] = _BlockwiseAttention.apply


def blockwise_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Attends with float32 tensors, [batch, tokens, heads, head dim]. The queries are those of the last keys."""
    return _blockwise_attention(query, key, value, query.shape[3] ** -0.5 if scale is None else scale, window)
