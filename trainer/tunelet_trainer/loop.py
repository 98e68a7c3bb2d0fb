"""The training loop: steps, evaluations, checkpoints, and stopping."""

import math
import shutil
import time

from torch.distributed.checkpoint.api import CheckpointException

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import METRICS, StepMetrics, best_of, parse_metrics, step_name
from tunelet_trainer import checkpoint, watchdog
from tunelet_trainer.data.batches import step_examples, steps_per_epoch
from tunelet_trainer.data.examples import open_examples
from tunelet_trainer.metrics import Recorder
from tunelet_trainer.model.fingerprint import fingerprint
from tunelet_trainer.parallel.gang import Gang, talking_to_peers
from tunelet_trainer.process import log
from tunelet_trainer.schedule import checkpoint_due, is_due, learning_rate
from tunelet_trainer.stepper import Stepper
from tunelet_trainer.workdir import WorkDir


class Trainer:
    def __init__(self, work: WorkDir, gang: Gang) -> None:
        self.work, self.gang, self.spec, self.total = work, gang, work.job.spec, work.staged.total_steps
        self.examples, self.validation = open_examples(work)
        self.epoch_steps = steps_per_epoch(len(self.examples), self.spec.training)
        self.stepper = Stepper(work, gang)
        self.base = fingerprint(work.staged.model_dir) if gang.rank == 0 and self.spec.method == "lora" else None

    def run(self) -> None:
        """Trains to the end, or to the step at which any pod is asked to stop. Either way that step is saved."""
        work = self.work
        history = parse_metrics((work.resume / METRICS).read_bytes()) if work.staged.resume_step else []
        if history and history[-1].eval_loss is None:  # A stop may have cut its evaluation short.
            self._evaluate(history[-1], interruptible=False)
        trainable = sum(trained.shape.numel() for trained in self.stepper.learner.trained.values())
        if self.gang.rank == 0:
            self._announce(trainable)
        recorder = Recorder(work, trainable, history) if self.gang.leads_pod else None
        best, saved_at = best_of(history), time.monotonic()
        for step in range(work.staged.resume_step + 1, self.total + 1):
            metrics = self._train(step)
            self._evaluate(metrics, interruptible=step < self.total)
            if recorder:
                recorder.record(metrics)
            best = best_of([best, metrics] if best else [metrics])
            due = checkpoint_due(step, self.epoch_steps, time.monotonic() - saved_at, self.spec.checkpoint)
            stop, due, lagging = self.gang.anyone(work.stop_file.exists(), due, self._uploads_lag())
            to_keep = self.spec.evaluation.keep_best and best is metrics
            urgent = stop or step == self.total
            if urgent or to_keep or (due and not lagging):
                self._save(step, supersedes=to_keep)
                saved_at = time.monotonic()
            if self.gang.leads_pod and (urgent or not lagging):
                work.release_held()
            if stop:
                return

    def _announce(self, trainable: int) -> None:
        learner = self.stepper.learner
        precision = str(learner.dtype).removeprefix("torch.")
        layout = f"{self.spec.parallel.name}, world size {self.gang.size}, {learner.device.type}, {precision}"
        examples = f"{len(self.examples):,} examples" + (
            f", {len(self.validation):,} to validate" if self.validation else ""
        )
        log.info("Training %s parameters on %s (%s)", f"{trainable:,}", examples, layout)

    def _train(self, step: int) -> StepMetrics:
        started = time.perf_counter()
        batch = [self.examples[index] for index in step_examples(step, len(self.examples), self.spec)]
        supervised = sum(int(example.trained.sum()) for example in batch)
        rate = learning_rate(step, self.total, self.spec.training)
        loss, norm = self.stepper.train(step, batch, supervised, rate)
        # DeepSpeed gives -1 for a norm that is not finite.
        if not math.isfinite(loss + norm) or norm < 0:
            raise JobError(Reason.NON_FINITE_LOSS, f"At step {step} the loss is {loss} and the gradient norm {norm}")
        return StepMetrics(
            step=step,
            loss=loss,
            grad_norm=norm,
            learning_rate=rate,
            tokens=sum(map(len, batch)),
            supervised_tokens=supervised,
            seconds=time.perf_counter() - started,
        )

    def _evaluate(self, metrics: StepMetrics, interruptible: bool) -> None:
        """Adds the scores to the metrics, if they are due."""
        step, settings = metrics.step, self.spec.evaluation
        if self.validation is None or not (step == self.total or is_due(step, self.epoch_steps, settings)):
            return
        if scores := self.stepper.evaluate(self.validation, lambda: interruptible and self.work.stop_file.exists()):
            if not math.isfinite(scores[0]):
                raise JobError(Reason.NON_FINITE_LOSS, f"After step {step} the validation loss is {scores[0]}")
            metrics.eval_loss, metrics.exact_match = scores[0], scores[1] if settings.exact_match else None

    def _uploads_lag(self) -> bool:
        return self.gang.leads_pod and self.work.outbox_is_full()

    def _save(self, step: int, supersedes: bool) -> None:
        """A best step cannot be skipped while uploads lag. All pods hold it back, and a better one `supersedes` it."""
        work, staged = self.work, self.work.staged
        if supersedes and self.gang.leads_pod:
            shutil.rmtree(work.held, ignore_errors=True)
        watchdog.beat()
        try:
            with talking_to_peers():
                checkpoint.save(self.stepper.state(), work.saving)
        except CheckpointException as error:  # It is no `Exception`.
            raise RuntimeError(f"The checkpoint could not be written: {error}") from error
        if self.gang.rank == 0:
            self.stepper.learner.describe(work.saving, staged.model_name, staged.provenance.model_revision, self.base)
            shutil.copyfile(work.metrics, work.saving / METRICS)
        if self.gang.leads_pod:
            work.held.mkdir(exist_ok=True)
            work.saving.rename(work.held / step_name(step))
