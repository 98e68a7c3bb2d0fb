"""`TrainStep`: this rank's part of an optimizer step or an evaluation, the same for every strategy and objective."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunelet_api.reasons import JobError, Reason
from tunelet_data.example import Example
from tunelet_model.activation_offloading import offload_activations
from tunelet_model.base import embedding_width
from tunelet_model.checkpoint import reader
from tunelet_model.checkpoint.flat_shard import FlatShard
from tunelet_model.compat.transformers import attention_implementation
from tunelet_model.initialization import seed_from
from tunelet_model.tiled_mlp import tile_mlps
from tunelet_pod import heartbeat
from tunelet_pod.process import log
from tunelet_pod.range_socket import mount_best_from_sidecar, mount_from_sidecar
from tunelet_pod.workdir import WorkDir
from tunelet_trainer.batch import MicroBatch, collate
from tunelet_trainer.forward import score_tokens
from tunelet_trainer.kernels.cross_entropy import LogitTransform, TokenScores
from tunelet_trainer.kernels.lora import keeping_casts
from tunelet_trainer.kernels.probe import probe_kernels
from tunelet_trainer.micro_batch_size import MicroBatcher
from tunelet_trainer.objectives.base import Sample, examples_of, summed_by_example
from tunelet_trainer.objectives.registry import objective_for
from tunelet_trainer.parallel.context_parallel import SequenceShard
from tunelet_trainer.parallel.out_of_memory import Recovery
from tunelet_trainer.parallel.parallelize import parallelize
from tunelet_trainer.parallel.world import World
from tunelet_trainer.planner.choices import agree_on_choices
from tunelet_trainer.planner.long_rows import LongRows


@dataclass(frozen=True)
class StepResult:
    """The outcome of an optimizer step, over the global batch."""

    loss: float
    grad_norm: float
    """Before clipping."""
    metrics: dict[str, float]
    """The objective's own."""


@dataclass(frozen=True)
class Scored:
    """A micro-batch that has been run without gradients."""

    examples: list[Example]
    sums: Tensor
    """[1 + metrics]: the summed loss, then the objective's metrics."""
    is_top1: Tensor
    """bool [supervised tokens]"""


