"""Fetches each byte of a checkpoint once, and sends it to the ranks that need it.

After a change of layout, a rank needs parts of many chunks in many files, and a checksum covers more than such a part.
So each of N ranks fetches a contiguous 1/N of the files instead, a block at a time, and an all-to-all follows each
block. Under the layout that saved the checkpoint, that run of bytes is mostly the rank's own files.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from tunelet_model.range_reader import Readers
from tunelet_pod import heartbeat
from tunelet_pod.mounts import MAX_READ_BYTES, ByteRange, RangeFiles, read_ahead


class _Piece(NamedTuple):
    """The part of one block that belongs to one of the ranges that this rank wants."""

    turn: int
    """The block's place among those that its rank fetches."""
    start: int
    """Within the block."""
    length: int
    wanted: ByteRange
    offset: int
    """Within `wanted`."""


class _Blocks:
    """Cuts the files into blocks, and assigns those to the ranks."""

    def __init__(self, files: RangeFiles, ranks: int) -> None:
        share = math.ceil(sum(file.size for file in files.values()) / ranks)
        self.of_rank: list[list[ByteRange]] = [[] for _ in range(ranks)]
        self._of_file: dict[str, list[tuple[ByteRange, int, int]]] = defaultdict(list)
        """Each block with its rank and its turn."""
        bytes_before = 0
        for name in sorted(files, key=_by_writing_rank):
            start = 0
            while start < files[name].size:
                rank, into_share = divmod(bytes_before, share)
                # The checksums' chunks divide `MAX_READ_BYTES`, so only the ends of a share cut one.
                length = min(files[name].size - start, MAX_READ_BYTES - start % MAX_READ_BYTES, share - into_share)
                block = ByteRange(name, start, length)
                self._of_file[name].append((block, rank, len(self.of_rank[rank])))
                self.of_rank[rank].append(block)
                start += length
                bytes_before += length

    def pieces(self, wanted: Sequence[ByteRange]) -> list[list[_Piece]]:
        """Returns the pieces of `wanted` that each rank fetches."""
        by_rank: list[list[_Piece]] = [[] for _ in self.of_rank]
        for byte_range in wanted:
            blocks = self._of_file[byte_range.file]
            index = bisect_right(blocks, byte_range.start, key=lambda entry: entry[0].start) - 1
            offset = 0
            while offset < byte_range.length:
                block, rank, turn = blocks[index]
                start = byte_range.start + offset - block.start
                length = min(byte_range.length - offset, block.length - start)
                by_rank[rank].append(_Piece(turn, start, length, byte_range, offset))
                offset += length
                index += 1
        return by_rank


def _by_writing_rank(name: str) -> tuple[int, str]:
    """Sorts `__2_0.distcp` and `__2_adam_0.distcp` together, and before `__10_0.distcp`."""
    return len(name.lstrip("_").partition("_")[0]), name


def _all_to_all(outgoing: list[list[memoryview]], lengths: list[int], readers: Readers) -> memoryview:
    """Sends each rank its parts. Returns, end to end, what each rank has sent, which is `lengths` bytes."""
    joined = bytearray().join(part for parts in outgoing for part in parts)
    if readers.size == 1:
        return memoryview(joined)
    received = torch.empty(sum(lengths), dtype=torch.uint8)
    sent_lengths = [sum(part.nbytes for part in parts) for parts in outgoing]
    sent = torch.from_numpy(np.frombuffer(joined, np.uint8))
    dist.all_to_all_single(received, sent, lengths, sent_lengths, readers.group)
    return received.numpy().data


def _swap_requests(pieces: list[list[_Piece]], readers: Readers) -> dict[int, list[tuple[int, int, int]]]:
    """Tells each rank what this one wants. Returns the (rank, start, length) that are wanted of each own block."""
    requests = [np.array([piece[:3] for piece in of_rank], np.int64) for of_rank in pieces]
    sizes = [[np.array([request.nbytes], np.int64).data] for request in requests]
    lengths = np.frombuffer(_all_to_all(sizes, [8] * readers.size, readers), np.int64)
    received = _all_to_all([[request.data] for request in requests], lengths.tolist(), readers)
    by_turn = defaultdict(list)
    for rank, of_rank in enumerate(np.split(np.frombuffer(received, np.uint8), lengths.cumsum()[:-1])):
        for turn, start, length in of_rank.view(np.int64).reshape(-1, 3).tolist():
            by_turn[turn].append((rank, start, length))
    return by_turn


def exchange(files: RangeFiles, wanted: Sequence[ByteRange], readers: Readers) -> Iterator[tuple[ByteRange, bytearray]]:
    """Yields each of `wanted` with its content, as it arrives. All of `readers` call it together."""
    blocks = _Blocks(files, readers.size)
    pieces = blocks.pieces(wanted)
    to_send = _swap_requests(pieces, readers)
    to_receive = defaultdict(list)
    for rank, of_rank in enumerate(pieces):
        for piece in of_rank:
            to_receive[piece.turn].append((rank, piece))

    fetched = read_ahead(files, blocks.of_rank[readers.rank], readers.requests)
    contents: dict[ByteRange, bytearray] = {}
    missing = {byte_range: byte_range.length for byte_range in wanted}
    for turn in range(max(map(len, blocks.of_rank))):
        block = memoryview(next(fetched, b""))
        heartbeat.send()
        outgoing: list[list[memoryview]] = [[] for _ in range(readers.size)]
        for rank, start, length in to_send[turn]:
            outgoing[rank].append(block[start : start + length])
        lengths = [0] * readers.size
        for rank, piece in to_receive[turn]:
            lengths[rank] += piece.length
        received = _all_to_all(outgoing, lengths, readers)

        for _, piece in to_receive[turn]:
            if piece.wanted not in contents:
                contents[piece.wanted] = bytearray(piece.wanted.length)
            contents[piece.wanted][piece.offset : piece.offset + piece.length] = received[: piece.length]
            received = received[piece.length :]
            missing[piece.wanted] -= piece.length
            if not missing[piece.wanted]:
                yield piece.wanted, contents.pop(piece.wanted)
