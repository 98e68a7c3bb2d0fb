"""This process's part in a step and in an evaluation, the same for every strategy."""

from collections.abc import Callable
from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor

from tunelet_api.reasons import JobError, Reason
from tunelet_trainer import checkpoint, watchdog
from tunelet_trainer.data.batches import MICRO_BATCH_TOKENS, share_out
from tunelet_trainer.data.chat import Example
from tunelet_trainer.data.examples import Examples
from tunelet_trainer.evaluation import evaluate
from tunelet_trainer.model.base import load_base
from tunelet_trainer.model.filling import Filling
from tunelet_trainer.model.first_values import seed_from
from tunelet_trainer.model.learner import Learner
from tunelet_trainer.model.loss import collate, packing_is_safe
from tunelet_trainer.parallel.dispatch import all_to_all
from tunelet_trainer.parallel.fsdp import fsdp
from tunelet_trainer.parallel.gang import Gang
from tunelet_trainer.parallel.native import ddp
from tunelet_trainer.parallel.strategy import Strategy
from tunelet_trainer.parallel.zero import Zero
from tunelet_trainer.process import log
from tunelet_trainer.span import Span
from tunelet_trainer.workdir import WorkDir

_STRATEGIES: dict[str, Callable[[Filling, Gang], Strategy]] = {"ddp": ddp, "deepspeed": Zero, "fsdp": fsdp}


def build(work: WorkDir, gang: Gang) -> tuple[Learner, Strategy]:
    spec, staged = work.job.spec, work.staged
    model, weights = load_base(staged.model_dir, spec, gang.device)
    route = partial(all_to_all, gang.all_experts) if gang.all_experts else None
    learner = Learner(model, spec, staged.prefix_width, gang.device, gang.rank, route)
    filling = Filling(learner, weights, load_file(work.first_values) if work.first_values.exists() else {})
    return learner, _STRATEGIES[spec.parallel.strategy](filling, gang)


class Stepper:
    def __init__(self, work: WorkDir, gang: Gang) -> None:
        self._gang, self._training, self._prefix_width = gang, work.job.spec.training, work.staged.prefix_width
        self.learner, self._strategy = build(work, gang)
        self._packed = work.job.spec.data.packing
        if self._packed and gang.anyone(not packing_is_safe(self.learner.model, self._probe))[0]:
            log.warning("This model would mix packed examples, so they are padded instead")
            self._packed = False
        # They could differ if a Job were suspended and resumed behind the operator's back.
        if gang.anyone(gang.add_up(torch.tensor(step := work.staged.resume_step)).item() != step * gang.size)[0]:
            raise JobError(Reason.INTERRUPTED, "The pods were about to start from different steps")
        if step:
            watchdog.beat()
            checkpoint.load(self._strategy.state(), work.resume)
            gang.anyone(False)  # Once all have read them, the shards make room for the next checkpoint's.
            for shard in work.resume.glob("*.distcp") if gang.leads_pod else ():
                shard.unlink()
        self._strategy.resume_at(step)

    def _probe(self, examples: list[Example]) -> None:
        """A divided model has no backward pass outside a step, so this is one that changes no weight."""
        self._learn([examples], len(examples), rate=0, seed=0)
        for name, span in self._strategy.state().items():
            if name.startswith(checkpoint.MOMENTS):
                span.values.zero_()

    def _deal(self, examples: list[Example]) -> list[list[Example]]:
        budget = self._training.micro_batch_tokens or MICRO_BATCH_TOKENS[self._gang.device.type]
        plans = share_out([len(example) for example in examples], self._gang.size, budget, self._packed)
        return [[examples[position] for position in positions] for positions in plans[self._gang.rank]]

    def _score(self, examples: list[Example]) -> tuple[Tensor, Tensor]:
        watchdog.beat()
        return self._strategy.forward(collate(examples, self._packed, self._prefix_width, self._gang.device))

    def _learn(self, micro_batches: list[list[Example]], tokens: int, rate: float, seed: int) -> tuple[float, float]:
        while True:
            torch.manual_seed(seed)  # Dropout repeats itself after a resume.
            total = torch.zeros((), device=self._gang.device)
            for micro_batch in micro_batches:
                loss = self._score(micro_batch)[0] / tokens
                self._strategy.backward(loss)
                total += loss.detach()
            if (norm := self._strategy.step(rate)) is not None:
                return self._gang.add_up(total).item(), norm

    def train(self, step: int, batch: list[Example], supervised: int, rate: float) -> tuple[float, float]:
        """`batch` is the whole gang's. Gives the global loss, and the gradient's norm before clipping."""
        return self._learn(self._deal(batch), supervised, rate, seed_from(self._training.seed, step, self._gang.rank))

    def evaluate(self, examples: Examples, must_stop: Callable[[], bool]) -> tuple[float, float] | None:
        with self.learner.evaluating():
            return evaluate(examples, self._deal, self._score, self._gang, must_stop)

    def state(self) -> dict[str, Span]:
        """With the buffers that an export needs, so that one is made from a checkpoint alone."""
        buffers = {name: self.learner.get_buffer(path) for name, path in self.learner.exported_buffers.items()}
        constants = {checkpoint.key(checkpoint.BUFFERS, name): Span.whole(b) for name, b in buffers.items()}
        return self._strategy.state() | constants
