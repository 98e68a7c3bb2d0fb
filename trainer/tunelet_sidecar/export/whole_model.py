"""Writes a whole model as it was published: under the base model's tensor names, with all that was not trained."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from tunelet_model.compat.transformers import sorted_naturally, to_published_layout
from tunelet_model.weights import StoredWeights
from tunelet_pod.mounts import is_mounted

_PROCESSOR_FILES = "*processor_config.json"


def has_weights(model_dir: Path) -> bool:
    """Returns whether a model's weights can be read, beside its configuration."""
    return is_mounted(model_dir) or any(model_dir.glob("*.safetensors"))


def to_hub_layout(
    model: PreTrainedModel, names: Iterable[str], read: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights with the names and shapes that the model family has on the Hub, which servers expect.

    `read` returns a weight by its name in `model`. Only a few weights are in memory at once.
    """
    # Weights that are fused into one stored tensor, such as query, key and value, have the same grandparent module.
    for _, siblings in groupby(sorted_naturally(names), key=lambda name: name.rsplit(".", 2)[0]):
        converted = to_published_layout(model, {name: read(name) for name in siblings})
        for name in list(converted):
            yield name, converted.pop(name)


def as_in_base(
    model: PreTrainedModel, names: Iterable[str], read: Callable[[str], Tensor], base: StoredWeights
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights under the keys of the base model's files, and then its tensors that transformers skips.

    A server may use those, as it does the layers for multi-token prediction.
    """
    keys = {name: base.stored_key(name) for name in sorted_naturally(names)}
    for name, key in keys.items():
        if key:
            yield key, read(name)
    yield from to_hub_layout(model, [name for name, key in keys.items() if not key], read)
    for key in base.unused:
        yield key, base.read_unused(key, model.dtype)


def copy_processor_files(model_dir: Path, target: Path) -> None:
    """Copies the settings of the image, video and audio processors, which a server reads even to serve text."""
    for source in model_dir.glob(_PROCESSOR_FILES):
        if source.name.startswith("."):
            continue
        settings = json.loads(source.read_bytes())
        if "chat_template" in settings:  # It would take the place of the template that was trained with.
            del settings["chat_template"]
            (target / source.name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        else:
            shutil.copyfile(source, target / source.name)
