"""Compares Tunelet with TRL, tuned and at its defaults, on one workload."""

import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.limit import DEVICE, FlopCounter
from benchmarks.speed.peer import HAS_TRL, Options
from benchmarks.speed.race import ONE_GPU, Runner, managed_runners, run_round, spread, torchrun
from benchmarks.speed.workloads import Workload
from tunelet_cli.local.limits import usable_cores

PEER = "TRL" if HAS_TRL else "transformers and peft"
HEADER = (
    "workload",
    "",
    "tokens per second",
    "Tunelet's speed-up",
    "peak memory",
    "first step",
    "share of peak matmul throughput",
)


@dataclass(frozen=True)
class Result:
    """What one trainer did on one workload."""

    label: str
    rates: list[float]
    """The tokens per second of each round."""
    peak_memory: str
    first_step: float
    first_loss: float | None
    """None if the trainer's first step has other examples than the workload's."""
    flops_per_token: float
    processes: int

    def speed_ups(self, other: "Result") -> list[float]:
        """Returns how many times faster than the other it was, in each round that both have."""
        return [ours / theirs for ours, theirs in zip(self.rates, other.rates, strict=False)]

    def share_of(self, matmul_rate: float) -> float:
        """Returns the share of the peak matmul throughput that it reached."""
        return statistics.median(self.rates) * self.flops_per_token / matmul_rate

    def row(self, name: str, ours: "Result", matmul_rate: float) -> list[str]:
        """Returns its line of the table."""
        return [
            name if self is ours else "",
            self.label,
            spread(self.rates, ",.0f"),
            "" if self is ours else spread(ours.speed_ups(self), ".2f"),
            self.peak_memory,
            f"{self.first_step:.0f} s",
            f"{self.share_of(matmul_rate):.0%}",
        ]


def peer(workload: Workload, *options: Options, processes: int = 1) -> list[str]:
    """Returns the command that trains the workload with TRL."""
    arguments = json.dumps(workload.spec), str(workload.ids_file), *map(json.dumps, options)
    python = torchrun(processes) if processes > 1 else [sys.executable]
    return [*python, "-m", "benchmarks.speed.peer", *arguments]


def fastest(workload: Workload, *options: Options) -> Options:
    """Returns those of the options with which TRL is fastest."""
    output = subprocess.check_output(peer(workload, *options), env=os.environ | ONE_GPU)
    return dict(json.loads(output.splitlines()[-1]))


def peak_memory(runner: Runner) -> str:
    """Returns a running trainer's peak memory on its device, as a table cell."""
    if DEVICE == "cpu":
        peaks = runner.host_peaks()
        cell = f"{max(peaks) / 1e9:.2f} GB"
        if len(peaks) > 2:
            cell += f" ({sum(peaks) / 1e9:.2f} in total)"
        return cell
    logged = re.findall(r" peak (\d+)", "".join(runner.lines))
    if logged:
        return f"{int(logged[-1]) / 1e9:.2f} GB"
    work = next(filter(None, (process.environ().get("TUNELET_WORK_DIR") for process in runner.processes())))
    progress = json.loads(Path(work, "training.json").read_bytes())["progress"]
    return f"{progress['peakMemoryBytes'] / 1e9:.2f} GB"


def _result(label: str, runner: Runner, rates: list[float], workload: Workload) -> Result:
    log = "".join(runner.lines)
    world_size = re.search(r"world size (\d+)", log)
    processes = int(world_size[1]) if world_size else 1
    budget = None
    if "shared prefixes" in log:
        budget = int(re.findall(r"up to ([\d,]+) tokens", log)[0].replace(",", ""))
    measured = slice(1, len(runner.step_ends))
    flop_counter = FlopCounter(Path(workload.spec["model"]["uri"]))
    flops = sum(flop_counter.count(step, budget, processes) for step in workload.steps[measured])
    print(label, "losses", runner.losses, "tokens per second", [round(rate) for rate in rates], file=sys.stderr)
    return Result(
        label=f"{label}, {processes} processes" if processes > 1 else label,
        rates=rates,
        peak_memory=peak_memory(runner),
        first_step=runner.step_ends[0],
        first_loss=None if runner.packs else runner.losses[0],
        flops_per_token=flops / sum(workload.tokens[measured]),
        processes=processes,
    )


def race(starts: dict[str, Callable[[], Runner]], workload: Workload, rounds: int, steps: int) -> list[Result]:
    """Starts the trainers one after another, and runs them in alternating rounds."""
    with managed_runners() as runners:
        for start in starts.values():
            runners.append(start())
            runners[-1].wait_for_step(1)
            runners[-1].pause()
        rates: list[list[float]] = [[] for _ in runners]
        for number in range(rounds):
            for offset in range(len(runners)):
                index = (number + offset) % len(runners)  # Each round begins with another trainer.
                runner = runners[index]
                rates[index].append(run_round([runner], steps, runner.tokens if runner.packs else workload.tokens))
        return [_result(*trainer, workload) for trainer in zip(starts, runners, rates, strict=True)]


def check_same_work(ours: Result, *others: Result) -> None:
    """The adapter changes nothing in the first step, so all must have the same loss there."""
    assert ours.first_loss
    for other in others:
        if other.first_loss is not None and abs(other.first_loss / ours.first_loss - 1) > 0.02:
            raise RuntimeError(f"The first loss is {ours.first_loss}, but {other.first_loss} with {other.label}")


def against_tuned(name: str, workload: Workload, best: Options, rounds: int, steps: int, folder: Path) -> list[Result]:
    """Returns the results of Tunelet, of tuned TRL and, on a CPU, of tuned TRL with a process for each core."""
    packs = bool(best.get("packing"))
    cores = usable_cores()
    starts: dict[str, Callable[[], Runner]] = {
        "Tunelet": lambda: Runner.of_job(folder, name, workload.spec),
        f"{PEER}, tuned": lambda: Runner(peer(workload, best), packs=packs),
    }
    if DEVICE == "cpu" and cores > 1 and workload.spec["training"]["globalBatchSize"] % cores == 0:
        # Another thread count would take another minute to compile for.
        command = peer(workload, best | {"torch_compile": False}, processes=cores)
        starts[f"{PEER}, tuned, a process for each core"] = lambda: Runner(command, {"OMP_NUM_THREADS": "1"}, packs)
    results = race(starts, workload, rounds, steps)
    check_same_work(*results)
    return results


def with_defaults(workload: Workload, ours: Result, rounds: int, steps: int) -> Result:
    """Returns the result of TRL at its defaults."""
    (result,) = race({f"{PEER}, defaults": lambda: Runner(peer(workload, {}))}, workload, rounds, steps)
    check_same_work(ours, result)
    return result
