"""Verifies an export against the class that its base model was published as, which is the one that servers load.

It must have exactly the tensors that peft or transformers will look for, with finite values, and they must take effect.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Set
from pathlib import Path

import torch
from peft import PeftConfig, get_peft_model, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import RopeScaling
from tunelet_api.stored import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PROJECTION_FILE
from tunelet_model.architecture import text_prefixes
from tunelet_model.base import embedding_width, meta_model, stored_dtype
from tunelet_model.peft_layout import PREFIX, without_duplicates
from tunelet_model.rope_scaling import overrides_for
from tunelet_model.safetensors_header import StoredTensor, read_headers
from tunelet_model.weights import StoredWeights
from tunelet_pod.mounts import files_in
from tunelet_pod.process import log
from tunelet_sidecar.export.effect import effect_problems
from tunelet_sidecar.export.tensor_files import dtype_name
from tunelet_sidecar.export.whole_model import has_weights

_PIECE_BYTES = 2**20


def _is_finite(tensor: torch.Tensor) -> bool:
    """Checks the extremes, which a NaN also becomes. `isfinite` on all values is slower, and needs as much memory."""
    return tensor.numel() == 0 or all(math.isfinite(extreme) for extreme in tensor.detach().aminmax())


def _stored_tensors(export: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of the shards that are on the disk."""
    headers = read_headers(files_in(export), [path.name for path in export.glob("model*.safetensors")])
    return {key: stored for header in headers.values() for key, stored in header.items()}


def _pieces(export: Path, stored: StoredTensor, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Reads a tensor through one small buffer, which is several times faster than allocating memory for all of it."""
    name, start, length = stored.data
    buffer = torch.empty(min(length, _PIECE_BYTES), dtype=torch.uint8)
    with (export / name).open("rb") as file:
        file.seek(start)
        for offset in range(0, length, _PIECE_BYTES):
            piece = buffer[: length - offset]
            file.readinto(piece.numpy().data)
            yield piece.view(dtype)


def _file_problems(path: Path, expected: Mapping[str, torch.Size], optional: Set[str] = frozenset()) -> Iterator[str]:
    with safe_open(path, "pt", backend="pread") as file:
        present = set(file.keys())
        yield from (f"{name} is missing" for name in expected.keys() - present - optional)
        yield from (f"{name} is unexpected" for name in present - expected.keys())
        for name in present & expected.keys():
            tensor = file.get_tensor(name)
            if tensor.shape != expected[name]:
                yield f"{name} has the shape {list(tensor.shape)}, not {list(expected[name])}"
            elif not _is_finite(tensor):
                yield f"{name} has values that are not finite"


def _adapter_problems(export: Path, model_dir: Path) -> Iterator[str]:
    config = PeftConfig.from_pretrained(export)
    config.base_model_name_or_path = None  # peft would warn that it is not the staged folder.
    with warnings.catch_warnings(action="ignore"):
        base = meta_model(model_dir)
        reached = text_prefixes(base)
        try:
            model = get_peft_model(base, config, low_cpu_mem_usage=True)
        except ValueError as error:
            return iter([f"peft cannot apply it to {type(base).__name__}: {str(error)[:200]}"])
        state = without_duplicates(get_peft_model_state_dict(model, save_embedding_layers=False))
    # With `bias: all`, peft lists the towers' biases too. Those that an adapter lacks keep the base model's values.
    of_towers = {name for name in state if name.endswith("bias") and not name.removeprefix(PREFIX).startswith(reached)}
    return _file_problems(export / ADAPTER_WEIGHTS, {name: tensor.shape for name, tensor in state.items()}, of_towers)


def _model_problems(export: Path, model_dir: Path, rope_scaling: RopeScaling | None) -> Iterator[str]:
    model = meta_model(export, stored_dtype(export))
    base = meta_model(model_dir)
    if type(model) is not type(base):
        yield f"it is a {type(model).__name__}, and the base model a {type(base).__name__}"
        return
    if rope_scaling:
        for name, value in overrides_for(base.config, rope_scaling).items():
            if getattr(model.config.get_text_config(), name) != value:
                yield f"its {name} is not what model.ropeScaling gives"
    skipped = set(StoredWeights(model_dir, base, "The base model").unused) if has_weights(model_dir) else set()
    try:
        weights = StoredWeights(export, model, "it")
        yield from (f"{key} is unexpected" for key in set(weights.unused) - skipped)
        yield from (f"{key} is missing" for key in skipped - set(weights.unused))
        stored_tensors = _stored_tensors(export)
        for name, tensor in model.named_parameters():
            stored = stored_tensors.get(weights.stored_key(name) or "")
            if stored and (stored.dtype, tuple(stored.shape)) == (dtype_name(tensor.dtype), tuple(tensor.shape)):
                pieces = _pieces(export, stored, tensor.dtype)
            else:
                pieces = iter([weights.read(name, tensor.dtype)])
            if not all(map(_is_finite, pieces)):
                yield f"{name} has values that are not finite"
    except JobError as error:
        yield str(error)


def _projection_problems(export: Path, model_dir: Path, prefix_width: int | None) -> Iterator[str]:
    """Checks the graph prefix's projection: `weight` [hidden, prefix_width] and `bias` [hidden]."""
    prefix_width = prefix_width or load_file(export / PROJECTION_FILE)["weight"].shape[1]
    hidden = embedding_width(meta_model(model_dir))
    shapes = {"weight": torch.Size([hidden, prefix_width]), "bias": torch.Size([hidden])}
    return _file_problems(export / PROJECTION_FILE, shapes)


def verify(
    export: Path, model_dir: Path, prefix_width: int | None = None, rope_scaling: RopeScaling | None = None
) -> None:
    """Raises `JobError` if a tensor of the export is missing, unexpected, of the wrong shape or not finite.

    Where `model_dir` has the base model's weights, it also does if the trained weights have no effect.
    """
    if (export / ADAPTER_CONFIG).exists():
        problems = list(_adapter_problems(export, model_dir))
    else:
        problems = list(_model_problems(export, model_dir, rope_scaling))
    if prefix_width or (export / PROJECTION_FILE).exists():
        problems += _projection_problems(export, model_dir, prefix_width)
    if not problems and has_weights(model_dir):
        problems = effect_problems(export, model_dir, rope_scaling)
    elif not problems:
        log.warning("The export's effect is not checked, as the base model's weights were not fetched")
    if problems:
        raise JobError(Reason.EXPORT_INVALID, f"The converted checkpoint has {len(problems)} problems: {min(problems)}")
