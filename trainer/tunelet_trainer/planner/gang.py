"""Runs the planner in the trainer, for the devices that the gang has got, so that all ranks shard the model alike."""

import os

from tunelet_api.spec import Spec
from tunelet_data.token_store import open_examples
from tunelet_model import gpus
from tunelet_model.train_model import TrainModel
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir
from tunelet_trainer.memory_usage import gpu_capacity
from tunelet_trainer.parallel.dims import Sharding
from tunelet_trainer.parallel.world import World
from tunelet_trainer.planner.plan import Node, Plan
from tunelet_trainer.planner.sizes import sizes_of


def _own_node(work: WorkDir, world: World) -> Node:
    processes = int(os.environ["LOCAL_WORLD_SIZE"])
    if world.device.type != "cuda":
        return Node("cpu", processes, work.staged.memory)
    return Node("cuda", processes, work.staged.memory, gpu_capacity(), gpus.has_bfloat16(world.device))


def _planned(work: WorkDir, spec: Spec, train_model: TrainModel, nodes: list[Node]) -> Sharding | None:
    """Plans for the rank with the least memory. Returns None if there can be no plan."""
    if len({node.processes for node in nodes}) > 1:
        log.warning("The pods have different numbers of processes, so the model is sharded across all of them")
        return None
    smallest = min(nodes, key=lambda node: node.usable_memory or 0)
    try:
        return Plan(spec, sizes_of(train_model), open_examples(work)[0], smallest).sharding
    except Exception as error:  # The estimate must not fail a job that would train.
        log.warning("The memory that this model needs cannot be estimated: %r", error)
        return None


def agree_on_sharding(work: WorkDir, spec: Spec, train_model: TrainModel, world: World) -> Sharding:
    """Returns rank 0's choice on every rank. `train_model` is still on the meta device."""
    nodes = world.all_gather(_own_node(work, world))
    planned = _planned(work, spec, train_model, nodes) if world.rank == 0 and world.size > 1 else None
    return world.all_gather(planned)[0] or Sharding(replicas=1, shards=world.size, reduces_once=False)
