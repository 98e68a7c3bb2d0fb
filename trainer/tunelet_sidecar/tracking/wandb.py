"""The Weights & Biases tracker. Once the run is open, W&B's background process queues and retries."""

import os
from typing import Any

import wandb

from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.tracking.tracker import Point, RunStatus, run_key, run_settings

# What these settings turn off would describe the sidecar, not the training.
_METRICS_ONLY = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class Client:
    """A `Tracker` that is configured by the `WANDB_*` environment variables."""

    pause_factor = 1.0

    def __init__(self, work: WorkDir, output: Output) -> None:
        self._work = work
        self._output = output
        self._run: Any = None

    def open(self) -> int:
        self._run = self._run or wandb.init(
            id=run_key(self._work, self._output),
            resume="allow",
            name=os.environ.get("WANDB_NAME") or self._work.job.metadata.name,
            config=run_settings(self._work),
            settings=wandb.Settings(**_METRICS_ONLY),
        )
        return max(int(self._run.step) - 1, 0)

    def send(self, points: list[Point]) -> None:
        for point in points:
            self._run.log(point.values, step=point.step, commit=True)

    def send_scores(self, scores: Point) -> None:
        self._run.summary.update(scores.values)

    def close(self, status: RunStatus) -> None:
        run = self._run
        self._run = None
        run.finish(exit_code=0 if status == RunStatus.FINISHED else 1)
