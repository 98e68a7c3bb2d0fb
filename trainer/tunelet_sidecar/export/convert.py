"""Converts a checkpoint to Hugging Face files, one tensor at a time: a PEFT adapter, or a whole model."""

import json
import shutil
from pathlib import Path

from torch import Tensor

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PROJECTION_FILE, TRAINED_ON
from tunelet_model.architecture import text_model_name, text_prefixes
from tunelet_model.base import meta_model, save_configuration, stored_dtype
from tunelet_model.checkpoint.reader import StoredTensors
from tunelet_model.compat.transformers import match_stored_keys
from tunelet_model.graph_prefix import PROJECTION
from tunelet_model.peft_layout import peft_name, to_peft
from tunelet_model.saved_adapter import published_config
from tunelet_model.text_only_names import published_name
from tunelet_model.weights import INDEX, StoredWeights
from tunelet_sidecar.export.shards import PushShard
from tunelet_sidecar.export.tensor_files import NamedTensors, write_file, write_shards
from tunelet_sidecar.export.whole_model import as_in_base, has_weights, to_hub_layout


def needs_base_weights(checkpoint: Path, model_dir: Path) -> bool:
    """Returns whether the checkpoint's export has weights that only the base model holds, such as a vision tower's."""
    if (checkpoint / ADAPTER_CONFIG).exists():
        return False
    model = meta_model(model_dir)
    if text_model_name(model):
        return True
    if not (model_dir / INDEX).exists():
        return False
    keys = json.loads((model_dir / INDEX).read_bytes())["weight_map"]
    _, unused = match_stored_keys(model, keys, model.state_dict())
    return bool(unused)


def convert(
    checkpoint: Path,
    target: Path,
    shard_bytes: int | None = None,
    model_dir: Path | None = None,
    push: PushShard | None = None,
) -> None:
    """Writes the checkpoint's weights and configuration to `target`, with the graph prefix's projection if any.

    With the base model in `model_dir`, the result has its class and names, and a whole model has all of its weights.
    """
    target.mkdir(parents=True, exist_ok=True)
    stored = StoredTensors(checkpoint)
    projection_names = [name for name in stored.names if name.startswith(f"{PROJECTION}.")]
    names = [name for name in stored.names if name not in projection_names]
    if projection_names:
        projection = ((name.removeprefix(f"{PROJECTION}."), stored.read(name)) for name in projection_names)
        write_file(projection, target / PROJECTION_FILE)
    for file in (ADAPTER_CONFIG, TRAINED_ON, "config.json", "generation_config.json"):
        if (checkpoint / file).exists():
            shutil.copyfile(checkpoint / file, target / file)
    if (target / ADAPTER_CONFIG).exists():
        _write_adapter(stored, names, target, model_dir)
    elif model_dir and has_weights(model_dir):
        write_shards(_with_base(stored, names, target, model_dir), target, shard_bytes, push)
    else:
        model = meta_model(target, stored_dtype(target))
        dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        tensors = to_hub_layout(model, names, lambda name: stored.read(name, dtypes[name]))
        write_shards(tensors, target, shard_bytes, push)


def _write_adapter(stored: StoredTensors, names: list[str], target: Path, model_dir: Path | None) -> None:
    stored_names = {name: name for name in names}
    if model_dir:
        model = meta_model(model_dir)
        stored_names = {published_name(model, name): name for name in names}
        config = json.loads((target / ADAPTER_CONFIG).read_bytes())
        renamed = published_config(model, config)
        if renamed != config:
            (target / ADAPTER_CONFIG).write_text(json.dumps(renamed, indent=2) + "\n", encoding="utf-8")
    adapter = ((peft_name(name), to_peft(name, stored.read(stored_names[name]))) for name in sorted(stored_names))
    write_file(adapter, target / ADAPTER_WEIGHTS, map(peft_name, stored_names))


def _with_base(stored: StoredTensors, names: list[str], target: Path, model_dir: Path) -> NamedTensors:
    """Returns the trained tensors and the rest of the base model's, and gives `target` the published class."""
    dtype = stored_dtype(target)
    base_model = meta_model(model_dir, dtype)
    base = StoredWeights(model_dir, base_model, "The base model")
    model = meta_model(target, dtype)
    if type(model) is not type(base_model):  # The checkpoint is one of the text-only class.
        model = base_model
        save_configuration(model, dtype, target)
    stored_names = {published_name(model, name): name for name in names}
    tensors = model.state_dict()
    unknown = stored_names.keys() - tensors.keys()
    if unknown:
        problem = f"{len(unknown)} of the checkpoint's tensors fit no weight: {min(unknown)}"
        raise JobError(Reason.EXPORT_INVALID, problem)
    trained_parts = text_prefixes(model)
    untrained = [name for name in tensors if not name.startswith(trained_parts) and name in base]

    def read(name: str) -> Tensor:
        if name in stored_names:
            return stored.read(stored_names[name], tensors[name].dtype)
        return base.read(name, tensors[name].dtype)

    return as_in_base(model, {*stored_names, *untrained}, read, base)
