"""Loads a job's model under the strategy that the job names."""

from functools import partial

from safetensors.torch import load_file

from tunelet_model.base import load_base
from tunelet_model.loader import LayerwiseLoader
from tunelet_model.train_model import TrainModel
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir
from tunelet_trainer.parallel.data_parallel import ddp
from tunelet_trainer.parallel.dims import Sharding
from tunelet_trainer.parallel.expert_parallel import all_to_all
from tunelet_trainer.parallel.fsdp import fsdp
from tunelet_trainer.parallel.strategy import Strategy
from tunelet_trainer.parallel.world import World
from tunelet_trainer.parallel.zero import Zero


def parallelize(work: WorkDir, world: World, sharding: Sharding | None = None) -> tuple[TrainModel, Strategy]:
    """Builds the model on the meta device, then loads and shards it one layer at a time.

    Without a `sharding`, FSDP shards it across all ranks.
    """
    spec = work.job.spec
    model, weights = load_base(work.staged.model_dir, spec, world.device, world.readers(world.dp_mesh.get_group()))
    dispatch = None
    same_experts = None
    if world.expert_mesh is not None:
        dispatch = partial(all_to_all, world.expert_mesh.get_group("ep"))
        same_experts = world.expert_mesh.get_group("ep_replicate")
    train_model = TrainModel(model, spec, work.staged.prefix_width, world.device, world.dp_rank, dispatch)
    initial_weights = load_file(work.initial_weights) if work.has_initial_weights() else {}
    loader = LayerwiseLoader(train_model, weights, initial_weights, world.readers(same_experts))
    if spec.parallel.strategy == "ddp":
        return train_model, ddp(loader, world)
    if spec.parallel.strategy == "deepspeed":
        return train_model, Zero(loader, world)
    sharding = sharding or Sharding(replicas=1, shards=world.size, reduces_once=False)
    if world.rank == 0:
        log.info("FSDP shards the model %s", sharding.describe())
    return train_model, fsdp(loader, world, sharding)
