"""Greedy decoding in batches, with the model's own KV cache.

It gives the answers of transformers' `generate`, with less work: a prefix that a batch's prompts share is computed
once, and a finished answer leaves its batch. Every forward pass goes through one hook, so that sharded ranks stay in
step.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from tunelet_api.reasons import JobError, Reason
from tunelet_model.compat.transformers import needs_no_mask
from tunelet_trainer.kernels import rope
from tunelet_trainer.kernels.attention import to_device
from tunelet_trainer.kernels.decoding import PreallocatedLayer
from tunelet_trainer.kernels.plan import why_position_matters

CACHE_TOKENS = {"cpu": 2**15, "cuda": 2**17}
"""By default, the most tokens that a batch's cache holds if all its answers get as long as they may."""
_MAX_BATCH_SIZE = {"cpu": 128, "cuda": 256}
# About as many tokens of prefill as the decoding steps of one more batch would cost.
_MAX_PADDING = {"cpu": 256, "cuda": 2**14}
# A shorter prefix saves less than its forward pass costs.
_MIN_SHARED_TOKENS = 4


class Prompt(NamedTuple):
    ids: Sequence[int]
    graph_embedding: NDArray[np.float32] | None = None
    """[prefix width]. Its soft token replaces the first of `ids`."""


class Answer(NamedTuple):
    text: str
    is_cut: bool
    """Whether it reached the limit of new tokens, or the model's last position, without ending."""


@dataclass(frozen=True)
class StopRule:
    """What ends an answer: one of `tokens` or, unless it is empty, `text`. Neither is part of the answer."""

    tokens: frozenset[int]
    text: str
    decode: Callable[[list[int]], str]

    def ends(self, ids: list[int]) -> bool:
        """Returns whether the last of an answer's tokens ends it."""
        if ids[-1] in self.tokens:
            return True
        return bool(self.text) and self.text in self.decode(ids[-len(self.text.encode()) - 1 :])

    def answer(self, ids: list[int]) -> Answer:
        """Returns the answer that these generated tokens spell."""
        text = self.decode(ids[:-1] if ids[-1] in self.tokens else ids)
        return Answer(text.partition(self.text)[0] if self.text else text, is_cut=not self.ends(ids))


def _preallocated(layer: Any) -> Any:
    """Returns a faster stand-in for a plain layer of a cache. That of a decoder layer without attention is empty."""
    return PreallocatedLayer(layer) if type(layer) is DynamicLayer and layer.get_seq_length() else layer


