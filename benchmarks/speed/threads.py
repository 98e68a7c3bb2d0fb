"""Tunelet on a CPU with a process for each core, against one process with a thread for each."""

from functools import partial
from pathlib import Path

from benchmarks.speed.beside_trl import check_same_work, race
from benchmarks.speed.race import Runner, spread
from benchmarks.speed.workloads import Workload

HEADER = ("gsm8k", "tokens per second", "of the first row", "first step")


def rows(workload: Workload, rounds: int, steps: int, folder: Path) -> list[list[str]]:
    """Returns the lines of the table."""
    one = workload.spec | {"parallel": {"processesPerNode": 1}}
    spinning = {"GOMP_SPINCOUNT": "300000"}
    starts = {
        "as `tunelet run` chooses": partial(Runner.of_job, folder, "chosen", workload.spec),
        "one process": partial(Runner.of_job, folder, "one", one),
        "one process, with OpenMP's default spinning": partial(Runner.of_job, folder, "spinning", one, spinning),
    }
    results = race(dict(starts), workload, rounds, steps)
    check_same_work(*results)
    lines = []
    for result in results:
        ratio = "" if result is results[0] else spread(result.speed_ups(results[0]), ".0%")
        lines.append([result.label, spread(result.rates, ",.0f"), ratio, f"{result.first_step:.0f} s"])
    return lines
