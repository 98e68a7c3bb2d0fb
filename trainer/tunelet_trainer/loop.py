"""The training loop, the same for every strategy."""

import math
import shutil
import time

import torch

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import METRICS, StepMetrics
from tunelet_trainer import checkpoint
from tunelet_trainer.data.batches import share_out, step_examples, steps_per_epoch
from tunelet_trainer.data.examples import Examples
from tunelet_trainer.metrics import Recorder
from tunelet_trainer.model.base import load_base, recompute_activations
from tunelet_trainer.model.lora import add_adapter, seed_from
from tunelet_trainer.model.loss import packing_is_safe, summed_loss
from tunelet_trainer.parallel.ddp import DataParallel
from tunelet_trainer.parallel.gang import Gang, talking_to_peers
from tunelet_trainer.parallel.strategy import Strategy
from tunelet_trainer.process import log
from tunelet_trainer.schedule import checkpoint_due, learning_rate
from tunelet_trainer.workdir import WorkDir

_STRATEGIES = {"ddp": DataParallel}
_MICRO_BATCH_TOKENS = {"cuda": 4096, "cpu": 512}


class Trainer:
    def __init__(self, work: WorkDir, gang: Gang) -> None:
        self.work, self.gang, self.spec = work, gang, work.job.spec
        self.examples = Examples(work.examples)
        self.model = load_base(work.staged.model_dir, self.spec, gang.device)
        self.packed = self.spec.data.packing and packing_is_safe(self.model)
        if self.packed != self.spec.data.packing:
            log.warning("This model would mix packed examples, so they are padded instead")
        if self.spec.training.gradient_checkpointing:
            recompute_activations(self.model)
        self.adapter = add_adapter(self.model, self.spec.lora, self.spec.training.seed)
        self.adapter.config.base_model_name_or_path = work.staged.model_name
        self.adapter.config.revision = work.staged.provenance.model_revision
        strategy = _STRATEGIES[self.spec.parallel.strategy]
        self.strategy: Strategy = strategy(self.adapter.parameters, self.spec.training, gang)
        if work.staged.resume_step:
            checkpoint.load(self.strategy.state(), work.resume)
            self.strategy.resume_at(work.staged.resume_step)

    def run(self) -> None:
        """Trains to the end, or to the step at which any pod is asked to stop. Either way that step is saved."""
        work, total = self.work, self.work.staged.total_steps
        trainable = sum(parameter.numel() for parameter in self.adapter.parameters.values())
        recorder = Recorder(work, trainable) if self.gang.leads_pod else None
        epoch_steps = steps_per_epoch(len(self.examples), self.spec.training)
        saved_at = time.monotonic()
        for step in range(work.staged.resume_step + 1, total + 1):
            metrics = self._train(step)
            if recorder:
                recorder.record(metrics)
            due = checkpoint_due(step, epoch_steps, time.monotonic() - saved_at, self.spec.checkpoint)
            stop, due, lagging = self.gang.anyone(work.stop_file.exists(), due, self._uploads_lag())
            if stop or step == total or (due and not lagging):
                self._save(step)
                saved_at = time.monotonic()
            if stop:
                return

    def _train(self, step: int) -> StepMetrics:
        started, training = time.perf_counter(), self.spec.training
        batch = [self.examples[index] for index in step_examples(step, len(self.examples), self.spec)]
        lengths = [len(example) for example in batch]
        supervised = sum(int(example.trained.sum()) for example in batch)
        budget = training.micro_batch_tokens or _MICRO_BATCH_TOKENS[self.gang.device.type]
        torch.manual_seed(seed_from(training.seed, step, self.gang.rank))  # Dropout repeats itself after a resume.
        for positions in share_out(lengths, self.gang.size, budget, self.packed)[self.gang.rank]:
            micro_batch = [batch[position] for position in positions]
            self.strategy.backward(summed_loss(self.model, micro_batch, self.packed) / supervised)
        rate = learning_rate(step, self.work.staged.total_steps, training)
        loss, norm = self.strategy.step(rate)
        if not math.isfinite(loss + norm):
            raise JobError(Reason.NON_FINITE_LOSS, f"At step {step} the loss is {loss} and the gradient norm {norm}")
        return StepMetrics(
            step=step,
            loss=loss,
            grad_norm=norm,
            learning_rate=rate,
            tokens=sum(lengths),
            supervised_tokens=supervised,
            seconds=time.perf_counter() - started,
        )

    def _uploads_lag(self) -> bool:
        return self.gang.leads_pod and self.work.outbox_is_full()

    def _save(self, step: int) -> None:
        """Writes the checkpoint aside, then moves it to where the sidecar looks."""
        work = self.work
        with talking_to_peers():
            checkpoint.save(self.strategy.state(), work.saving)
        if self.gang.rank == 0:
            self.adapter.config.save_pretrained(work.saving)
            shutil.copyfile(work.metrics, work.saving / METRICS)
        if self.gang.leads_pod:
            work.outbox.mkdir(exist_ok=True)
            work.saving.rename(work.waiting_checkpoint(step))