class TrainStep:
    def __init__(self, work: WorkDir, world: World, longest: Example, may_replicate: bool = True) -> None:
        """Loads the model as it is at step 0, and chooses the kernels and the micro-batch size.

        `longest` has the most tokens that the job will need in one micro-batch. `may_replicate` allows HSDP.
        """
        self._world = world
        self._seed = work.job.spec.training.seed
        self.objective = objective_for(work.job.spec)
        mount_from_sidecar(work)
        choices = agree_on_choices(work, world, may_replicate)
        self.train_model, self.strategy = parallelize(work, world, choices.sharding)
        self.recovery = Recovery(world, self.strategy)
        self.models_attention = attention_implementation(self.train_model.model)
        """The attention implementation that the model had before any kernel replaced it."""
        self.kernels = probe_kernels(self.train_model, self._try_plain_head, world.any_rank)
        self._patch_for_long_rows(choices.long_rows, len(longest))
        offloads = choices.long_rows.offloading
        self.batcher = MicroBatcher(self.train_model, self.kernels, world, self._try_micro_batch, longest, offloads)
        for name, shard in self.strategy.state().items():
            if name.startswith(reader.MOMENTS):  # The dry steps have left their gradients there.
                shard.values.zero_()
        self._check_resume_step(work)

    def _patch_for_long_rows(self, choice: LongRows, longest: int) -> None:
        """Wraps the layers as the kernels have left them. `longest` is the longest row's number of tokens."""
        model = self.train_model.model
        if choice.tiled_mlp:
            tiles = math.ceil(longest / self._world.dims.cp / embedding_width(model))
            tile_mlps(model, tiles if self.train_model.spec.parallel.zero_stage == 3 else None)
        if choice.offloading:
            offload_activations(model)
        if any(choice) and self._world.rank == 0:
            log.info("The longest row, of %s tokens, needs %s", f"{longest:,}", choice.describe())

    def _check_resume_step(self, work: WorkDir) -> None:
        world = self._world
        step = work.staged.resume_step
        # The pods could differ if a Job were suspended and resumed behind the operator's back.
        summed_steps = world.all_reduce_sum(torch.tensor(step)).item()
        steps_differ = world.any_rank(summed_steps != step * world.size)
        if steps_differ:
            raise JobError(Reason.INTERRUPTED, "The pods were about to start from different steps")

    def resume(self, work: WorkDir) -> None:
        """Loads the checkpoint to resume from, if there is one."""
        world = self._world
        step = work.staged.resume_step
        if step:
            heartbeat.send()
            reader.load(self.strategy.state(), work.resume, world.readers(world.checkpoint_group))
            world.barrier()
            if world.is_local_rank_zero:  # The next checkpoint needs the disk space.
                for shard_file in work.resume.glob("*.distcp"):
                    shard_file.unlink()
        self.strategy.resume_at(step)

    def load_best(self, work: WorkDir) -> None:
        """Loads the weights of the best step, once training has ended."""
        mount_best_from_sidecar(work)
        weights = {name: shard for name, shard in self.strategy.state().items() if name.startswith(reader.PARAMETERS)}
        reader.load(weights, work.best, self._world.readers(self._world.checkpoint_group))
        self.strategy.resume_at(0)

    def _collate(self, examples: Sequence[Example], device: torch.device) -> MicroBatch:
        prefix_width = self.train_model.prefix_width
        plan = self.kernels
        return collate(examples, plan.packing, prefix_width, device, plan.shared_prefixes, plan.blockwise_attention)

    def _forward(self, logit_transform: LogitTransform | None, batch: MicroBatch) -> TokenScores:
        heartbeat.send()
        equal_weights = self.objective.weighs_tokens_equally
        return self.strategy.forward(partial(score_tokens, self.train_model, batch, logit_transform, equal_weights))

    def _token_scores(self, examples: Sequence[Example]) -> TokenScores:
        """Runs the forward pass on one micro-batch. The ranks that share it all get the scores of all its tokens."""
        world = self._world
        if world.cp_group is None:
            return self._forward(self.kernels.logit_transform, self._collate(examples, world.device))
        shard = SequenceShard(self._collate(examples, torch.device("cpu")), world.cp_group, world.device)
        return shard.gather(self._forward(self.kernels.logit_transform, shard.batch))

    def _score(self, samples: list[Sample]) -> Scored:
        """Runs the forward pass and the objective on one micro-batch, which may be empty."""
        examples = examples_of(samples)
        scores = self._token_scores(examples)
        names = self.objective.metric_names
        if samples:
            loss = self.objective.loss(scores.log_probs, samples)
            sums = torch.stack([loss.total, *(loss.metrics[name].detach().float() for name in names)])
        else:  # Zeros, but with a backward pass, in which the other ranks expect this one to take part.
            sums = scores.log_probs.sum().expand(1 + len(names))
        return Scored(examples, sums, scores.is_top1)

    def forward_backward(self, micro_batch_sums: Iterable[Tensor], count: int, normalizer: float) -> Tensor:
        """Accumulates the gradients, and returns this rank's share of the loss and the metrics, [1 + metrics].

        Taking the next of the `count` items of `micro_batch_sums` runs that micro-batch's forward pass.
        """
        total = torch.zeros((), device=self._world.device)
        with keeping_casts(self.train_model.model):
            for number, sums in enumerate(micro_batch_sums, 1):
                normalized = sums / normalizer
                self.strategy.backward(normalized[0], is_last=number == count)
                total = total + normalized.detach()
        return total

    def _step(
        self, forward: Callable[[], Iterable[Tensor]], count: int, normalizer: float, learning_rate: float, seed: int
    ) -> tuple[list[float], float]:
        """Returns the global loss and metrics, and the gradient norm. It starts over if the strategy asks."""
        while True:
            torch.manual_seed(seed)  # Dropout repeats itself after a resume.
            total = self.recovery.run(lambda: self.forward_backward(forward(), count, normalizer))
            grad_norm = self.strategy.step(learning_rate)
            if grad_norm is not None:
                # The ranks that share a micro-batch each have its whole loss.
                return (self._world.all_reduce_sum(total) / self._world.dims.cp).tolist(), grad_norm

    def _dry_step(self, scores: Callable[[], TokenScores]) -> None:
        """Takes a step that changes no weight, since a sharded model has no backward pass outside a step."""

        def forward() -> Iterable[Tensor]:
            log_probs = scores().log_probs
            yield -log_probs.sum()[None] / max(len(log_probs), 1)

        self._step(forward, count=1, normalizer=1, learning_rate=0, seed=0)

    def _try_plain_head(self, batch: MicroBatch) -> None:
        self._dry_step(partial(self._forward, None, batch))

    def _try_micro_batch(self, examples: list[Example]) -> None:
        self._dry_step(partial(self._token_scores, examples))

    def train(self, step: int, examples: list[Example], learning_rate: float) -> StepResult:
        """Takes one optimizer step. Every rank is given the whole global batch, and trains on its share."""
        samples = self.objective.samples(examples)
        normalizer = self.objective.normalizer(samples)
        if not normalizer > 0:
            raise ValueError(f"{type(self.objective).__name__}.normalizer is {normalizer} at step {step}")
        self.objective.begin(examples, self.log_probs_of)
        seed = seed_from(self._seed, step, self._world.dp_rank)

        def step_on(micro_batches: list[list[Sample]]) -> tuple[list[float], float]:
            def forward() -> Iterable[Tensor]:
                return (self._score(micro_batch).sums for micro_batch in micro_batches)

            return self._step(forward, len(micro_batches), normalizer, learning_rate, seed)

        (loss, *metrics), grad_norm = self.batcher.run(samples, step_on)
        means = dict(zip(self.objective.metric_names, metrics, strict=True))
        return StepResult(loss, grad_norm, self.objective.reported(means))

    def score(self, samples: list[Sample]) -> list[Scored]:
        """Runs this rank's share of the samples, without gradients and dropout. Only one rank returns each."""

        def score_all(micro_batches: list[list[Sample]]) -> list[Scored]:
            return self.recovery.run(lambda: [self._score(micro_batch) for micro_batch in micro_batches])

        with self.train_model.evaluating():
            scored = self.batcher.run(samples, score_all)
        return scored if self._world.cp_rank == 0 else []

    def log_probs_of(self, examples: list[Example]) -> NDArray[np.float32]:
        """Returns on every rank the log-probability of each answer, [answers], without gradients and dropout."""
        samples = [tuple(example.answers()) for example in examples]
        places = {id(answer): place for place, answer in enumerate(examples_of(samples))}

        def own_share(micro_batches: list[list[Sample]]) -> Tensor:
            found = torch.zeros(len(places))
            for answers in map(examples_of, micro_batches):
                log_probs = self._token_scores(answers).log_probs
                if answers and self._world.cp_rank == 0:
                    found[[places[id(answer)] for answer in answers]] = summed_by_example(log_probs, answers).cpu()
            return found

        with self.train_model.evaluating():
            share = self.batcher.run(samples, lambda batches: self.recovery.run(partial(own_share, batches)))
        return self._world.all_reduce_sum(share).numpy()

    def state(self) -> dict[str, FlatShard]:
        """Returns this rank's shards of a checkpoint, with the buffers that an export needs beside the parameters."""
        state = self.strategy.state()
        for name, path in self.train_model.exported_buffers.items():
            state[reader.key(reader.BUFFERS, name)] = FlatShard.whole(self.train_model.get_buffer(path))
        return state
