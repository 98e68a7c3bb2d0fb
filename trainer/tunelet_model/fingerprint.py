"""Detects whether a base model is still the one that an adapter was trained on, without reading all its weights."""

import hashlib
from fnmatch import fnmatchcase
from pathlib import Path

from tunelet_api import identity
from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import TRAINED_ON, TrainedOn
from tunelet_model.safetensors_header import read_headers
from tunelet_pod.mounts import files_in, read_ahead
from tunelet_pod.workdir import read

_SAMPLE_BYTES = 256
# What release 0.1.0 recorded for a model whose files are not named as transformers names them.
_EMPTY_FINGERPRINT = identity.digest({})


def _samples(model_dir: Path) -> dict[str, str]:
    """Returns the digest of each tensor's first bytes, by its key."""
    files = files_in(model_dir)
    names = [name for name in files if fnmatchcase(name, "model*.safetensors")]
    names = names or [name for name in files if fnmatchcase(name, "[!.]*.safetensors")]
    starts = {}
    for header in read_headers(files, names).values():
        for key, tensor in header.items():
            starts[key] = tensor.data._replace(length=min(tensor.data.length, _SAMPLE_BYTES))
    samples = read_ahead(files, starts.values())
    return {key: hashlib.sha256(sample).hexdigest() for key, sample in zip(starts, samples, strict=True)}


def fingerprint(model_dir: Path, model_name: str = "The model") -> str:
    """Returns a digest of the start of every tensor. It does not depend on how they are sharded into files."""
    try:
        return identity.digest(_samples(model_dir))
    except ValueError as error:
        raise JobError(Reason.MODEL_INVALID, f"{model_name} has a damaged safetensors file") from error


def check_base(folder: Path, model_dir: Path, model_name: str, known: str | None = None) -> None:
    """Raises a `JobError` if the adapter in `folder`, a checkpoint or an export, was trained on other weights.

    `known` is the model's fingerprint, if the caller has it already.
    """
    trained_on = read(folder / TRAINED_ON, TrainedOn)
    if not trained_on or trained_on.fingerprint in (None, _EMPTY_FINGERPRINT):
        return
    if (known or fingerprint(model_dir, model_name)) != trained_on.fingerprint:
        raise JobError(Reason.MODEL_CHANGED, f"{model_name} has other weights than those that the adapter learned on")
