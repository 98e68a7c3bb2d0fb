"""Reads the headers of safetensors files by range, without torch. The library opens only files on disk."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from tunelet_pod.mounts import MAX_READ_BYTES, ByteRange, RangeFiles, read_ahead

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class StoredTensor(NamedTuple):
    dtype: str
    """As the format names it, such as BF16."""
    shape: list[int]
    data: ByteRange


Header = dict[str, StoredTensor]
"""By key, in the order of the file."""


def _parse(content: bytes, name: str, file_size: int) -> Header:
    entries = json.loads(content)
    entries.pop("__metadata__", None)
    data_start = _LENGTH_BYTES + len(content)
    header = {}
    for key, entry in entries.items():
        start, end = entry["data_offsets"]
        shape = list(entry["shape"])
        are_counts = all(isinstance(number, int) and number >= 0 for number in (start, end, *shape))
        if not are_counts or not start <= end <= file_size - data_start:
            raise ValueError(f"{key} is not within {name}")
        header[key] = StoredTensor(str(entry["dtype"]), shape, ByteRange(name, data_start + start, end - start))
    return dict(sorted(header.items(), key=lambda item: item[1].data))


def read_headers(files: RangeFiles, names: Sequence[str]) -> dict[str, Header]:
    """Returns the header of each named file. Raises `ValueError` for a file that is damaged or cut short."""
    prefixes = read_ahead(files, (ByteRange(name, 0, min(_LENGTH_BYTES, files[name].size)) for name in names))
    parts: list[ByteRange] = []
    for name, prefix in zip(names, prefixes, strict=True):
        length = int.from_bytes(prefix, "little")
        if length > min(_MAX_HEADER_BYTES, files[name].size - _LENGTH_BYTES):
            raise ValueError(f"{name} has no header")
        parts += ByteRange(name, _LENGTH_BYTES, length).split(MAX_READ_BYTES)
    contents = dict.fromkeys(names, b"")
    for part, content in zip(parts, read_ahead(files, parts), strict=True):
        contents[part.file] += content
    try:
        return {name: _parse(content, name, files[name].size) for name, content in contents.items()}
    except (AttributeError, KeyError, RecursionError, TypeError) as error:
        raise ValueError(f"a header is damaged: {error!r}") from error
