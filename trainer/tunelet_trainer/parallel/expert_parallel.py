"""Expert parallelism: an all-to-all sends each token to the rank that holds its expert, and another brings it back."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from tunelet_model.moe import Compute
from tunelet_model.recomputation import without_recomputation
from tunelet_model.routing import Permutation, permute
from tunelet_trainer.parallel.all_to_all import exchange


@dataclass(frozen=True)
class _Splits:
    """What the ranks' counts say about a layer's exchange."""

    send: list[int]
    receive: list[int]
    by_expert: Permutation
    """The tokens arrive sorted by sender, and the experts need them sorted by expert."""
    counts: Tensor
    """The tokens that arrive for each expert, [local experts]."""


def _exchange_counts(group: dist.ProcessGroup, counts: Tensor) -> _Splits:
    """Tells each rank what it will receive. NCCL takes the splits from the host, so here the host waits, once."""
    incoming = torch.empty_like(counts)
    dist.all_to_all_single(incoming, counts, group=group)
    incoming = incoming.view(group.size(), -1)  # [senders, local experts]
    outgoing = counts.view_as(incoming)  # [receivers, their experts]
    send, receive = torch.stack([outgoing.sum(1), incoming.sum(1)]).tolist()
    local_experts = torch.arange(incoming.shape[1], device=counts.device).repeat(group.size())
    expert_of_token = local_experts.repeat_interleave(incoming.flatten(), output_size=sum(receive))
    return _Splits(send, receive, Permutation.sorting(expert_of_token), incoming.sum(0))


def _compute_nothing(compute: Compute, no_tokens: Tensor, counts: Tensor) -> Tensor:
    """Gives the last expert a token of zeros, so that a rank that got no token still has a gradient for each weight."""
    return compute(pad(no_tokens, (0, 0, 0, 1)), pad(counts[:-1], (0, 1), value=1))[:0]


def all_to_all(group: dist.ProcessGroup, compute: Compute, tokens: Tensor, counts: Tensor) -> Tensor:
    """Runs each token through its expert, on whichever rank of `group` holds that. It is a `moe.Dispatch`.

    `tokens` and the result are [tokens, hidden], sorted by expert. `counts`, [all experts], has each expert's number.
    """
    splits = without_recomputation(partial(_exchange_counts, group, counts))
    received = exchange(tokens, splits.send, splits.receive, group)
    if len(received):
        outputs = compute(permute(received, splits.by_expert), splits.counts)
        outputs = permute(outputs, splits.by_expert.inverted())
    else:
        outputs = _compute_nothing(compute, received, splits.counts)
    return exchange(outputs, splits.receive, splits.send, group)
