"""A `TrainModel` in the test's own process, without torch.distributed."""

from functools import cache, partial

import torch

from tests.kit import tiny
from tests.kit.manifests import spec_of
from tunelet_model.base import load_base
from tunelet_model.checkpoint import writer
from tunelet_model.checkpoint.flat_shard import FlatShard
from tunelet_model.loader import LayerwiseLoader
from tunelet_model.train_model import TrainModel
from tunelet_sidecar.export.convert import convert
from tunelet_trainer.batch import collate
from tunelet_trainer.forward import score_tokens
from tunelet_trainer.kernels.plan import KernelPlan
from tunelet_trainer.kernels.probe import probe_kernels

CPU = torch.device("cpu")
PACKED = KernelPlan(packing=True)
PADDED = KernelPlan(packing=False)


def saved_families(tmp_path_factory, families):
    """Returns a function from a family to the folder of its tiny model, which is saved once and must not be changed.

    `families` has each family's settings.
    """
    return cache(lambda family: tiny.save_model(tmp_path_factory.mktemp(family), family, **families[family]))


def load_train_model(model_dir, device=CPU, rank=0, **sections):
    """Returns the materialized `TrainModel` of a job with these sections of the spec."""
    spec = spec_of(**sections)
    model, weights = load_base(model_dir, spec, device)
    train_model = TrainModel(model, spec, device=device, rank=rank)
    LayerwiseLoader(train_model, weights, {}).load_all()
    return train_model


def trainable_parameters(train_model):
    return [parameter for parameter in train_model.parameters() if parameter.requires_grad]


def perturb(train_model, std):
    """Adds seeded noise to the trainable parameters, since a new adapter changes nothing. Returns the model."""
    torch.manual_seed(0)
    for parameter in trainable_parameters(train_model):
        parameter.data += torch.randn_like(parameter) * std
    return train_model


def probe(train_model):
    """Patches the model with the kernels that suit it, and returns the `KernelPlan`."""

    def forward_backward(batch):
        scores = train_model(partial(score_tokens, train_model, batch, None, True))
        (-scores.log_probs.sum()).backward()

    plan = probe_kernels(train_model, forward_backward, lambda flag: flag)
    train_model.zero_grad()
    return plan


def log_of(plan):
    return "\n".join([*plan.log_lines, *plan.notices])


def batch_of(train_model, plan, examples):
    options = plan.shared_prefixes, plan.blockwise_attention
    return collate(examples, plan.packing, train_model.prefix_width, train_model.device, *options)


def scores_of(train_model, plan, examples, equal_weights=True):
    batch = batch_of(train_model, plan, examples)
    return train_model(partial(score_tokens, train_model, batch, plan.logit_transform, equal_weights))


def loss_of(train_model, plan, examples):
    """Returns the summed cross-entropy."""
    return -scores_of(train_model, plan, examples).log_probs.sum()


def gradient_of(train_model, plan, examples):
    """Runs a backward pass, and returns all gradients as one flat tensor."""
    loss_of(train_model, plan, examples).backward()
    return torch.cat([parameter.grad.flatten() for parameter in trainable_parameters(train_model)])


def checkpoint_of(train_model, folder):
    """Saves a checkpoint in `folder`, and returns its path."""
    state = {}
    for name, parameter in train_model.trainable.items():
        state[f"parameters/{name}"] = train_model.get_parameter(parameter.path)
    for name, path in train_model.exported_buffers.items():
        state[f"buffers/{name}"] = train_model.get_buffer(path)
    writer.save({name: FlatShard.whole(tensor) for name, tensor in state.items()}, folder / "checkpoint")
    train_model.save_config(folder / "checkpoint", "tiny", None)
    return folder / "checkpoint"


def export(train_model, folder, **options):
    """Saves a checkpoint, converts it as the sidecar would, and returns the export's folder."""
    convert(checkpoint_of(train_model, folder), folder / "export", **options)
    return folder / "export"
