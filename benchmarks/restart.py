"""Times a restart against the least that any trainer needs: importing torch and transformers, loading, and one step.

    python -m benchmarks.restart

Each figure is the time from starting the first process to the end of the first step. The job is stopped after each.
"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.local import manifest
from tests.kit import tiny
from tunelet_api.placement import PROGRAMS
from tunelet_api.spec import FineTuneJob
from tunelet_cli.local.run import placements

ROUNDS = 3
ROWS = 5_000
BATCH_SIZE = 4
TOKENS = 128
SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8}

PEER = f"""
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters())
ids = torch.randint(model.config.vocab_size, ({BATCH_SIZE}, {TOKENS}))
model(input_ids=ids, labels=ids).loss.backward()
optimizer.step()
print(" step 1/1", file=sys.stderr, flush=True)
"""


def write_job(folder: Path) -> dict[str, Any]:
    """Writes a random model, rows of about `TOKENS` tokens, and the job manifest, which it returns."""
    tiny.save_model(folder / "model", **SIZES)  # type: ignore[no-untyped-call]
    rng = random.Random(0)
    with (folder / "train.jsonl").open("w") as file:
        for _ in range(ROWS):
            row = {name: rng.randbytes(TOKENS // 4 - 2).hex() for name in ("prompt", "completion")}
            print(json.dumps(row), file=file)
    spec = {
        "model": {"uri": str(folder / "model")},
        "data": {"train": [str(folder / "train.jsonl")]},
        "lora": {"rank": 16},
        "training": {"globalBatchSize": BATCH_SIZE},
        "output": {"uri": str(folder / "out")},
    }
    job = manifest("restart", spec)
    (folder / "job.yaml").write_text(json.dumps(job))
    return job


def time_of_first_step(*arguments: str | Path, environment: dict[str, str] | None = None) -> float:
    """Runs Python until it logs a step, and stops it with SIGTERM. Returns the monotonic time of that step."""
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stderr
        lines = []
        for line in process.stderr:
            lines.append(line)
            if re.search(r" step \d+/", line):
                stepped_at = time.monotonic()
                process.terminate()
                process.communicate()
                return stepped_at
    raise RuntimeError(f"No step was trained:\n{''.join(lines)}")


def as_a_pod(job: dict[str, Any]) -> float:
    """Starts the programs as a kubelet does: stage to its end, then the sidecar and the trainer."""
    with tempfile.TemporaryDirectory() as root:
        placement = placements(FineTuneJob.model_validate(job), Path(root), cpu=True)[0]
        environment = dict(os.environ) | placement.environment()
        quietly: dict[str, Any] = {"env": environment, "stderr": subprocess.DEVNULL}
        subprocess.run([sys.executable, *PROGRAMS["stage"]], check=True, **quietly)
        with subprocess.Popen([sys.executable, *PROGRAMS["sidecar"]], **quietly) as sidecar:
            try:
                return time_of_first_step(*PROGRAMS["trainer"], environment=environment)
            finally:
                sidecar.terminate()


def main() -> None:
    """Prints the median of each, and its ratio to the peer's."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        job = write_job(folder)
        starts: dict[str, Callable[[], float]] = {
            "torch and transformers alone": lambda: time_of_first_step("-c", PEER, folder / "model"),
            "a pod's programs": lambda: as_a_pod(job),
            "tunelet run": lambda: time_of_first_step("-m", "tunelet_cli", "run", folder / "job.yaml"),
        }
        starts["tunelet run"]()  # The first attempt, which the others resume.
        seconds: dict[str, list[float]] = {name: [] for name in starts}
        for _ in range(ROUNDS):
            for name, start in starts.items():
                started = time.monotonic()
                seconds[name].append(start() - started)
    peer = statistics.median(seconds["torch and transformers alone"])
    print("| to the end of the first step | seconds | range | ratio |\n|---|---|---|---|")
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"| {name} | {median:.1f} | {min(times):.1f} to {max(times):.1f} | {median / peer:.2f} |")


if __name__ == "__main__":
    main()
