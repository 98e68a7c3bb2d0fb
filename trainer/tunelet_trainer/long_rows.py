"""Turns on the tiled MLP and activation offloading, if the planner finds that the job's longest row needs them."""

import math
import os

from tunelet_data.token_store import open_examples
from tunelet_model import gpus
from tunelet_model.activation_offloading import offload_activations
from tunelet_model.base import embedding_width, trainable_meta_model
from tunelet_model.tiled_mlp import tile_mlps
from tunelet_model.train_model import TrainModel
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir
from tunelet_trainer.memory_usage import gpu_capacity
from tunelet_trainer.parallel.world import World
from tunelet_trainer.planner.long_rows import NEITHER, LongRows
from tunelet_trainer.planner.plan import Node, Plan
from tunelet_trainer.planner.sharding import with_hybrid_shard
from tunelet_trainer.planner.sizes import sizes_of


def _planned(work: WorkDir, world: World, node: Node) -> LongRows:
    spec = work.job.spec
    if spec.parallel.strategy == "fsdp":  # The mesh is chosen already.
        spec = with_hybrid_shard(spec, world.dims.dp_replicate > 1)
    try:
        # The loaded model is sharded or quantized, and so no longer has its sizes.
        model = TrainModel(trainable_meta_model(work.staged.model_dir, spec), spec, work.staged.prefix_width)
        return Plan(spec, sizes_of(model), open_examples(work)[0], node).need.long_rows
    except Exception as error:  # The estimate must not fail a job that would train.
        log.warning("The memory that this model needs cannot be estimated: %r", error)
        return NEITHER


def _agree(work: WorkDir, world: World) -> LongRows:
    """Returns on every rank what rank 0 plans for the smallest GPU."""
    processes = int(os.environ["LOCAL_WORLD_SIZE"])
    capacity = min(world.all_gather(gpu_capacity()))
    node = Node("cuda", processes, work.staged.memory, capacity, gpus.has_bfloat16(world.device))
    return world.all_gather(_planned(work, world, node) if world.rank == 0 else NEITHER)[0]


def patch_for_long_rows(work: WorkDir, world: World, train_model: TrainModel, longest: int) -> None:
    """Patches the model after its kernels. All ranks call it, with the tokens of the longest row."""
    spec = train_model.spec
    if world.device.type != "cuda" or not spec.training.gradient_checkpointing:
        return
    choice = _agree(work, world)
    if choice.tiled_mlp:
        tiles = math.ceil(longest / world.dims.cp / embedding_width(train_model.model))
        tile_mlps(train_model.model, tiles if spec.parallel.zero_stage == 3 else None)
    if choice.offloading:
        offload_activations(train_model.model)
    if choice != NEITHER and world.rank == 0:
        log.info("The longest row, of %s tokens, needs %s", f"{longest:,}", choice.describe())
