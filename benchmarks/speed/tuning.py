"""Runs the search for TRL's fastest settings, and says what it has found."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass

from benchmarks.speed.peer import Options
from benchmarks.speed.race import ONE_GPU
from benchmarks.speed.search import BATCHINGS, COMPILE, FINDINGS, REFINEMENTS
from benchmarks.speed.workloads import Workload

_TRIED = (*BATCHINGS, *REFINEMENTS)
HEADER = ("workload", *(name if " " in name or name == "padded" else f"`{name}`" for name in _TRIED), "tuned TRL")


@dataclass(frozen=True)
class Tuning:
    """TRL's fastest settings, and a cell of the table for each that was tried."""

    best: Options
    cells: dict[str, str]

    def row(self, name: str) -> list[str]:
        """Returns the workload's line of the table."""
        shared = ("gradient_checkpointing", "weights")
        chosen = ", ".join(f"`{key}={value}`" for key, value in self.best.items() if key not in shared)
        return [name, *(self.cells.get(tried, "not tried") for tried in _TRIED), chosen]


def tune(workload: Workload, compile_seconds: int) -> Tuning:
    """Searches on this workload. If compiling fails or takes too long, the result is the best without it."""
    arguments = json.dumps(workload.spec), str(workload.ids_file), str(compile_seconds)
    command = [sys.executable, "-m", "benchmarks.speed.search", *arguments]
    done = subprocess.run(command, env=os.environ | ONE_GPU, stdout=subprocess.PIPE, text=True)
    reports = [line.removeprefix(FINDINGS) for line in done.stdout.splitlines() if line.startswith(FINDINGS)]
    if not reports:
        raise RuntimeError(f"The search for TRL's settings ended with code {done.returncode}")
    findings = json.loads(reports[-1])
    cells = {tried: f"{speed:.2f}" for tried, speed in findings["speeds"].items()}
    unfinished = [name for name in REFINEMENTS if name not in cells]
    if unfinished and done.returncode == -signal.SIGALRM:
        cells[COMPILE] = f"not compiled in {compile_seconds} s"
    elif unfinished and done.returncode:
        cells[unfinished[0]] = "failed"
    return Tuning(findings["best"], cells)
