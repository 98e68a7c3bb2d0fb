"""Time and memory of `stage` for 100,000 rows and for 1,000,000. Linux only.

Usage: python -m benchmarks.preparing [mix|jsonl|json|csv|parquet|jsonl.gz]...
"""

import csv
import gzip
import json
import os
import random
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import save_file
from transformers import AutoConfig, AutoTokenizer

from benchmarks.local import measure, placed
from tunelet_api.placement import PROGRAMS

COUNTS = (100_000, 1_000_000)
SAMPLE = Path(__file__).parent.parent / "examples/alerts.jsonl"


class Figures(NamedTuple):
    """What one `stage` process took."""

    seconds: float
    cpu_seconds: float
    memory: int

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.cpu_seconds:.0f} s of CPU, {self.memory / 1e6:.0f} MB"


def _prompt_completion(prompt: str, completion: str) -> dict[str, Any]:
    return {"prompt": prompt, "completion": completion}


def _messages(prompt: str, completion: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]}


def _alpaca(prompt: str, completion: str) -> dict[str, Any]:
    return {"instruction": prompt, "output": completion}


def _ticket(prompt: str, completion: str) -> dict[str, Any]:
    return {"subject": prompt, "route": completion}


def _write(path: Path, count: int, as_row: Callable[[str, str], dict[str, Any]]) -> None:
    """Writes `count` of the demo's rows, each made unique by the file's name and a number."""
    sample = [json.loads(line) for line in SAMPLE.read_text(encoding="utf-8").splitlines()]
    drawn = random.Random(path.name).choices(sample, k=count)
    rows = [as_row(f"{row['prompt']} #{path.stem}{number}", row["completion"]) for number, row in enumerate(drawn)]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
        return
    open_file = gzip.open if path.suffix == ".gz" else open
    with open_file(path, "wt", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        elif path.suffix == ".json":
            file.write(json.dumps(rows))
        else:
            file.write("\n".join(map(json.dumps, rows)))


def _write_data(root: Path, case: str, count: int) -> dict[str, Any]:
    """Writes `count` rows, into one file or into three sources, and returns the job's `data`."""
    if case != "mix":
        _write(root / f"train.{case}", count, _prompt_completion)
        return {"train": [str(root / f"train.{case}")]}
    _write(root / "chats.jsonl", count // 2, _messages)
    _write(root / "tasks.parquet", count * 3 // 10, _alpaca)
    _write(root / "tickets.csv", count // 5, _ticket)
    ticket_columns = {"prompt": "subject", "completion": "route"}
    sources = [
        {"uri": str(root / "chats.jsonl")},
        {"uri": str(root / "tasks.parquet"), "repeat": 0.5, "systemPrompt": "Route the alert."},
        {"uri": str(root / "tickets.csv"), "repeat": 2.5, "columns": ticket_columns},
    ]
    return {"sources": sources, "validationFraction": 0.05}


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _stage(model: Path, case: str, count: int) -> Figures:
    root = model / "work"
    root.mkdir()
    placement = placed(root, {"model": {"uri": str(model)}, "data": _write_data(root, case, count)})
    cpu_before = _children_cpu_seconds()
    memory, seconds = measure([sys.executable, *PROGRAMS["stage"]], os.environ | placement.environment())
    shutil.rmtree(root)
    return Figures(seconds, _children_cpu_seconds() - cpu_before, memory)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        for part in (AutoConfig, AutoTokenizer):
            part.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(name)
        save_file({"unused": np.zeros(1)}, Path(name, "model.safetensors"))  # `stage` only takes its fingerprint.
        print(f"| data | {COUNTS[0]:,} rows | {COUNTS[1]:,} rows | time ratio | CPU time ratio | memory ratio |")
        print(f"{'|---' * 6}|")
        for case in sys.argv[1:] or ["jsonl"]:
            small, large = (_stage(Path(name), case, count) for count in COUNTS)
            ratios = " | ".join(f"{of_large / of_small:.2f}" for of_small, of_large in zip(small, large, strict=True))
            print(f"| {case} | {small} | {large} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
