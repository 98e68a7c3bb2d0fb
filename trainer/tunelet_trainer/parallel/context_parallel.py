"""Context parallelism (sequence parallelism, as in DeepSpeed-Ulysses): several ranks share each packed micro-batch.

Each runs the model on a contiguous slice of the tokens. For attention, an all-to-all gives each rank all tokens of some
of the heads, and another exchanges them back. A rank's gradient is that of its own tokens, so the strategy sums it with
the others' as it would under data parallelism.
"""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from tunelet_trainer.batch import MicroBatch, SoftTokens
from tunelet_trainer.kernels.attention import PackedBatch, to_device
from tunelet_trainer.kernels.cross_entropy import TokenScores
from tunelet_trainer.kernels.gather import gather
from tunelet_trainer.parallel.all_to_all import exchange


def _all_to_all(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Sends entry i of the first dimension to rank i, and returns by sender what has arrived."""
    one_each = [1] * group.size()
    return exchange(parts, one_each, one_each, group)


def split_heads(query_heads: int, key_heads: int, ranks: int) -> tuple[int, list[int]]:
    """Returns the query heads of each rank, and the key-value heads to send: equally many to each rank, in order.

    Query heads of zeros fill up the last ranks. A key-value head is repeated if its queries are on several ranks.
    """
    per_rank = math.ceil(query_heads / ranks)
    per_key = query_heads // key_heads
    run = math.gcd(per_rank, per_key)  # So many consecutive query heads have both their rank and their key in common.
    return per_rank, [min(head // per_key, key_heads - 1) for head in range(0, per_rank * ranks, run)]


class _HeadParallelBatch(PackedBatch):
    """The boundaries of the whole micro-batch. Its attention takes and returns this rank's slice of the tokens."""

    def __init__(self, whole: MicroBatch, device: torch.device, group: dist.ProcessGroup) -> None:
        super().__init__(whole.sequences, device, whole.packed_batch.blockwise)
        self._group = group
        self._tokens = sum(len(sequence.unshared) for sequence in whole.sequences)

    def _to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From [1, slice, heads, head dim] to [1, tokens, this rank's heads, head dim], in one all-to-all."""
        ranks = self._group.size()
        per_rank, key_heads = split_heads(query.shape[2], key.shape[2], ranks)
        if per_rank * ranks > query.shape[2]:
            query = pad(query, (0, 0, 0, per_rank * ranks - query.shape[2]))
        if len(key_heads) > key.shape[2]:
            repeated = to_device(np.array(key_heads), key.device)
            key = gather(key, 2, repeated)
            value = gather(value, 2, repeated)
        # [ranks, slice, a rank's heads * head dim]
        by_rank = [tensor.reshape(tensor.shape[1], ranks, -1).transpose(0, 1) for tensor in (query, key, value)]
        received = _all_to_all(torch.cat(by_rank, 2), self._group).flatten(0, 1)[None, : self._tokens]
        queries, keys, values = received.split([part.shape[2] for part in by_rank], 2)
        head_dim = query.shape[3]
        value_dim = value.shape[3]
        return (
            queries.unflatten(2, (-1, head_dim)),
            keys.unflatten(2, (-1, head_dim)),
            values.unflatten(2, (-1, value_dim)),
        )

    def _to_slice(self, output: Tensor, length: int, heads: int) -> Tensor:
        """From [1, tokens, this rank's heads, head dim] to [1, length, heads, head dim]."""
        ranks = self._group.size()
        padded = pad(output.squeeze(0), (0, 0, 0, 0, 0, ranks * length - self._tokens))
        received = _all_to_all(padded.unflatten(0, (ranks, length)), self._group)
        return received.transpose(0, 1).flatten(1, 2)[None, :, :heads]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        output = super().attend(*self._to_heads(query, key, value), scale, window)
        return self._to_slice(output, query.shape[1], query.shape[2])


class SequenceShard:
    """This rank's slice of a packed micro-batch. All slices are equally long, and the last ones end in padding."""

    def __init__(self, whole: MicroBatch, group: dist.ProcessGroup, device: torch.device) -> None:
        """`whole` is on the host, and is the same on all ranks of `group`. `batch` is on `device`."""
        assert whole.position_ids is not None
        self._group = group
        self._supervised = len(whole.targets)
        tokens = whole.input_ids.shape[1]
        length = math.ceil(tokens / group.size())
        start = group.rank() * length

        def own_tokens(values: Tensor) -> Tensor:
            padded = pad(values, (0, length * group.size() - tokens))
            return to_device(padded[:, start : start + length].numpy(), device)

        def own_entries(indices: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            """Returns the indices that lie in the slice, counted from its start, and their values."""
            is_own = (start <= indices) & (indices < start + length)
            return to_device((indices[is_own] - start).numpy(), device), to_device(values[is_own].numpy(), device)

        supervised_indices, targets = own_entries(whole.supervised_indices, whole.targets)
        _, self._places = own_entries(whole.supervised_indices, torch.arange(self._supervised))
        soft_tokens = None
        if whole.soft_tokens:
            indices, embeddings = own_entries(whole.soft_tokens.indices, whole.soft_tokens.embeddings)
            soft_tokens = SoftTokens(embeddings, indices)
        self.batch = replace(
            whole,
            input_ids=own_tokens(whole.input_ids),
            position_ids=own_tokens(whole.position_ids),
            supervised_indices=supervised_indices,
            targets=targets,
            packed_batch=_HeadParallelBatch(whole, device, group),
            soft_tokens=soft_tokens,
            first_token=start,
        )

    def _all_gather(self, own: Tensor) -> Tensor:
        """From this rank's supervised tokens to all. The gradient of the other ranks' is theirs to compute."""
        everyones = own.new_zeros(self._supervised).index_copy_(0, self._places, own.detach())
        dist.all_reduce(everyones, group=self._group)
        return everyones.index_copy(0, self._places, own)

    def gather(self, scores: TokenScores) -> TokenScores:
        """Returns the scores of the whole micro-batch, given those of `batch`."""
        log_probs = self._all_gather(scores.log_probs)
        if torch.is_grad_enabled():
            return TokenScores(log_probs, scores.is_top1)
        return TokenScores(log_probs, self._all_gather(scores.is_top1.float()).bool())
