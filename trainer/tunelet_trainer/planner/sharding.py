"""Chooses how FSDP trades memory for less communication: its mesh, and how often it reduces the gradients."""

from collections.abc import Callable
from dataclasses import replace

from tunelet_api.spec import Spec
from tunelet_data.sampler import MICRO_BATCH_TOKENS
from tunelet_trainer.parallel.dims import Sharding
from tunelet_trainer.planner.estimate import Estimate
from tunelet_trainer.planner.sizes import Sizes

# The share of a rank's memory that a job may need when it is sharded within a node. The rest is for larger
# micro-batches, and for an estimate that is too low.
_MOST_FOR_HYBRID = 2 / 3
# The share of the memory that the job leaves free which unsharded gradients may take.
_MOST_FOR_GRADIENTS = 1 / 4


def with_hybrid_shard(spec: Spec, hybrid_shard: bool) -> Spec:
    """Returns the spec with `parallel.hybridShard` set."""
    return spec.model_copy(update={"parallel": spec.parallel.model_copy(update={"hybrid_shard": hybrid_shard})})


def _with_fixed_micro_batches(spec: Spec, device: str) -> Spec:
    """Sets the size to the default, since the search would fill whatever memory there is."""
    tokens = spec.training.micro_batch_tokens or MICRO_BATCH_TOKENS[device]
    return spec.model_copy(update={"training": spec.training.model_copy(update={"micro_batch_tokens": tokens})})


def _unsharded_gradients(spec: Spec, sizes: Sizes, shards: int) -> float:
    """Returns the bytes that the whole gradients take beyond a shard of them."""
    blocks = (*sizes.layers, sizes.rest)
    trainable = sum(block.dense.trainable for block in blocks)
    if spec.parallel.expert_parallel == 1:
        trainable += sum(block.experts.trainable for block in blocks)
    return 4 * trainable * (1 - 1 / shards)


def choose_sharding(
    spec: Spec, sizes: Sizes, device: str, processes: int, usable: int | None, need_of: Callable[[Spec], Estimate]
) -> tuple[Sharding | None, Estimate]:
    """Returns the choice, or None without FSDP, and what a rank then needs.

    A node has `processes` ranks with `usable` bytes each. If that is not known, the choice takes the least memory.
    """
    if spec.parallel.strategy != "fsdp":
        return None, need_of(spec)
    nodes = spec.parallel.nodes
    is_hybrid = bool(spec.parallel.hybrid_shard)
    if spec.parallel.hybrid_shard is None and nodes > 1 and usable:
        sized = _with_fixed_micro_batches(spec, device)
        hybrid = need_of(with_hybrid_shard(sized, True))
        flat = need_of(with_hybrid_shard(sized, False))
        is_hybrid = hybrid.peak <= _MOST_FOR_HYBRID * usable and hybrid.long_rows == flat.long_rows
    replicas = nodes if is_hybrid else 1
    shards = nodes * processes // replicas

    need = need_of(with_hybrid_shard(spec, is_hybrid))
    gradients = _unsharded_gradients(spec, sizes, shards)
    reduces_once = usable is not None and gradients <= _MOST_FOR_GRADIENTS * (usable - need.peak)
    if reduces_once:
        need = replace(need, optimizer=need.optimizer + gradients)
    return Sharding(replicas, shards, reduces_once), need
