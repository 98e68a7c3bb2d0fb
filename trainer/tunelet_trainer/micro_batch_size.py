"""The micro-batch size: searched for before the first step, and halved whenever a GPU runs out of memory.

The size never changes what is learned. All ranks make every call together, and so agree on it.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import torch

from tunelet_api.reasons import JobError, Reason
from tunelet_data.example import Example
from tunelet_data.sampler import MICRO_BATCH_TOKENS, assign_to_ranks, search_micro_batch_tokens
from tunelet_model.compat.transformers import attention_implementation
from tunelet_model.train_model import TrainModel
from tunelet_pod.process import log
from tunelet_pod.space import gibibytes
from tunelet_trainer.kernels.plan import KernelPlan
from tunelet_trainer.memory_usage import USABLE, gpu_capacity, peak_of, worst_case_batch
from tunelet_trainer.objectives.base import Sample, examples_of
from tunelet_trainer.parallel.out_of_memory import AllRanksOutOfMemoryError
from tunelet_trainer.parallel.world import World

T = TypeVar("T")

_FEW_TOKENS = 8


class ExampleTooLongError(JobError):
    """Raised on every rank, when one example does not fit in a GPU's memory."""


class MicroBatcher:
    """Splits a global batch into this rank's micro-batches, for gradient accumulation."""

    def __init__(
        self,
        train_model: TrainModel,
        kernels: KernelPlan,
        world: World,
        dry_step: Callable[[list[Example]], None],
        longest: Example,
        offloads: bool = False,
    ) -> None:
        """`dry_step` takes a step on one micro-batch without changing a weight. `offloads` is about activations."""
        self._train_model = train_model
        self._kernels = kernels
        self._world = world
        self._dry_step = dry_step
        self._answers = len(longest.answers())
        self.notices: list[str] = []
        configured = train_model.spec.training.micro_batch_tokens
        self.max_tokens = configured or MICRO_BATCH_TOKENS[world.device.type]
        """The most tokens that a rank has of a micro-batch. A longer sample goes alone."""
        if world.device.type != "cuda":
            return
        # An example that does not fit fails the job now, and not days later.
        self.run([(longest,)], lambda micro_batches: dry_step(examples_of(micro_batches[0])))
        if offloads and not configured:  # The host's memory was planned for the longest row, and is not measured.
            self.max_tokens = math.ceil(len(longest) / world.dims.cp)
        elif not configured:
            self.max_tokens = self._search(len(longest))
        torch.cuda.reset_peak_memory_stats()  # The peak that status shows is training's.

    def _try_worst_case(self, tokens: int, longest: int) -> None:
        vocabulary = self._train_model.model.config.get_text_config().vocab_size
        self._dry_step(worst_case_batch(tokens, longest, vocabulary))

    def _search(self, longest: int) -> int:
        """Doubles the size for as long as the memory that grows with the tokens would still fit."""
        spec = self._train_model.spec
        dims = self._world.dims
        most_per_rank = longest * math.ceil(spec.training.global_batch_size / dims.batch) / dims.cp
        is_eager = attention_implementation(self._train_model.model) == "eager"
        # Eager attention's scores are quadratic in the length of the packed sequence.
        growth = 4 if self._kernels.packing and is_eager else 2
        tried = [_FEW_TOKENS]

        def peak_at(tokens: int) -> int:
            tried.append(tokens)
            return peak_of(lambda: self._try_worst_case(tokens * dims.cp, longest))

        def fits_twice(tokens: int) -> bool:
            if tokens >= most_per_rank:
                return False
            needed = growth * (peak_at(tokens) - fixed)
            free = USABLE * (gpu_capacity() - fixed)
            return not self._world.any_rank(needed > free)

        masked = self._kernels.packing and not self._kernels.varlen_attention
        try:
            fixed = peak_at(_FEW_TOKENS)  # Weights, gradients, gathered layers and buckets.
            return search_micro_batch_tokens(fits_twice, masked, spec.parallel.experts_on_cpu)
        except AllRanksOutOfMemoryError:
            return tried[-1] // 2

    def _tokens(self, examples: list[Example]) -> int:
        """Returns how many tokens the examples take in one micro-batch, padding included."""
        lengths = [len(example) for example in examples]
        return sum(lengths) if self._kernels.packing else len(lengths) * max(lengths)

    def run(self, samples: list[Sample], compute: Callable[[list[list[Sample]]], T]) -> T:
        """Calls `compute` with this rank's micro-batches, and again with smaller ones if a rank runs out of memory."""
        lengths = [self._tokens(list(sample)) for sample in samples]
        dims = self._world.dims
        retried = False
        while True:
            assigned = assign_to_ranks(lengths, dims.batch, self.max_tokens * dims.cp, self._kernels.packing)
            by_rank = [[[samples[index] for index in indices] for indices in of_rank] for of_rank in assigned]
            try:
                return compute(by_rank[self._world.batch_rank])
            except AllRanksOutOfMemoryError:
                splittable = [batch for micro_batches in by_rank for batch in micro_batches if len(batch) > 1]
            if splittable:
                self._halve(splittable)
            elif retried:
                raise self._too_long(max(lengths))
            else:
                retried = True  # The allocator's cache is empty now, which cures fragmentation.

    def _halve(self, micro_batches: list[list[Sample]]) -> None:
        """Sets the size to half of the largest of these, which may be far below the present limit."""
        largest = max(self._tokens(examples_of(micro_batch)) for micro_batch in micro_batches)
        self.max_tokens = largest // 2 // self._world.dims.cp
        self.notices = [f"A GPU ran out of memory, so micro-batches now have up to {self.max_tokens:,} tokens"]
        if self._world.rank == 0:
            log.warning("%s", self.notices[0])

    def _fits_alone(self, tokens: int) -> bool:
        try:
            with torch.enable_grad():
                self._try_worst_case(tokens, tokens)
        except AllRanksOutOfMemoryError:
            return False
        return True

    def _longest_that_fits(self, failing: int) -> int:
        """Bisects to within a fifth. The optimizer's state is of no use afterwards."""
        fitting = 0
        while failing - fitting > max(_FEW_TOKENS, failing // 5):
            middle = (fitting + failing) // 2
            if self._fits_alone(middle):
                fitting = middle
            else:
                failing = middle
        return fitting

    def _too_long(self, tokens: int) -> JobError:
        capacities = torch.zeros(self._world.size, dtype=torch.int64)
        capacities[self._world.rank] = gpu_capacity()
        self._world.all_reduce_sum(capacities)
        capacity = int(capacities.min())  # Another process may hold part of one GPU.
        message = f"One example of {tokens:,} tokens does not fit in the GPU's {gibibytes(capacity)}"
        fitting = self._longest_that_fits(tokens)
        if not fitting:
            return ExampleTooLongError(Reason.GPU_OUT_OF_MEMORY, f"{message}, nor does a short one")
        message += f". With data.maxLength: {fitting // self._answers} it does"
        if not self._train_model.spec.training.gradient_checkpointing:
            message += ", and training.gradientCheckpointing frees memory for longer ones"
        elif self._kernels.varlen_attention:
            message += ", and a higher parallel.contextParallel shares a longer one among more GPUs"
        return ExampleTooLongError(Reason.GPU_OUT_OF_MEMORY, message)
