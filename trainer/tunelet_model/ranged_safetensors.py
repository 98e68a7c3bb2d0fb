"""A safetensors file that is read by range, with the methods of the library's `safe_open` that Tunelet uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tunelet_model.range_reader import RangeReader
from tunelet_model.safetensors_header import Header, StoredTensor, read_headers
from tunelet_pod.mounts import ByteRange

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


@dataclass(frozen=True)
class RangedTensor:
    """A tensor that has not been read. Indexing it with a slice of its first dimension reads that part."""

    reader: RangeReader
    stored: StoredTensor

    def get_shape(self) -> list[int]:
        return list(self.stored.shape)

    def byte_range(self, first_dim: slice) -> ByteRange:
        """Returns where a slice without a step is stored."""
        file, start, length = self.stored.data
        if not self.stored.shape or not length:
            return self.stored.data
        rows = range(self.stored.shape[0])[first_dim]
        row_bytes = length // self.stored.shape[0]
        return ByteRange(file, start + rows.start * row_bytes, len(rows) * row_bytes)

    def __getitem__(self, first_dim: slice) -> Tensor:
        shape = self.get_shape()
        if shape:
            shape[0] = len(range(shape[0])[first_dim])
        content = self.reader.read(self.byte_range(first_dim))
        return content.view(_DTYPES[self.stored.dtype]).view(shape)


class RangedFile:
    def __init__(self, reader: RangeReader, header: Header) -> None:
        for key, stored in header.items():
            if stored.dtype not in _DTYPES:
                raise ValueError(f"{key} has the unknown dtype {stored.dtype}")
            if stored.data.length != math.prod(stored.shape) * _DTYPES[stored.dtype].itemsize:
                raise ValueError(f"the bytes of {key} do not fit its shape")
        self._reader = reader
        self._header = header

    def offset_keys(self) -> list[str]:
        return list(self._header)

    def get_slice(self, key: str) -> RangedTensor:
        return RangedTensor(self._reader, self._header[key])

    def get_tensor(self, key: str) -> Tensor:
        return self.get_slice(key)[:]


def open_ranged(reader: RangeReader, names: Sequence[str]) -> list[RangedFile]:
    """Opens the named files, whose headers are read in parallel. Raises `ValueError` if one is missing or damaged."""
    missing = set(names) - reader.files.keys()
    if missing:
        raise ValueError(f"there is no {min(missing)}")
    return [RangedFile(reader, header) for header in read_headers(reader.files, names).values()]
