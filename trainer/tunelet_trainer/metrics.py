"""Keeps `metrics.jsonl` and the progress that status shows."""

import resource
import shutil
import sys
from collections import deque

import torch

from tunelet_api.report import Progress, Report
from tunelet_api.stored import METRICS, StepMetrics
from tunelet_trainer.process import log
from tunelet_trainer.workdir import WorkDir, write


def _peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Recorder:
    """One in each pod. It starts from the checkpoint's lines, so a repeated step stands in the file once."""

    def __init__(self, work: WorkDir, trainable_parameters: int) -> None:
        self._work, self._trainable = work, trainable_parameters
        self._recent: deque[StepMetrics] = deque(maxlen=20)
        if work.staged.resume_step:
            shutil.copyfile(work.resume / METRICS, work.metrics)
        self._publish(work.report().progress)

    def record(self, metrics: StepMetrics) -> None:
        with self._work.metrics.open("a", encoding="utf-8") as file:
            file.write(metrics.model_dump_json() + "\n")
        self._recent.append(metrics)
        seconds, total = sum(step.seconds for step in self._recent), self._work.staged.total_steps
        progress = Progress.at(metrics.step, total, metrics.loss)
        progress.tokens_per_second = round(sum(step.tokens for step in self._recent) / seconds)
        progress.eta_seconds = round((total - metrics.step) * seconds / len(self._recent))
        progress.peak_memory_bytes = _peak_memory()
        self._publish(progress)
        if self._work.placement.node == 0:
            log.info("step %d/%d loss %.4f gradNorm %.3f", metrics.step, total, metrics.loss, metrics.grad_norm)

    def _publish(self, progress: Progress | None) -> None:
        write(self._work.training_file, Report(progress=progress, trainable_parameters=self._trainable))
