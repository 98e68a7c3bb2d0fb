"""Has all ranks answer a list of prompts together, under any strategy."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from tunelet_api.reasons import JobError, Reason
from tunelet_model.attention import set_text_attention
from tunelet_model.tiled_mlp import untiled
from tunelet_pod import heartbeat
from tunelet_trainer.batch import SoftTokens
from tunelet_trainer.forward import embedding_soft_tokens
from tunelet_trainer.generation import CACHE_TOKENS, Answer, Decoder, Prompt, StopRule
from tunelet_trainer.kernels import rope
from tunelet_trainer.kernels.attention import VARLEN, to_device, uses_varlen
from tunelet_trainer.kernels.decoding import DECODING
from tunelet_trainer.parallel.out_of_memory import AllRanksOutOfMemoryError
from tunelet_trainer.parallel.world import World
from tunelet_trainer.step import TrainStep

_CACHED_PER_TRAINED_TOKEN = 64


class DistributedDecoder(Decoder):
    """Gives each rank a batch at a time. Where a forward pass has collectives, the ranks decode token by token."""

    def __init__(self, train_step: TrainStep, world: World, stop: StopRule, positions: int | None) -> None:
        self._train_model = train_step.train_model
        spec = self._train_model.spec
        super().__init__(self._train_model.model, stop, spec.evaluation.resolved_max_new_tokens, positions)
        self._train_step = train_step
        self._world = world
        self._is_in_lockstep = world.size > 1 and spec.parallel.divides_weights
        self._cache_tokens = CACHE_TOKENS[world.device.type]
        if spec.training.micro_batch_tokens:  # It is what a user lowers to save memory.
            self._cache_tokens = min(self._cache_tokens, _CACHED_PER_TRAINED_TOKEN * spec.training.micro_batch_tokens)

    @property
    def device(self) -> torch.device:
        return self._world.device

    def _run(self, compute: Callable[[], Any]) -> Any:
        heartbeat.send()
        return self._train_step.strategy.forward(compute)

    def _continues(self, has_unfinished: bool) -> bool:
        if not self._is_in_lockstep:
            return has_unfinished
        # On the device, where a rank that has run out of memory can call the collective off.
        return bool(self._world.all_reduce_sum(torch.tensor([int(has_unfinished)], device=self.device)))

    def _soft_tokens(self, prompts: Sequence[Prompt], length: int) -> AbstractContextManager[None]:
        width = self._train_model.prefix_width
        if not width:
            return nullcontext()
        blank = np.zeros(width, np.float32)
        embeddings = [blank if prompt.graph_embedding is None else prompt.graph_embedding for prompt in prompts]
        indices = np.array([(row + 1) * length - len(prompt.ids) for row, prompt in enumerate(prompts)])
        soft_tokens = SoftTokens(to_device(np.stack(embeddings), self.device), to_device(indices, self.device))
        return embedding_soft_tokens(soft_tokens, self._train_model)

    @contextmanager
    def _for_generation(self) -> Iterator[None]:
        """Takes out the kernels that rely on packing, and so know no cache."""
        was_varlen = uses_varlen(self._model)
        if was_varlen:
            # The probe has shown that such a model's attention needs no more than a mask.
            own = self._train_step.models_attention
            set_text_attention(self._model, DECODING if own == "sdpa" else own)
        rope.unset_sequences(self._model)
        with self._train_model.evaluating(), untiled():
            yield
        if was_varlen:
            set_text_attention(self._model, VARLEN)

    def _answer_round(self, prompts: Sequence[Prompt], batches: list[list[int]]) -> dict[int, Answer]:
        """Answers this rank's one of `batches`, and returns the answers by the prompts' indices."""
        rank = self._world.dp_rank
        has_batch = rank < len(batches)
        if not has_batch and not self._is_in_lockstep:
            return {}
        indices = batches[rank] if has_batch else batches[-1][-1:]
        # Ranks in lockstep must agree on whether a prefix gets a forward pass.
        sharing = [index for batch in batches for index in batch] if self._is_in_lockstep else indices
        prefix = self.shared_prefix([prompts[index] for index in sharing])
        answers = self.answer([prompts[index] for index in indices], prefix)
        return dict(zip(indices, answers, strict=True)) if has_batch else {}

    def _halve(self, prompts: Sequence[Prompt], batches: list[list[int]]) -> None:
        lengths = [len(prompts[batch[0]].ids) + self._max_new_tokens for batch in batches]
        if all(len(batch) == 1 for batch in batches):
            cause = f"A prompt and its answer, {max(lengths):,} tokens, do not fit; lower evaluation.maxNewTokens"
            raise JobError(Reason.GPU_OUT_OF_MEMORY, cause)
        sizes = [len(batch) * length for batch, length in zip(batches, lengths, strict=True) if len(batch) > 1]
        self._cache_tokens = max(sizes) // 2

    def answer_together(self, prompts: Sequence[Prompt], goes_on: Callable[[int], bool]) -> list[Answer] | None:
        """Returns all answers on every rank, or None once `goes_on`, given the count so far, is false on any."""
        ranks = self._world.dims.dp
        max_size = math.ceil(len(prompts) / ranks)
        own: dict[int, Answer] = {}
        waiting = list(self.batches(prompts, range(len(prompts)), self._cache_tokens, max_size))
        done = 0
        with self._for_generation():
            while waiting:
                stops = self._world.any_rank(not goes_on(done))
                if stops:
                    return None
                batches = waiting[:ranks]
                try:
                    own |= self._train_step.recovery.run(partial(self._answer_round, prompts, batches))
                except AllRanksOutOfMemoryError:
                    self._halve(prompts, batches)
                    left = [index for batch in waiting for index in batch]
                    waiting = list(self.batches(prompts, left, self._cache_tokens, max_size))
                else:
                    done += sum(map(len, batches))
                    del waiting[:ranks]
        answers = {index: answer for of_rank in self._world.all_gather(own) for index, answer in of_rank.items()}
        return [answers[index] for index in range(len(prompts))]
