"""Writes safetensors files with one tensor in memory at a time. The library's writer needs them all at once.

A file's header comes first, but is known last. Space is left for it, so that each byte is written once. The format
allows the rest of that space to be padded.
"""

import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import save
from torch import Tensor

from tunelet_model.weights import INDEX
from tunelet_pod.mounts import unmount
from tunelet_sidecar.export import shards
from tunelet_sidecar.export.shards import PushedShards, PushShard

_HEADER_LENGTH_BYTES = 8
# Enough for some 600 tensors. A shard also ends when its header is full.
_SHARD_HEADER_BYTES = 2**17
# The most that the header needs for a tensor, apart from its name: the dtype, the shape and two offsets.
_ENTRY_BYTES = 160
# The widest dtype's size. Memory mapping needs each tensor to start at a multiple of its own.
_ALIGNMENT = 8
# A larger tensor is written before the next is read, so that two such are never in memory together.
_WRITE_BEHIND_BYTES = 2**27

NamedTensors = Iterable[tuple[str, Tensor]]


@cache
def dtype_name(dtype: torch.dtype) -> str:
    """Returns safetensors' name for a dtype, such as BF16, from a header that the library writes."""
    file = save({"": torch.empty(0, dtype=dtype)})
    header = json.loads(file[_HEADER_LENGTH_BYTES:])
    return str(header[""]["dtype"])


def _entry_bytes(name: str) -> int:
    return len(json.dumps(name)) + _ENTRY_BYTES


def _aligned(tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Yields last, and with the widest dtype first, the few tensors whose size would misalign those after them."""
    uneven = []
    for name, tensor in tensors:
        if tensor.nbytes % _ALIGNMENT:
            uneven.append((name, tensor))
        else:
            yield name, tensor
        del tensor  # Otherwise it would stay in memory while the next one is read.
    yield from sorted(uneven, key=lambda named: -named[1].itemsize)


def _write_data(tensors: NamedTensors, file: IO[bytes]) -> dict[str, Any]:
    """Appends the tensors' bytes, in a thread while the next tensor is read. Returns their entries in the header."""
    entries = {}
    offset = 0
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(file.flush)
        for name, tensor in _aligned(tensors):
            offsets = [offset, offset + tensor.nbytes]
            entries[name] = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": offsets}
            offset += tensor.nbytes
            writing.result()
            writing = pool.submit(_append, tensor, file)
            if tensor.nbytes > _WRITE_BEHIND_BYTES:
                writing.result()
            del tensor
        writing.result()
    return entries


def _append(tensor: Tensor, file: IO[bytes]) -> None:
    file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def _write(tensors: NamedTensors, path: Path, entries_bytes: int) -> dict[str, int]:
    """Writes a file whose header has `entries_bytes` for the tensors. Returns each tensor's size in bytes."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    header_bytes = len(json.dumps(header)) + entries_bytes
    header_bytes += -header_bytes % _ALIGNMENT
    with path.open("wb") as file:
        file.seek(_HEADER_LENGTH_BYTES + header_bytes)
        entries = _write_data(tensors, file)
        encoded = json.dumps(header | entries, separators=(",", ":")).encode()
        if len(encoded) > header_bytes:
            raise ValueError(f"The header of {path.name} needs {len(encoded)} bytes, and has {header_bytes}")
        file.seek(0)
        file.write(header_bytes.to_bytes(_HEADER_LENGTH_BYTES, "little") + encoded.ljust(header_bytes))
    return {name: entry["data_offsets"][1] - entry["data_offsets"][0] for name, entry in entries.items()}


def write_file(tensors: NamedTensors, path: Path, names: Iterable[str] | None = None) -> dict[str, int]:
    """Writes one safetensors file, and returns each tensor's size in bytes.

    `names` are those of `tensors`. Without them, all tensors are in memory at once.
    """
    if names is None:
        tensors = list(tensors)
        names = [name for name, _ in tensors]
    return _write(tensors, path, sum(map(_entry_bytes, names)))


def write_shards(tensors: NamedTensors, folder: Path, limit: int | None = None, push: PushShard | None = None) -> None:
    """Writes sharded safetensors files and their index. Only a shard of a single tensor exceeds `limit` bytes.

    With `push`, each shard but the last leaves the disk before the next is written.
    """
    max_bytes = limit or shards.SHARD_BYTES
    source = iter(tensors)
    # The next tensor, if any. It is popped from a list so that no variable keeps it alive after it is written.
    lookahead = list(islice(source, 1))

    def next_shard() -> Iterator[tuple[str, Tensor]]:
        shard_bytes = 0
        entries_bytes = 0
        while lookahead:
            tensor_bytes = lookahead[0][1].nbytes
            entries_bytes += _entry_bytes(lookahead[0][0])
            if entries_bytes > _SHARD_HEADER_BYTES or (shard_bytes and shard_bytes + tensor_bytes > max_bytes):
                return
            shard_bytes += tensor_bytes
            yield lookahead.pop()
            lookahead.extend(islice(source, 1))

    unmount(folder)
    pushed = PushedShards(push) if push else None
    written: dict[str, dict[str, int]] = {}
    while lookahead:
        path = folder / f"model-{len(written) + 1:05d}.safetensors"
        written[path.name] = _write(next_shard(), path, _SHARD_HEADER_BYTES)
        if pushed and lookahead:
            pushed.add(path)

    weight_map: dict[str, str] = {}
    for name, sizes in written.items():
        file = folder / name
        if not pushed or len(written) == 1:  # The usual name has the number of shards, which a push cannot wait for.
            file = file.rename(file.with_stem(f"{file.stem}-of-{len(written):05d}"))
        weight_map |= dict.fromkeys(sizes, file.name)
    total_size = sum(sum(sizes.values()) for sizes in written.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
