"""Training speed: against TRL, with checkpoints, and on two processes. Prints Markdown."""

import argparse
import os
import signal
import statistics
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.speed import beside_trl, pauses, profiling, threads, tuning, two_processes, workloads
from benchmarks.speed.beside_trl import PEER, Result
from benchmarks.speed.limit import DEVICE, faster_dtype, matmul_rate
from benchmarks.speed.report import Report
from benchmarks.speed.workloads import BATCHES, Workload
from tunelet_cli.local.limits import usable_cores

_USUAL_PARTS = (*BATCHES, "defaults", "threads")
_PARTS = (*_USUAL_PARTS, "checkpoints", "processes")
# A workload whose speed-up over tuned TRL is below this is profiled.
_TARGETS = {"banking77": 3, "gsm8k": 2, "chat": 2, "experts": 2}
_ROUNDS_OF_DEFAULTS = 2


def _arguments() -> argparse.Namespace:
    on_gpu = DEVICE == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds banking77/, gsm8k/ and sharegpt/")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_USUAL_PARTS)
    parser.add_argument("--output", type=Path, help="a file that always has the results so far")
    parser.add_argument("--minutes", type=float, default=0, help="stop after so long, and print the results so far")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: the faster on this device")
    parser.add_argument("--rounds", type=int, default=5 if on_gpu else 3)
    parser.add_argument("--steps", type=int, default=5 if on_gpu else 1, help="in a round")
    parser.add_argument("--scale", type=int, default=16 if on_gpu else 1, help="multiplies the batches")
    parser.add_argument("--compile-seconds", type=int, default=90, help="the limit for trying torch.compile; 0: do not")
    parser.add_argument("--model", default=workloads.DENSE)
    parser.add_argument("--mixture", default=workloads.MIXTURE)
    return parser.parse_args()


class Benchmark:
    """Measures the parts that were asked for, the most important first."""

    def __init__(self, arguments: argparse.Namespace, root: Path) -> None:
        self._arguments = arguments
        self._root = root
        self._dtype = arguments.dtype or faster_dtype()
        self._rate = matmul_rate(self._dtype)
        self._rounds: tuple[int, int] = arguments.rounds, arguments.steps
        # A program may get a step or two ahead before it is stopped.
        self._steps = (arguments.rounds + 1) * (arguments.steps + 2)
        device = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{usable_cores()} CPU cores"
        peer = f"TRL {version('trl')}" if PEER == "TRL" else PEER
        peak = f"The peak matmul throughput was {self._rate / 1e9:,.0f} GFLOP/s."
        self.report = Report(
            f"These results are from {device}, in {self._dtype}, with {peer}. {peak}", arguments.output
        )

    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._root))

    def _workload(self, name: str, steps: int) -> Workload:
        is_mixture = name == "experts"
        model = self._root / ("mixture" if is_mixture else "dense")
        if not model.exists():
            source = self._arguments.mixture if is_mixture else self._arguments.model
            workloads.local_copy(source, model, workloads.MIXTURE_LAYERS if is_mixture else None)
        batch = BATCHES[name] * self._arguments.scale
        return workloads.prepare(name, self._arguments.data, model, self._dtype, batch, steps, self._folder())

    def _compare(self, name: str) -> tuple[Workload, list[Result]]:
        workload = self._workload(name, self._steps)
        # On a GPU, the settings must fit in memory with the whole model.
        sample = workloads.scaled_down(workload, self._folder()) if DEVICE == "cpu" else workload
        tuned = tuning.tune(sample, self._arguments.compile_seconds)
        results = beside_trl.against_tuned(name, workload, tuned.best, *self._rounds, self._folder())
        self.report.add(beside_trl.HEADER, name, *(result.row(name, results[0], self._rate) for result in results))
        self.report.add(tuning.HEADER, name, tuned.row(name))
        return workload, results

    def _profile(self, name: str, workload: Workload, ours: Result, *peers: Result) -> None:
        fastest = min(peers, key=lambda peer: statistics.median(ours.speed_ups(peer)))
        if DEVICE == "cpu" and statistics.median(ours.speed_ups(fastest)) < _TARGETS[name]:
            with self.report.measuring(f"the profile of {name}"):
                row = profiling.row(name, workload, ours, fastest, self._rate, self._folder())
                self.report.add(profiling.HEADER, name, row)

    def run(self) -> None:
        """Fills the report."""
        report = self.report
        only = self._arguments.only
        rounds, steps = self._rounds
        compared = {}
        for name in (name for name in BATCHES if name in only):
            with report.measuring(name):
                compared[name] = self._compare(name)
        for name, (workload, results) in compared.items():
            self._profile(name, workload, *results)
        if "defaults" in only:
            for name, (workload, (ours, *_)) in compared.items():
                with report.measuring(f"{name} with {PEER}'s defaults"):
                    result = beside_trl.with_defaults(workload, ours, min(rounds, _ROUNDS_OF_DEFAULTS), steps)
                    report.add(beside_trl.HEADER, name, result.row(name, ours, self._rate))
        if "threads" in only and DEVICE == "cpu":
            with report.measuring("processes against threads"):
                rows = threads.rows(self._workload("gsm8k", self._steps), rounds, steps, self._folder())
                report.add(threads.HEADER, "gsm8k", *rows)
        if "processes" in only and torch.cuda.device_count() != 1:
            for name in ("banking77", "gsm8k"):
                with report.measuring(f"{name} on two ranks"):
                    row = two_processes.row(name, self._workload(name, 2 * self._steps), rounds, steps, self._folder())
                    report.add(two_processes.HEADER, name, row)
        if "checkpoints" in only:
            with report.measuring("checkpoints"):
                report.paragraphs.append("\n".join(pauses.lines(self._workload("banking77", 1), self._folder())))


def main() -> int:
    arguments = _arguments()
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ.pop("OMP_NUM_THREADS", None)  # Every trainer gets all cores.
    torch.set_num_threads(usable_cores())
    for number in (signal.SIGALRM, signal.SIGTERM):  # An exception, so that the paused trainers are killed.
        signal.signal(number, lambda *_: sys.exit("Stopped before the end"))
    signal.alarm(round(arguments.minutes * 60))
    with tempfile.TemporaryDirectory() as root:
        benchmark = Benchmark(arguments, Path(root))
        try:
            benchmark.run()
        finally:
            print(benchmark.report.text(), end="")
    return 0 if benchmark.report.is_complete else 1


if __name__ == "__main__":
    sys.exit(main())
