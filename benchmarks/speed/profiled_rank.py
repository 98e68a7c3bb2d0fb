"""A rank of the trainer that profiles its second step. It writes the seconds of each operation, and of the step.

Usage: torchrun profiled_rank.py FOLDER
"""

import json
import os
import sys
import time
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from tunelet_pod.environment import set_up_libraries

STEP = "step"


def main(folder: Path) -> None:
    set_up_libraries(bitsandbytes=False)
    from tunelet_trainer import loop, worker

    profiler = profile(activities=[ProfilerActivity.CPU])
    started = 0.0

    def before_step(trainer: loop.Trainer, step: int) -> None:
        nonlocal started
        if step == 2:
            profiler.start()
            trainer.world.barrier()
            started = time.perf_counter()
        elif step == 3:
            seconds = {STEP: time.perf_counter() - started}
            profiler.stop()
            seconds |= {event.key: event.self_cpu_time_total / 1e6 for event in profiler.key_averages()}
            (folder / f"profile-{trainer.world.rank}.json").write_text(json.dumps(seconds))
            os._exit(0)

    loop.register_step_pre_hook(before_step)
    worker.main()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
