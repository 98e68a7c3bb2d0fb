"""Loads a checkpoint. The format is `torch.distributed.checkpoint`, with trainable parameters and Adam's moments.

It has no frozen weight, and of the buffers only those that an export holds. The step number, which is also the
position in the data and in the schedule, is the folder's name.
"""

import io
import os
import pickle
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import EnumType
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import CHECKPOINT_INDEX, inside_folder
from tunelet_model.checkpoint.exchange import exchange
from tunelet_model.checkpoint.flat_shard import FlatShard
from tunelet_model.compat.torch import CHECKPOINT_INDEX_GLOBALS
from tunelet_model.range_reader import ALONE, Readers
from tunelet_model.text_only_names import text_only_name
from tunelet_pod.mounts import ByteRange, RangeFiles, files_in, is_mounted, read_ahead

INDEX = CHECKPOINT_INDEX
PARAMETERS = "parameters"
BUFFERS = "buffers"
MOMENTS = ("exp_avg", "exp_avg_sq")

_REQUESTS_TO_DISK = 2
_REQUESTS_TO_STORE = 16

_Plan = dict[ByteRange, list[ReadItem]]
"""The stored chunks to read, each with the parts of it that are copied."""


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


def _read_index(folder: Path) -> Metadata:
    """Accepts only tensors. torch's reader unpickles the index, and every other entry, without restriction."""
    try:
        with (folder / INDEX).open("rb") as file:
            index: Metadata = _RestrictedUnpickler(file).load()
        if not all(isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
            raise ValueError("it holds more than tensors")
        for file_range in index.storage_data.values():
            inside_folder(file_range.relative_path)
    except Exception as error:  # A damaged pickle raises nearly anything.
        raise JobError(Reason.CHECKPOINT_INVALID, f"The checkpoint's index is refused: {error}") from error
    return index


def chunk_metadata(shard: FlatShard) -> list[ChunkStorageMetadata]:
    """Describes a shard's chunks for torch's planners."""
    return [ChunkStorageMetadata(torch.Size(offsets), chunk.shape) for offsets, chunk in shard.chunks.items()]


def _misfit(cause: object) -> JobError:
    return JobError(Reason.CHECKPOINT_INVALID, f"The checkpoint does not fit this job: {cause}")


def _plan(state: Mapping[str, FlatShard], index: Metadata, files: RangeFiles) -> _Plan:
    plan: _Plan = defaultdict(list)
    for name, shard in state.items():
        entry = index.state_dict_metadata.get(name)
        if not isinstance(entry, TensorStorageMetadata) or entry.size != shard.shape:
            raise _misfit(f"it has no {name} of the shape {list(shard.shape)}")
        for item in create_read_items_for_chunk_list(name, entry, chunk_metadata(shard)):
            stored_at = index.storage_data.get(item.storage_index)
            file = files.get(stored_at.relative_path) if stored_at else None
            if not file or not 0 <= stored_at.offset < stored_at.offset + stored_at.length <= file.size:
                raise _misfit(f"its files lack a part of {name}")
            plan[ByteRange(stored_at.relative_path, stored_at.offset, stored_at.length)].append(item)
    return plan


def _region(tensor: Tensor, offsets: torch.Size, lengths: torch.Size) -> Tensor:
    for dim, (offset, length) in enumerate(zip(offsets, lengths, strict=True)):
        tensor = tensor.narrow(dim, offset, length)
    return tensor


def _load_parts(stored_chunk: Any, items: list[ReadItem]) -> list[Tensor]:
    """Loads a chunk from a file object, and returns the part of it that each item asks for."""
    try:
        chunk = torch.load(stored_chunk, map_location="cpu", weights_only=True)
        return [_region(chunk, item.storage_offsets, item.lengths) for item in items]
    except Exception as error:  # As above.
        raise _misfit(error) from error


def _copy_parts(parts: list[Tensor], items: list[ReadItem], state: Mapping[str, FlatShard]) -> None:
    for item, part in zip(items, parts, strict=True):
        target = state[item.dest_index.fqn].chunks[tuple(item.dest_index.offset or ())]
        _region(target, item.dest_offsets, item.lengths).copy_(part)


def _copy_chunks(
    contents: Iterable[tuple[ByteRange, bytes | bytearray]], plan: _Plan, state: Mapping[str, FlatShard]
) -> None:
    """Copies stored chunks, which may come in any order, into the shards that overlap them."""
    for byte_range, content in contents:
        items = plan[byte_range]
        _copy_parts(_load_parts(io.BytesIO(content), items), items, state)


def _load_alone(state: Mapping[str, FlatShard], index: Metadata, files: RangeFiles, requests: int) -> None:
    plan = _plan(state, index, files)
    ranges = sorted(plan)
    _copy_chunks(zip(ranges, read_ahead(files, ranges, requests), strict=True), plan, state)


def _stored_keys(index: Metadata) -> dict[str, str]:
    """Returns each tensor's key in the checkpoint, by the key that it would be saved under today.

    With `bias: all`, release 0.1.0 saved the bias of one of `modulesToSave` under peft's inner name, beside the
    unused original.
    """
    keys = (stored for stored in index.state_dict_metadata if ".original_module." not in stored)
    return {stored.replace(".modules_to_save.", "."): stored for stored in keys}


def load(state: dict[str, FlatShard], folder: Path, readers: Readers = ALONE) -> None:
    """Loads a checkpoint into the shards of `state`, whatever strategy and number of ranks saved it.

    All of `readers` call it together, and share the fetching of a checkpoint that is not on disk.
    """
    index = _read_index(folder)
    stored = _stored_keys(index)
    by_stored_key = {}
    for name, shard in state.items():
        by_stored_key[stored.get(name) or stored.get(text_only_name(name), name)] = shard
    files = {name: file for name, file in files_in(folder).items() if name.endswith(".distcp")}
    if not is_mounted(folder):
        _load_alone(by_stored_key, index, files, _REQUESTS_TO_DISK)
        return
    plan = _plan(by_stored_key, index, files)
    _copy_chunks(exchange(files, list(plan), readers), plan, by_stored_key)


class _FileSlice(io.RawIOBase):
    """A range of an open file, which `torch.load` reads straight into its tensor."""

    def __init__(self, file: IO[bytes], byte_range: ByteRange) -> None:
        self._descriptor = file.fileno()
        self._range = byte_range
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._range.length}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._range.length - self._position)]
        done = 0
        while done < len(view):  # One call reads at most 2 GiB.
            count = os.preadv(self._descriptor, [view[done:]], self._range.start + self._position + done)
            if not count:
                break
            done += count
        self._position += done
        return done


class StoredTensors:
    """Reads the parameters and buffers of a checkpoint one at a time, unsharded."""

    def __init__(self, folder: Path) -> None:
        index = _read_index(folder)
        self._index = index
        self._files = files_in(folder)
        self._folder = folder
        self._is_mounted = is_mounted(folder)
        self._entries: dict[str, Any] = index.state_dict_metadata
        self._keys = {
            current.partition("/")[2]: stored
            for current, stored in _stored_keys(index).items()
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
        state = {self._keys[name]: FlatShard.whole(tensor)}
        if self._is_mounted:
            _load_alone(state, self._index, self._files, _REQUESTS_TO_STORE)
            return tensor
        for byte_range, items in _plan(state, self._index, self._files).items():
            with (self._folder / byte_range.file).open("rb") as file:
                parts = _load_parts(_FileSlice(file, byte_range), items)
            if parts[0].shape == tensor.shape and parts[0].dtype == tensor.dtype:
                return parts[0].detach()
            _copy_parts(parts, items, state)
        return tensor
