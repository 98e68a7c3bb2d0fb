"""Reads a model's bytes ahead of their use, and fetches each only once among the ranks that need it.

The reads are known beforehand. They are laid end to end and cut into blocks, which the ranks take turns to fetch and
to broadcast. So each of N ranks fetches 1/N of the model under every strategy, and still sees whole weights, as
quantizing, dequantizing and transformers' conversions need. Broadcasting moves what one forward pass of FSDP does.
"""

import math
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tunelet_pod import heartbeat
from tunelet_pod.malloc import prefer_huge_pages
from tunelet_pod.mounts import MAX_READ_BYTES, MAX_REQUESTS, ByteRange, RangeFiles, read_ahead

_BLOCKS_PER_RANK = 16
"""At least this many, so that one block more or less hardly changes a rank's share."""


@dataclass(frozen=True)
class Readers:
    """The ranks that read the same bytes together."""

    group: dist.ProcessGroup | None = None
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    """Where `group` exchanges tensors."""
    requests: int = MAX_REQUESTS
    """How many this rank may have under way."""

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0


ALONE = Readers()


def _cut_into_blocks(ranges: Iterable[ByteRange], block_bytes: int) -> list[list[ByteRange]]:
    """Returns the requests that make up each block. Neighbours in a file share a request."""
    blocks: list[list[ByteRange]] = []
    free = 0
    for file, start, length in ranges:
        end = start + length
        while start < end:
            if not free:
                blocks.append([])
                free = block_bytes
            block = blocks[-1]
            taken = min(end - start, free)
            if block and block[-1].file == file and block[-1].start + block[-1].length == start:
                block[-1] = block[-1]._replace(length=block[-1].length + taken)
            else:
                block.append(ByteRange(file, start, taken))
            start += taken
            free -= taken
    return blocks


def _broadcast(content: bytes, length: int, sender: int, readers: Readers) -> memoryview:
    """Returns the sender's `content` on every rank."""
    if readers.rank == sender:
        block = torch.frombuffer(bytearray(content), dtype=torch.uint8).to(readers.device)
        dist.broadcast(block, group=readers.group, group_src=sender)
        return memoryview(content)
    block = torch.empty(length, dtype=torch.uint8, device=readers.device)
    dist.broadcast(block, group=readers.group, group_src=sender)
    return block.cpu().numpy().data


def _blocks(files: RangeFiles, ranges: Sequence[ByteRange], readers: Readers) -> Iterator[memoryview]:
    """Yields the bytes of all ranges, end to end, a block at a time."""
    block_bytes = MAX_READ_BYTES
    if readers.size > 1:
        total = sum(byte_range.length for byte_range in ranges)
        block_bytes = min(block_bytes, math.ceil(total / (_BLOCKS_PER_RANK * readers.size)))
    blocks = _cut_into_blocks(ranges, block_bytes)
    own_requests = [request for block in blocks[readers.rank :: readers.size] for request in block]
    fetched = read_ahead(files, own_requests, readers.requests)
    for index, block in enumerate(blocks):
        sender = index % readers.size
        content = b"".join(next(fetched) for _ in block) if sender == readers.rank else b""
        heartbeat.send()
        if readers.size == 1:
            yield memoryview(content)
        else:
            yield _broadcast(content, sum(request.length for request in block), sender, readers)


def _tensors(
    files: RangeFiles, ranges: Sequence[ByteRange], readers: Readers
) -> Generator[tuple[ByteRange, Tensor], None, None]:
    """Yields each range with its bytes, uint8 [length], on the CPU."""
    blocks = _blocks(files, ranges, readers)
    block = memoryview(b"")
    for byte_range in ranges:
        tensor = torch.empty(byte_range.length, dtype=torch.uint8)
        prefer_huge_pages(tensor.data_ptr(), byte_range.length)
        unfilled = tensor.numpy()
        while len(unfilled):
            block = block or next(blocks)
            count = min(len(block), len(unfilled))
            unfilled[:count] = np.frombuffer(block[:count], np.uint8)
            unfilled = unfilled[count:]
            block = block[count:]
        yield byte_range, tensor


class _Plan:
    """Ranges that will be read in about this order. One that is listed twice is fetched once, and kept in between."""

    def __init__(self, files: RangeFiles, ranges: Iterable[ByteRange], readers: Readers) -> None:
        self.reads_left = Counter(ranges)
        self._arrivals = _tensors(files, list(self.reads_left), readers)
        self._arrived: dict[ByteRange, Tensor] = {}

    def take(self, byte_range: ByteRange) -> Tensor:
        while byte_range not in self._arrived:
            self._arrived.update([next(self._arrivals)])
        self.reads_left[byte_range] -= 1
        if self.reads_left[byte_range]:
            return self._arrived[byte_range].clone()
        return self._arrived.pop(byte_range)

    def close(self) -> None:
        self._arrivals.close()


class RangeReader:
    def __init__(self, files: RangeFiles) -> None:
        self.files = files
        self._plans: list[_Plan] = []

    @property
    def is_reading_ahead(self) -> bool:
        return bool(self._plans)

    @contextmanager
    def reading_ahead(self, ranges: Iterable[ByteRange], readers: Readers) -> Iterator[None]:
        """Announces the reads of the `with` block. All of `readers` must announce the same, and read in one order."""
        with closing(_Plan(self.files, ranges, readers)) as plan:
            self._plans.append(plan)
            try:
                yield
            finally:
                self._plans.remove(plan)

    def read(self, byte_range: ByteRange) -> Tensor:
        """Returns the bytes, uint8 [length]. This rank alone fetches a range that was not announced."""
        for plan in self._plans:
            if plan.reads_left[byte_range]:
                return plan.take(byte_range)
        return _Plan(self.files, [byte_range], ALONE).take(byte_range)
