"""The checkpoint format: `torch.distributed.checkpoint` with trainable parameters and Adam's moments, nothing else.

The step number, which is the position in the data and in the schedule too, is the folder's name.
"""

import pickle
import warnings
from enum import EnumType
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import inside_folder

PARAMETERS = "parameters"
MOMENTS = ("exp_avg", "exp_avg_sq")

_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "bfloat16", "float16", "float32"},
}

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


def key(kind: str, name: str) -> str:
    return f"{kind}/{name}"


class _Writer(FileSystemWriter):
    def storage_meta(self) -> None:
        """Left out: it would record the work directory, as a pickled path that differs between Python versions."""


def _enum_member(kind: object, name: str) -> object:
    if not isinstance(kind, EnumType):
        raise pickle.UnpicklingError("getattr has no place in a checkpoint")
    return kind.__members__[name]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # How early releases of Python 3.11 pickle an enum's member.
            return _enum_member
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint")
        return super().find_class(module, name)


class _Reader(FileSystemReader):
    """torch's reader unpickles `.metadata`, and every entry that is no tensor, without restriction."""

    def read_metadata(self, *_args: Any, **_options: Any) -> Metadata:
        try:
            with (Path(self.path) / ".metadata").open("rb") as file:
                metadata: Metadata = _Unpickler(file).load()
            if not all(isinstance(entry, TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()):
                raise ValueError("it holds more than tensors")
            for entry in metadata.storage_data.values():
                inside_folder(entry.relative_path)
        except Exception as error:  # A damaged pickle raises nearly anything.
            raise JobError(Reason.CHECKPOINT_INVALID, f"The checkpoint's index is refused: {error}") from error
        return metadata


def save(state: dict[str, Tensor], folder: Path) -> None:
    """Called by all processes. Each writes its share into its own pod's `folder`; the first also writes the index."""
    state_dict_saver.save(state, storage_writer=_Writer(folder))


def load(state: dict[str, Tensor], folder: Path) -> None:
    """Fills the tensors of `state`, whatever layout wrote the checkpoint."""
    reader = _Reader(folder)
    reader.read_metadata()  # torch's load would swallow the reason for a refusal.
    try:
        state_dict_loader.load(state, storage_reader=reader, no_dist=True)
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise JobError(Reason.CHECKPOINT_INVALID, f"The checkpoint does not fit this job: {cause}") from error


def read_parameters(folder: Path) -> dict[str, Tensor]:
    prefix = key(PARAMETERS, "")
    state = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in _Reader(folder).read_metadata().state_dict_metadata.items()
        if name.startswith(prefix) and isinstance(entry, TensorStorageMetadata)
    }
    load(state, folder)
    return {name.removeprefix(prefix): tensor for name, tensor in state.items()}
