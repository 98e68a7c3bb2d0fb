"""Turns a checkpoint into Hugging Face files: a PEFT adapter or, a shard at a time, a whole model."""

import json
import shutil
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import dot_natural_key, revert_weight_conversion

from tunelet_api.stored import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PROJECTION_FILE
from tunelet_trainer.checkpoint import StoredTensors
from tunelet_trainer.model.base import skeleton, stored_dtype
from tunelet_trainer.model.peft_layout import peft_name, to_peft
from tunelet_trainer.model.weights import INDEX
from tunelet_trainer.prefix import PROJECTION

SHARD_BYTES = 2**30


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})


def convert(checkpoint: Path, target: Path, shard_bytes: int = SHARD_BYTES) -> None:
    target.mkdir(parents=True, exist_ok=True)
    stored = StoredTensors(checkpoint)
    projection = [name for name in stored.names if name.startswith(f"{PROJECTION}.")]
    names = [name for name in stored.names if name not in projection]
    if projection:
        _save({n.removeprefix(f"{PROJECTION}."): stored.read(n) for n in projection}, target / PROJECTION_FILE)
    if (checkpoint / ADAPTER_CONFIG).exists():
        shutil.copyfile(checkpoint / ADAPTER_CONFIG, target / ADAPTER_CONFIG)
        _save(
            {peft_name(name): to_peft(name, stored.read(name)) for name in names},
            target / ADAPTER_WEIGHTS,
        )
    else:
        for name in ("config.json", "generation_config.json"):
            shutil.copyfile(checkpoint / name, target / name)
        _write_shards(_as_published(stored, names, target), target, shard_bytes)


def _as_published(stored: StoredTensors, names: list[str], folder: Path) -> Iterator[tuple[str, Tensor]]:
    """In the type that was trained with, and in the layout that the family has on the Hub, which servers expect."""
    model = skeleton(folder, stored_dtype(folder))
    dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
    # Weights that one stored tensor joins, such as query, key and value, have the same grandparent.
    for _, siblings in groupby(sorted(names, key=dot_natural_key), key=lambda name: name.rsplit(".", 2)[0]):
        tensors = {name: stored.read(name).to(dtypes[name]) for name in siblings}
        for name, tensor in revert_weight_conversion(model, tensors).items():
            yield name, tensor.contiguous().clone() if tensor._is_view() else tensor.contiguous()


def _write_shards(tensors: Iterator[tuple[str, Tensor]], folder: Path, limit: int) -> None:
    contents: list[list[str]] = []
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        _save(shard, folder / f"shard-{len(contents)}")
        contents.append(list(shard))
        shard.clear()

    total = held = 0
    for name, tensor in tensors:
        if shard and held + tensor.nbytes > limit:
            flush()
            held = 0
        shard[name], held, total = tensor, held + tensor.nbytes, total + tensor.nbytes
    flush()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05d}-of-{len(contents):05d}.safetensors"
        (folder / f"shard-{number}").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