class Decoder:
    """Decodes with a transformers or peft model in one process. A subclass adds what a sharded model needs."""

    def __init__(self, model: Any, stop: StopRule, max_new_tokens: int, positions: int | None) -> None:
        """`positions` is the size of the model's table of position embeddings, if it has one."""
        self._model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._stop = stop
        self._max_new_tokens = max_new_tokens
        self._positions = positions
        self._arguments = inspect.signature(self._model.forward).parameters.keys()
        if "cache" not in self._arguments:
            raise JobError(Reason.INVALID_SPEC, f"{type(self._model).__name__} has no KV cache, which graders need")
        # Otherwise a batch has prompts of one length, so that no answer depends on its neighbours.
        self._may_pad = not (why_position_matters(self._model) or rope.varies_with_length(self._model))
        self._may_share = self._may_pad and self._ignores_masked_tokens()

    def _ignores_masked_tokens(self) -> bool:
        """Whether padding may stand in the middle of a prompt. A sliding window or a recurrent state would count it."""
        if "position_ids" not in self._arguments or not needs_no_mask(self._model):
            return False
        return all(type(layer) is DynamicLayer for layer in DynamicCache(config=self._model.config).layers)

    @property
    def device(self) -> torch.device:
        """Where the inputs go."""
        device: torch.device = self._model.device
        return device

    def _run(self, compute: Callable[[], Any]) -> Any:
        """Runs one forward pass."""
        return compute()

    def _continues(self, has_unfinished: bool) -> bool:
        """Returns whether to decode another token."""
        return has_unfinished

    def _soft_tokens(self, prompts: Sequence[Prompt], length: int) -> AbstractContextManager[None]:
        """Puts the graph embeddings into a batch that is padded on the left to `length`."""
        return nullcontext()

    def batches(
        self, prompts: Sequence[Prompt], indices: Iterable[int], cache_tokens: int, max_size: int
    ) -> Iterator[list[int]]:
        """Yields these indices of prompts in batches of similar length. The longest come first, to fail early."""
        max_padding = _MAX_PADDING[self.device.type] if self._may_pad else 0
        batch: list[int] = []
        longest = 0
        padding = 0
        for index in sorted(indices, key=lambda index: -len(prompts[index].ids)):
            length = len(prompts[index].ids)
            fits = (len(batch) + 1) * (longest + self._max_new_tokens) <= cache_tokens
            is_full = len(batch) >= min(max_size, _MAX_BATCH_SIZE[self.device.type]) or not fits
            padding += longest - length
            if batch and (is_full or padding > max_padding):
                yield batch
                batch = []
            if not batch:
                longest = length
                padding = 0
            batch.append(index)
        if batch:
            yield batch

    def shared_prefix(self, prompts: Sequence[Prompt]) -> list[int]:
        """Returns the tokens that all prompts begin with, if it pays to compute them once."""
        if not self._may_share or len(prompts) < 2 or prompts[0].graph_embedding is not None:
            return []
        all_but_last: list[Any] = [list(prompt.ids[:-1]) for prompt in prompts]
        prefix = list(commonprefix(all_but_last))
        return prefix if len(prefix) >= _MIN_SHARED_TOKENS else []

    def _forward(
        self, input_ids: Tensor, mask: Tensor, cache: Any, starts: Sequence[Prompt] = ()
    ) -> tuple[Tensor, Any]:
        """Returns each row's likeliest next token, [batch], and the cache.

        `input_ids` is [batch, new tokens], and `mask` [batch, cached and new tokens]. `starts` are the prompts, if
        `input_ids` holds their first tokens.
        """
        inputs = {"input_ids": input_ids, "attention_mask": mask, "cache": cache, "use_cache": True}
        if "position_ids" in self._arguments:
            last = self._positions - 1 if self._positions else None  # Only a finished row gets beyond it.
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(0, last)[:, -input_ids.shape[1] :]
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = 1

        def compute() -> Any:
            with self._soft_tokens(starts, input_ids.shape[1]) if starts else nullcontext():
                return self._model(**inputs)

        output = self._run(compute)
        return output.logits[:, -1].argmax(-1), output.cache

    def _prefill(self, prompts: Sequence[Prompt], prefix: list[int]) -> tuple[Tensor, Tensor, Any]:
        """Returns the first new tokens, the attention mask and the cache. A row is: prefix, padding, the rest."""
        length = max(len(prompt.ids) for prompt in prompts)
        ids = np.zeros((len(prompts), length), np.int64)
        is_real = np.zeros_like(ids)
        ids[:, : len(prefix)] = prefix
        is_real[:, : len(prefix)] = 1
        for row, prompt in enumerate(prompts):
            rest = prompt.ids[len(prefix) :]
            ids[row, -len(rest) :] = rest
            is_real[row, -len(rest) :] = 1
        input_ids = to_device(ids, self.device)
        mask = to_device(is_real, self.device)

        cache = None
        if prefix:
            _, cache = self._forward(input_ids[:1, : len(prefix)], mask[:1, : len(prefix)], None)
            cache.reorder_cache(mask.new_zeros(len(prompts)))
        tokens, cache = self._forward(input_ids[:, len(prefix) :], mask, cache, () if prefix else prompts)
        cache.layers = [_preallocated(layer) for layer in cache.layers]
        return tokens, mask, cache

    def _limit(self, prompt: Prompt) -> int:
        if self._positions is None:
            return self._max_new_tokens
        return min(self._max_new_tokens, self._positions - len(prompt.ids))

    @torch.no_grad()
    def answer(self, prompts: Sequence[Prompt], prefix: list[int]) -> list[Answer]:
        """Answers one batch, whose prompts all begin with `prefix`."""
        tokens, mask, cache = self._prefill(prompts, prefix)
        generated: list[list[int]] = [[] for _ in prompts]
        in_batch = list(range(len(prompts)))
        unfinished = set(in_batch)
        while True:
            for index, token in zip(in_batch, tokens.tolist(), strict=True):
                if index in unfinished:
                    generated[index].append(token)
                    if self._stop.ends(generated[index]) or len(generated[index]) >= self._limit(prompts[index]):
                        unfinished.remove(index)
            if not self._continues(bool(unfinished)):
                return [self._stop.answer(ids) for ids in generated]

            # A rank that has finished keeps one row, with which it joins the other ranks' collectives.
            rows = [row for row, index in enumerate(in_batch) if index in unfinished] or [0]
            if len(rows) < len(in_batch):
                kept = to_device(np.array(rows), self.device)
                cache.reorder_cache(kept)
                tokens = tokens[kept]
                mask = mask[kept]
                in_batch = [in_batch[row] for row in rows]
            mask = torch.cat([mask, mask.new_ones(len(mask), 1)], dim=1)
            tokens, cache = self._forward(tokens[:, None], mask, cache)

    def answer_all(
        self, prompts: Sequence[Prompt], on_progress: Callable[[int], object] = lambda done: None
    ) -> list[Answer]:
        """Answers any number of prompts. `on_progress` gets how many are done."""
        answers: dict[int, Answer] = {}
        for indices in self.batches(prompts, range(len(prompts)), CACHE_TOKENS[self.device.type], len(prompts)):
            batch = [prompts[index] for index in indices]
            answers.update(zip(indices, self.answer(batch, self.shared_prefix(batch)), strict=True))
            on_progress(len(answers))
        return [answers[index] for index in range(len(prompts))]
