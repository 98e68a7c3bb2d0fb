"""Activation checkpointing (`training.gradientCheckpointing`): the backward pass recomputes each layer's activations.

transformers' switch for it works only in training mode, in which some models' layers apply dropout.
"""

from collections.abc import Callable
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from tunelet_api.reasons import JobError, Reason
from tunelet_model.base import layers_of
from tunelet_model.compat.torch import patch_forward
from tunelet_model.recomputation import keeping_results


def _checkpoint(forward: Callable[..., object], *args: object, **kwargs: object) -> object:
    return checkpoint(keeping_results(forward), *args, use_reentrant=False, **kwargs)  # type: ignore[arg-type]


def checkpoint_activations(module: nn.Module) -> None:
    """Makes a module save only its inputs for the backward pass, and run its forward pass again there."""
    patch_forward(module, partial(_checkpoint, module.forward))


def apply_activation_checkpointing(model: PreTrainedModel) -> None:
    """Checkpoints the activations of every decoder layer."""
    layers = layers_of(model)
    if not layers:
        raise JobError(Reason.INVALID_SPEC, f"{type(model).__name__} does not support training.gradientCheckpointing")
    for layer in layers.values():
        checkpoint_activations(layer)
