"""Runs the planner in the trainer, for the devices that the job has got, so that all ranks make the same choices."""

import os
from dataclasses import dataclass

from tunelet_api.spec import Spec
from tunelet_data.token_store import open_examples
from tunelet_model import gpus
from tunelet_model.base import trainable_meta_model
from tunelet_model.train_model import TrainModel
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir
from tunelet_trainer.memory_usage import gpu_capacity
from tunelet_trainer.parallel.dims import Sharding
from tunelet_trainer.parallel.world import World
from tunelet_trainer.planner.long_rows import NEITHER, LongRows
from tunelet_trainer.planner.plan import Node, Plan
from tunelet_trainer.planner.sharding import with_hybrid_shard
from tunelet_trainer.planner.sizes import sizes_of


@dataclass(frozen=True)
class Choices:
    """What the planner decides for a job."""

    sharding: Sharding
    """Only FSDP reads it."""
    long_rows: LongRows = NEITHER


def _own_node(work: WorkDir, world: World) -> Node:
    processes = int(os.environ["LOCAL_WORLD_SIZE"])
    if world.device.type != "cuda":
        return Node("cpu", processes, work.staged.memory)
    return Node("cuda", processes, work.staged.memory, gpu_capacity(), gpus.has_bfloat16(world.device))


def _unplanned(spec: Spec, world_size: int) -> Choices:
    """Returns what the spec asks for, and otherwise the sharding that takes the least memory."""
    replicas = spec.parallel.nodes if spec.parallel.hybrid_shard else 1
    return Choices(Sharding(replicas, world_size // replicas, reduces_once=False))


def _planned(work: WorkDir, spec: Spec, nodes: list[Node]) -> Choices:
    """Plans for the rank with the least memory. `nodes` has an entry for each rank."""
    has_unequal_pods = len({node.processes for node in nodes}) > 1
    if has_unequal_pods and spec.parallel.strategy == "fsdp":
        log.warning("The pods have different numbers of processes, so the model is sharded across all of them")
        spec = with_hybrid_shard(spec, False)
    unplanned = _unplanned(spec, len(nodes))
    smallest = min(nodes, key=lambda node: (node.usable_memory or 0, node.processes))
    try:
        model = TrainModel(trainable_meta_model(work.staged.model_dir, spec), spec, work.staged.prefix_width)
        plan = Plan(spec, sizes_of(model), open_examples(work)[0], smallest)
    except Exception as error:  # The estimate must not fail a job that would train.
        log.warning("The memory that this model needs cannot be estimated: %r", error)
        return unplanned
    sharding = None if has_unequal_pods else plan.sharding
    return Choices(sharding or unplanned.sharding, plan.need.long_rows)


def agree_on_choices(work: WorkDir, world: World, may_replicate: bool = True) -> Choices:
    """Returns rank 0's choices on every rank. Without `may_replicate`, FSDP shards the model across all ranks."""
    spec = work.job.spec
    if not may_replicate:
        spec = with_hybrid_shard(spec, False)
    is_sharded = spec.parallel.strategy == "fsdp" and world.size > 1
    may_save_activations = world.device.type == "cuda" and spec.training.gradient_checkpointing
    choices = _unplanned(spec, world.size)
    if not (is_sharded or may_save_activations):
        return choices
    nodes = world.all_gather(_own_node(work, world))
    if world.rank == 0:
        choices = _planned(work, spec, nodes)
    return world.all_gather(choices)[0]
