"""A job of two processes against two jobs of one that run at once. Each process gets as many examples either way."""

import os
from pathlib import Path

from benchmarks.speed.race import GPUS, Runner, field, spread, turn
from benchmarks.speed.workloads import Workload


def line(name: str, workload: Workload, rounds: int, steps: int, folder: Path) -> str:
    spec, tokens = workload.spec, workload.tokens
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2))}
    doubled = spec["training"] | {"globalBatchSize": 2 * spec["training"]["globalBatchSize"]}
    with field() as runners:
        both = spec | {"training": doubled, "parallel": {"processesPerNode": 2}}
        runners.append(Runner.of_job(folder, "both", both, threads | {"CUDA_VISIBLE_DEVICES": ",".join(GPUS[:2])}))
        runners[0].until(1)
        runners[0].stop()
        for number in range(2):
            own = {"CUDA_VISIBLE_DEVICES": GPUS[number % len(GPUS)]}
            runners.append(Runner.of_job(folder, f"alone-{number}", spec, threads | own))
        for runner in runners[1:]:
            runner.until(1)
            runner.stop()
        paired = [first + second for first, second in zip(tokens[::2], tokens[1::2], strict=False)]
        rates = [(turn(runners[:1], steps, paired), turn(runners[1:], steps, tokens)) for _ in range(rounds)]
    together, apart = (spread(own, ",.0f") for own in zip(*rates, strict=True))
    return f"| {name} | {together} | {apart} | {spread([a / b for a, b in rates], '.0%')} |"
