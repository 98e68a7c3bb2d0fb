"""Where a step's time goes on a CPU, and what the speed-up would be if only its matmuls took time."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.local import placed
from benchmarks.speed.beside_trl import Result
from benchmarks.speed.profiled_rank import STEP
from benchmarks.speed.race import torchrun
from benchmarks.speed.workloads import Workload
from tunelet_cli.local.limits import usable_cores
from tunelet_pod.environment import trainer_environment
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.stage.program import stage

# An operation counts for the first part whose pattern matches its name.
_PARTS = {
    "matmuls": r"mkldnn::_linear_pointwise|aten::(mm|bmm|addmm_?|_grouped_mm)$",
    "attention": r"aten::_scaled_dot_product",
    "other operations": r"aten::",
}
HEADER = (
    "workload",
    *_PARTS,
    "Python, and waiting for ranks",
    "speed-up",
    "if only the matmuls took time",
    "and ran at the peak",
)


def profile_step(workload: Workload, processes: int, folder: Path) -> dict[str, float]:
    """Returns each operation's share of a step, averaged over the ranks."""
    root = Path(tempfile.mkdtemp(dir=folder))
    work = WorkDir(placed(root, workload.spec))
    stage(work)
    threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes))}
    environment = trainer_environment(os.environ) | work.placement.environment() | threads
    command = [*torchrun(processes), "-m", "benchmarks.speed.profiled_rank", str(root)]
    subprocess.run(command, check=True, env=environment, stdout=sys.stderr)
    shares: dict[str, float] = defaultdict(float)
    for file in root.glob("profile-*.json"):
        seconds = json.loads(file.read_bytes())
        step_seconds = seconds.pop(STEP)
        for operation, own in seconds.items():
            shares[operation] += own / step_seconds / processes
    return shares


def row(name: str, workload: Workload, ours: Result, tuned: Result, matmul_rate: float, folder: Path) -> list[str]:
    """Profiles the workload, and returns its line of the table."""
    shares = profile_step(workload, ours.processes, folder)
    for operation in sorted(shares, key=shares.__getitem__, reverse=True)[:15]:
        print(f"{shares[operation]:6.1%} {operation}", file=sys.stderr)
    parts = dict.fromkeys(_PARTS, 0.0)
    for operation, share in shares.items():
        part = next((part for part, pattern in _PARTS.items() if re.match(pattern, operation)), None)
        if part:
            parts[part] += share
    rest = 1 - sum(parts.values())
    speed_up = statistics.median(ours.speed_ups(tuned))
    speed_ups = (speed_up, speed_up / parts["matmuls"], speed_up / ours.share_of(matmul_rate))
    return [name, *(f"{share:.0%}" for share in (*parts.values(), rest)), *(f"{times:.2f}" for times in speed_ups)]
