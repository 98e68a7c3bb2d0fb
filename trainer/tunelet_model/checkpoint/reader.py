"""Loads a checkpoint. The format is `torch.distributed.checkpoint`, with trainable parameters and Adam's moments.

It has no frozen weight, and of the buffers only those that an export holds. The step number, which is also the
position in the data and in the schedule, is the folder's name.
"""

import pickle
import warnings
from enum import EnumType
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import inside_folder
from tunelet_model.checkpoint.flat_shard import FlatShard
from tunelet_model.compat.torch import CHECKPOINT_INDEX_GLOBALS
from tunelet_model.text_only_names import text_only_name

INDEX = ".metadata"
PARAMETERS = "parameters"
BUFFERS = "buffers"
MOMENTS = ("exp_avg", "exp_avg_sq")

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


def key(section: str, name: str) -> str:
    """Returns a tensor's key in a checkpoint. `section` is `PARAMETERS`, `BUFFERS` or one of `MOMENTS`."""
    return f"{section}/{name}"


def _enum_member(enum: object, name: str) -> object:
    if not isinstance(enum, EnumType):
        raise pickle.UnpicklingError("getattr is not allowed in a checkpoint")
    return enum.__members__[name]


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # How early releases of Python 3.11 pickle an enum's member.
            return _enum_member
        if name not in CHECKPOINT_INDEX_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a checkpoint")
        return super().find_class(module, name)


class _Reader(FileSystemReader):
    """Accepts only tensors. torch's reader unpickles the index, and every other entry, without restriction."""

    def read_metadata(self, *_args: Any, **_options: Any) -> Metadata:
        return self.index

    @cached_property
    def index(self) -> Metadata:
        try:
            with (Path(self.path) / INDEX).open("rb") as file:
                metadata: Metadata = _RestrictedUnpickler(file).load()
            if not all(isinstance(entry, TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()):
                raise ValueError("it holds more than tensors")
            for file_range in metadata.storage_data.values():
                inside_folder(file_range.relative_path)
        except Exception as error:  # A damaged pickle raises nearly anything.
            raise JobError(Reason.CHECKPOINT_INVALID, f"The checkpoint's index is refused: {error}") from error
        return metadata


def chunk_metadata(shard: FlatShard) -> list[ChunkStorageMetadata]:
    """Describes a shard's chunks for torch's planners."""
    return [ChunkStorageMetadata(torch.Size(offsets), chunk.shape) for offsets, chunk in shard.chunks.items()]


class _FlatShardPlanner(DefaultLoadPlanner):
    """Plans to load a state dict whose values are `FlatShard`s."""

    def set_up_planner(self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False) -> None:
        """Keeps the state dict as it is. torch's planner would drop the values that are not tensors."""
        self.state_dict = dict(state_dict)
        self.metadata = metadata

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata
        items = []
        for name, shard in self.state_dict.items():
            entry = self.metadata.state_dict_metadata.get(name)
            if not isinstance(entry, TensorStorageMetadata) or entry.size != shard.shape:
                raise ValueError(f"it has no {name} of the shape {list(shard.shape)}")
            items += create_read_items_for_chunk_list(name, entry, chunk_metadata(shard))
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        chunk: Tensor = self.state_dict[index.fqn].chunks[index.offset]
        return chunk


def _load(state: dict[str, FlatShard], reader: _Reader) -> None:
    reader.read_metadata()  # torch's load would swallow the reason for a refusal.
    try:
        state_dict_loader.load(state, storage_reader=reader, planner=_FlatShardPlanner(), no_dist=True)
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise JobError(Reason.CHECKPOINT_INVALID, f"The checkpoint does not fit this job: {cause}") from error


def _stored_keys(reader: _Reader) -> dict[str, str]:
    """Returns each tensor's key in the checkpoint, by the key that it would be saved under today.

    With `bias: all`, release 0.1.0 saved the bias of one of `modulesToSave` under peft's inner name, beside the
    unused original.
    """
    keys = (stored for stored in reader.index.state_dict_metadata if ".original_module." not in stored)
    return {stored.replace(".modules_to_save.", "."): stored for stored in keys}


def load(state: dict[str, FlatShard], folder: Path) -> None:
    """Loads a checkpoint into the shards of `state`, whatever strategy and number of ranks saved it."""
    reader = _Reader(folder)
    stored = _stored_keys(reader)
    by_stored_key = {}
    for name, shard in state.items():
        by_stored_key[stored.get(name) or stored.get(text_only_name(name), name)] = shard
    _load(by_stored_key, reader)


class StoredTensors:
    """Reads the parameters and buffers of a checkpoint one at a time, unsharded."""

    def __init__(self, folder: Path) -> None:
        self._reader = _Reader(folder)
        index = self._reader.index
        self._entries: dict[str, Any] = index.state_dict_metadata
        self._keys = {
            current.partition("/")[2]: stored
            for current, stored in _stored_keys(self._reader).items()
            if current.startswith((PARAMETERS, BUFFERS))
        }
        self.names = list(self._keys)
        self.files = {
            file_range.relative_path
            for chunk, file_range in index.storage_data.items()
            if not chunk.fqn.startswith(MOMENTS)
        }
        """The files that `read` needs, apart from the index."""

    def read(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """Returns one of `names` in `dtype`, by default the dtype that it is stored in."""
        entry = self._entries[self._keys[name]]
        tensor = torch.empty(entry.size, dtype=dtype or entry.properties.dtype)
        _load({self._keys[name]: FlatShard.whole(tensor)}, self._reader)
        return tensor
