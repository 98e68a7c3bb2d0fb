"""Takes the short cuts that fit a model. What fits is tried on the model itself: there is no table of families."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tunelet_trainer.data.chat import Example
from tunelet_trainer.kernels import experts, liger, linear, norm, onednn
from tunelet_trainer.kernels.attention import PER_EXAMPLE, Row, needs_no_mask
from tunelet_trainer.kernels.head import Finish, finding_finish
from tunelet_trainer.model.attention import refusal
from tunelet_trainer.model.learner import Learner
from tunelet_trainer.model.loss import MicroBatch

Backward = Callable[[MicroBatch], object]
Anyone = Callable[[bool], list[bool]]

_PAIR = [
    Example(np.array([3, 4, 5, 6, 7], np.int32), np.zeros(5, np.bool_)),
    Example(np.array([3, 9, 10, 11, 12], np.int32), np.arange(5) > 0),
]
_FIRSTS_OWN = slice(1, 4)


@dataclass(frozen=True)
class _Trial:
    mixes: bool
    """Whether one packed example reaches another, as through a convolution or a state-space layer."""
    row: Row
    finish: Finish | None


def _try(learner: Learner, backward: Backward, anyone: Anyone) -> _Trial:
    """The second of two examples is scored. Its gradient must be exactly 0 at the tokens that only the first has."""
    gradients: list[Tensor] = []

    def watch(_module: object, _inputs: object, output: Tensor) -> Tensor:
        watched = output.clone().requires_grad_()
        watched.register_hook(gradients.append)
        return watched.clone()

    batch = learner.collate(_PAIR)
    with learner.model.get_input_embeddings().register_forward_hook(watch), finding_finish(learner.model) as found:
        backward(batch)
    mixes = anyone(bool(gradients[-1][0, _FIRSTS_OWN].any()))[0]
    return _Trial(mixes, batch["row"], None if anyone(not found)[0] else found[0])


def against_attention(learner: Learner) -> str | None:
    """What can be told without a trial."""
    model, spec = learner.model, learner.spec
    if spec.model.attention == "flash":
        return None
    if spec.training.kernels == "none":
        return "training.kernels is none"
    if spec.model.attention != "auto" or not spec.data.packing:
        return f"model.attention is {spec.model.attention}" if spec.data.packing else "data.packing is off"
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"the model has layers of the kind {min(others)}"
    return None if needs_no_mask(model) else "the model needs a mask"


def against_sharing(learner: Learner) -> str | None:
    if learner.spec.training.kernels == "none" or not learner.packs:
        return "the examples are not packed" if not learner.packs else "training.kernels is none"
    if learner.spec.lora.dropout:
        return "lora.dropout draws for each example"
    if learner.prefix_width:
        return "each example begins with its own soft token"
    return None if "position_ids" in inspect.signature(learner.model.forward).parameters else "positions are fixed"


def _fault(learner: Learner, trial: _Trial) -> str | None:
    config = learner.model.config.get_text_config()
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and getattr(config, "sliding_window", None) and not any(trial.row.windows):
        return "the model's sliding window is in its mask alone"
    if trial.row.unheeded:
        return f"the model's attention has {min(trial.row.unheeded)}"
    return "the model mixes tokens outside attention" if trial.mixes else None


def _attention(learner: Learner, trial: Callable[[], _Trial]) -> tuple[_Trial, str | None]:
    """Gives the trial of what was chosen, and why that is not attention by example."""
    model = learner.model
    usual, asked = model.config._attn_implementation, learner.spec.model.attention == "flash"
    if cause := against_attention(learner):
        return trial(), cause
    model.set_attn_implementation(PER_EXAMPLE)
    learner.shares = not against_sharing(learner)
    tried = trial()
    if not (cause := _fault(learner, tried)):
        return tried, None
    if asked and tried.row.unheeded:
        raise refusal("flash", f"{cause}; use auto")
    learner.shares = False
    model.set_attn_implementation(usual)
    return trial(), None if asked else cause


def _layers(learner: Learner) -> Iterator[str]:
    model = learner.model
    if learner.spec.training.kernels == "liger":
        yield from liger.take_over(model)
    elif learner.spec.parallel.zero_stage != 3 and norm.fuse(model, learner.device):
        yield "fused norms"
    if learner.spec.parallel.zero_stage == 3:  # It gathers a weight only for the module that is called.
        return
    if linear.fuse_adapters(model):
        yield "fused LoRA"
    if learner.dtype == torch.float32 and onednn.serves(learner.device, learner.dtype):
        linear.reroute(model)
        experts.reroute(model)
        yield "oneDNN"


def choose(learner: Learner, backward: Backward, anyone: Anyone) -> list[str]:
    """Sets the learner up, in all processes together, and gives the lines that say how it computes."""
    tuned = learner.spec.training.kernels != "none"
    liger.need_gpu(learner.spec.training, learner.device.type)
    tried, against = _attention(learner, lambda: _try(learner, backward, anyone))
    taken, left = ["attention by example"] * (not against), []
    if learner.packs and tried.mixes:
        learner.packs = False
        left.append("This model would mix packed examples, so they are padded instead")
    if not tuned:
        return ["No short cuts: training.kernels is none", *left]
    if against:
        left.append(f"Attention is transformers' own, and no prefix is shared: {against}")
    elif learner.shares:
        taken.append("shared prefixes")
    else:
        left.append(f"No prefix is shared: {against_sharing(learner)}")
    learner.finish = tried.finish
    if tried.finish:
        taken.append("the head in chunks")
    else:
        left.append("The head is the model's own: it does more to its logits than scale and cap them")
    return [f"Short cuts: {', '.join([*taken, *_layers(learner)]) or 'none'}", *left]
