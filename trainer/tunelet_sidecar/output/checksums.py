"""A stored file's checksums: a SHA-256 of the whole, and for a checkpoint's shard a CRC-32 of each chunk.

With the latter, a pod can verify the ranges that it reads without fetching the rest.
"""

import hashlib
import math
import zlib
from dataclasses import replace

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import StoredFile
from tunelet_sidecar.storage.remote import RemoteFile
from tunelet_sidecar.storage.transfer import PART_BYTES

_SHARD_SUFFIX = ".distcp"
_DIGITS = 8  # Of a CRC-32 in hex.


def _chunk_size(file_size: int) -> int:
    """Returns a power of two that grows with the square root of the size: 4 KiB for 200 KB, and 1 MiB for 13 GB.

    That keeps both the folder manifest and the bytes that are read in vain small. It divides `PART_BYTES`.
    """
    return min(1 << math.isqrt(64 * file_size).bit_length(), PART_BYTES // 2)


def _crc32s(content: bytes, chunk_size: int) -> str:
    view = memoryview(content)
    return "".join(f"{zlib.crc32(view[start : start + chunk_size]):08x}" for start in range(0, len(view), chunk_size))


class Checksums:
    """Computes a file's checksums from its parts, which must be multiples of `PART_BYTES`, except for the last."""

    def __init__(self, name: str, size: int) -> None:
        self._chunk_size = _chunk_size(size) if name.endswith(_SHARD_SUFFIX) else None
        self._size = 0
        self._sha256 = hashlib.sha256()
        self._crc32s: list[str] = []

    def update(self, part: bytes) -> None:
        self._size += len(part)
        self._sha256.update(part)
        if self._chunk_size:
            self._crc32s.append(_crc32s(part, self._chunk_size))

    def result(self) -> StoredFile:
        return StoredFile(
            size=self._size,
            sha256=self._sha256.hexdigest(),
            chunk_size=self._chunk_size,
            chunk_crc32="".join(self._crc32s) if self._chunk_size else None,
        )


def mismatch_error(uri: str) -> JobError:
    """Returns the error for a file that is not what its folder manifest lists."""
    return JobError(Reason.CHECKPOINT_INVALID, f"{uri} is missing or does not match its checksum")


def verifying(file: RemoteFile, chunk_size: int, chunk_crc32: str) -> RemoteFile:
    """Returns the same file, whose reads fetch whole chunks and raise `JobError` if one is damaged."""

    def fetch(start: int, length: int) -> bytes:
        first = start // chunk_size
        end = -(-(start + length) // chunk_size)
        offset = first * chunk_size
        content = file.fetch(offset, min(end * chunk_size, file.size) - offset)
        if _crc32s(content, chunk_size) != chunk_crc32[first * _DIGITS : end * _DIGITS]:
            raise mismatch_error(file.uri)
        return content[start - offset : start - offset + length]

    return replace(file, fetch=fetch, fetch_chunks=None)
