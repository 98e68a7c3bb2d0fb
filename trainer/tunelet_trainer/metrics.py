"""Writes `metrics.jsonl` and the progress that status shows."""

from collections import deque
from collections.abc import Callable
from itertools import accumulate

import torch

from tunelet_api.report import Progress, Report, loss_curve
from tunelet_api.stored import StepMetrics, best_of
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir, write
from tunelet_trainer.memory_usage import peak_on_host


def _peak_memory() -> int:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak_on_host()


def _line(metrics: StepMetrics) -> str:
    return metrics.model_dump_json(exclude_none=True) + "\n"


def _logged(metrics: StepMetrics, *names: str) -> str:
    """Returns those of an objective's metrics that the step has, as text to append to a log line."""
    values = {name: metrics.of_objective(name) for name in names}
    return "".join(f" {name} {value:.3f}" for name, value in values.items() if value is not None)


class Recorder:
    """Records a pod's metrics. It starts from the checkpoint's lines, so a repeated step is in the file once."""

    def __init__(
        self, work: WorkDir, trainable_parameters: int, history: list[StepMetrics], notices: Callable[[], list[str]]
    ) -> None:
        self._notices = notices
        self._work = work
        self._trainable = trainable_parameters
        self._reference_percent = -1
        self._recent: deque[StepMetrics] = deque(maxlen=20)
        self._loss_sums = [0, *accumulate(line.loss for line in history)]
        self._evaluated = [line for line in history if line.eval_loss is not None]
        work.metrics.write_text("".join(map(_line, history)), encoding="utf-8")
        self._publish(Progress.after(history, work.staged.total_steps))

    def record_reference(self, percent: int) -> None:
        """Updates the progress of computing the reference's log-probabilities, and logs every tenth of it."""
        if percent == self._reference_percent:
            return
        progress = Progress.after([], self._work.staged.total_steps)
        progress.reference_percent = percent
        self._publish(progress)
        if self._work.placement.node == 0 and percent // 10 > self._reference_percent // 10:
            log.info("The reference's log-probabilities are %d%% computed", percent)
        self._reference_percent = percent

    def record_scoring(self, percent: int | None) -> None:
        """Updates the progress of generating answers. None ends it."""
        self._publish(self._progress.model_copy(update={"scoring_percent": percent, "reference_percent": None}))

    def record(self, metrics: StepMetrics, total: int) -> None:
        """Appends a step's line, updates the progress, and logs it. `total` is the step that ends training."""
        with self._work.metrics.open("a", encoding="utf-8") as file:
            file.write(_line(metrics))
        self._recent.append(metrics)
        seconds = sum(step.seconds for step in self._recent)
        if metrics.eval_loss is not None:  # Only the best and the last are shown.
            self._evaluated = [best_of(self._evaluated) or metrics, metrics]
        progress = Progress.after([*self._evaluated, metrics], total)
        self._loss_sums.append(self._loss_sums[-1] + metrics.loss)
        progress.loss_curve = loss_curve(self._loss_sums)
        progress.tokens_per_second = round(sum(step.tokens for step in self._recent) / seconds)
        progress.eta_seconds = round((total - metrics.step) * seconds / len(self._recent))
        progress.peak_memory_bytes = _peak_memory()
        self._publish(progress)
        if self._work.placement.node == 0:
            rewards = _logged(metrics, "rewardAccuracy", "rewardMargin")
            step = f"{metrics.step}/{total}"
            log.info("step %s loss %.4f gradNorm %.3f%s", step, metrics.loss, metrics.grad_norm, rewards)
            if metrics.eval_loss is not None:
                exact = "" if metrics.exact_match is None else f" exactMatch {metrics.exact_match:.4f}"
                rewards = _logged(metrics, "evalRewardAccuracy", "evalRewardMargin")
                log.info("after %d steps evalLoss %.4f%s%s", metrics.step, metrics.eval_loss, exact, rewards)

    def _publish(self, progress: Progress) -> None:
        self._progress = progress
        report = Report(progress=progress, trainable_parameters=self._trainable, notices=self._notices() or None)
        write(self._work.training_file, report)
