"""A job of two processes against two jobs of one that run at once. Each process gets as many examples either way."""

import os
from pathlib import Path

from benchmarks.speed.race import GPUS, Runner, managed_runners, run_round, spread
from benchmarks.speed.workloads import Workload

HEADER = ("workload", "one job with two ranks", "two concurrent jobs with one rank each", "scaling efficiency")


def row(name: str, workload: Workload, rounds: int, steps: int, folder: Path) -> list[str]:
    """Returns the workload's line of the table."""
    spec = workload.spec
    tokens = workload.tokens
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2))}
    doubled = spec["training"] | {"globalBatchSize": 2 * spec["training"]["globalBatchSize"]}
    with managed_runners() as runners:
        both = spec | {"training": doubled, "parallel": {"processesPerNode": 2}}
        runners.append(Runner.of_job(folder, "both", both, threads | {"CUDA_VISIBLE_DEVICES": ",".join(GPUS[:2])}))
        runners[0].wait_for_step(1)
        runners[0].pause()
        for number in range(2):
            device = {"CUDA_VISIBLE_DEVICES": GPUS[number % len(GPUS)]}
            runners.append(Runner.of_job(folder, f"alone-{number}", spec, threads | device))
        for runner in runners[1:]:
            runner.wait_for_step(1)
            runner.pause()
        paired = [first + second for first, second in zip(tokens[::2], tokens[1::2], strict=False)]
        rates = [(run_round(runners[:1], steps, paired), run_round(runners[1:], steps, tokens)) for _ in range(rounds)]
    together, apart = (spread(column, ",.0f") for column in zip(*rates, strict=True))
    return [name, together, apart, spread([a / b for a, b in rates], ".0%")]
