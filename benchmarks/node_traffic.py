"""The bytes that cross between two nodes in a LoRA step under FSDP, as the kernel counts them. Linux only.

Usage: python -m benchmarks.node_traffic
"""

# mypy: allow-untyped-calls

import json
import os
import socket
import struct
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from tests.kit import gang, programs, tiny

NODES = 2
PROCESSES = 2
# The proportions of Llama 3.1 8B, at an eighth of its width and a quarter of its depth. LoRA rank 2 is to this model
# what rank 16 is to that.
SIZES = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "vocab_size": 4008,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "initializer_range": 0.02,
}
MEASURED_STEP = 2
_BYTES_RECEIVED_OFFSET = 128  # In Linux's `struct tcp_info`.

Connection = tuple[tuple[str, int], tuple[str, int]]
"""The local and the remote address."""


def _bytes_received() -> dict[Connection, int]:
    """Returns the payload that has arrived on each TCP connection of this process."""
    received = {}
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_ESTABLISHED:
            with socket.fromfd(connection.fd, connection.family, connection.type) as duplicate:
                info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                (count,) = struct.unpack_from("Q", info, _BYTES_RECEIVED_OFFSET)
                received[duplicate.getsockname()[:2], duplicate.getpeername()[:2]] = count
    return received


def _count_a_step(file: Path) -> None:
    """In each worker: writes to the file what all ranks have received from the other node in one step."""
    snapshots = []

    def snapshot(trainer: Any) -> None:
        trainer.world.barrier()
        snapshots.append(_bytes_received())
        trainer.world.barrier()

    def report(trainer: Any) -> None:
        snapshot(trainer)
        before, after = snapshots
        by_rank = trainer.world.all_gather({ends: count - before.get(ends, 0) for ends, count in after.items()})
        node_of = {ends: rank // PROCESSES for rank, received in enumerate(by_rank) for ends in received}
        crossed = 0
        for received in by_rank:
            for (local, remote), count in received.items():
                if (remote, local) in node_of and node_of[remote, local] != node_of[local, remote]:
                    crossed += count
        if trainer.world.rank == 0:
            file.write_text(json.dumps(crossed), encoding="utf-8")

    gang.before_step(MEASURED_STEP, snapshot)
    gang.before_step(MEASURED_STEP + 1, report)


def _measure(root: Path, micro_batches: int, memory: int | None) -> tuple[int, int]:
    """Returns the bytes of a step, and the adapter's parameters. Without `memory` the planner keeps the flat mesh."""
    folder = Path(tempfile.mkdtemp(dir=root))
    batch_size = NODES * PROCESSES * micro_batches
    sections = {
        "model": {"dtype": "bfloat16"},
        "lora": {"rank": 2},
        "training": {"maxSteps": MEASURED_STEP + 1, "globalBatchSize": batch_size, "microBatchTokens": 1},
        "parallel": {"nodes": NODES, "processesPerNode": PROCESSES, "strategy": "fsdp"},
    }
    pods = gang.work_dirs(folder, root / "model", root / "train.jsonl", sections, memory)
    gang.stage_and_launch(pods, partial(_count_a_step, folder / "bytes"))
    return json.loads((folder / "bytes").read_bytes()), pods[0].staged.preflight.size.trained_parameters


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    lines = ["| micro-batches in a step | flat mesh | HSDP | ratio |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        model = tiny.model("llama", **SIZES).bfloat16()
        model.save_pretrained(root / "model")
        tiny.tokenizer().save_pretrained(root / "model")
        rows = (json.dumps({"prompt": f"{number}", "completion": f"{number * 7}"}) for number in range(64))
        (root / "train.jsonl").write_text("\n".join(rows), encoding="utf-8")
        try:
            for micro_batches in (1, 4):
                flat, _ = _measure(root, micro_batches, memory=None)
                hybrid, adapter = _measure(root, micro_batches, memory=4 * 2**30)
                lines.append(
                    f"| {micro_batches} | {flat / 1e6:,.1f} MB | {hybrid / 1e6:.2f} MB | {hybrid / flat:.2%} |"
                )
        finally:
            programs.stop()
    parameters = model.num_parameters()
    print(f"The adapter has {adapter / parameters:.2%} of the model's {parameters:,} parameters.", *lines, sep="\n")


if __name__ == "__main__":
    main()
