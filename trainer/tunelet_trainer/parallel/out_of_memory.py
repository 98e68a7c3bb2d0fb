"""Lets all ranks leave a forward or backward pass together when one of them runs out of GPU memory.

Under FSDP, ZeRO and expert parallelism a pass is full of collectives, and the peers of a rank that has dropped out
would wait in the next one for ever. So the ranks ask each other before each collective whether any has run out. A rank
that has run out answers the next question, whichever collective it comes before, and all leave the pass having issued
the same collectives. The question goes over gloo, so a GPU that has work in its queue does not wait for it.
"""

import gc
import weakref
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from tunelet_api.reasons import JobError, Reason
from tunelet_model.compat.torch import intercept_collectives
from tunelet_trainer.launch.failures import is_gpu_out_of_memory
from tunelet_trainer.parallel.strategy import Strategy
from tunelet_trainer.parallel.world import World

T = TypeVar("T")


class AllRanksOutOfMemoryError(torch.OutOfMemoryError):
    """Raised on every rank, with the gradients discarded and the strategy ready for another pass."""


class Recovery:
    """Runs passes so that an out-of-memory error on any rank leaves all ranks ready to retry."""

    def __init__(self, world: World, strategy: Strategy) -> None:
        self._world = world
        self._strategy = strategy
        self._in_pass = False
        self._has_failed = False
        if world.device.type == "cuda" and world.size > 1:
            # The dispatcher must not keep this object alive, and with it the model.
            guard = partial(Recovery._guard_collective, weakref.proxy(self))
            self._interception = intercept_collectives(guard)  # It lasts while it is referenced.

    def _guard_collective(self, issue: Callable[[], object], is_cuda: bool) -> object:
        if self._in_pass and is_cuda:
            peer_failed = self._any_rank_failed(False)
            if peer_failed:
                raise torch.OutOfMemoryError("Another rank ran out of GPU memory")
        try:
            return issue()
        except RuntimeError as error:
            if is_gpu_out_of_memory(error):  # The peers are in this collective already, and nothing gets them out.
                raise JobError(Reason.GPU_OUT_OF_MEMORY, f"A collective found no GPU memory: {error}") from error
            raise

    def _any_rank_failed(self, failed_here: bool) -> bool:
        """Asks the other ranks, unless all have already heard of a failure."""
        if not self._has_failed:
            self._has_failed = self._world.any_rank(failed_here)
        return self._has_failed

    def run(self, passes: Callable[[], T]) -> T:
        """Returns what `passes` returns, on all ranks, or raises `AllRanksOutOfMemoryError` on all."""
        if self._world.device.type != "cuda":
            return passes()
        cause = None
        self._has_failed = False
        self._in_pass = True
        try:
            result = passes()
        except RuntimeError as error:
            if not is_gpu_out_of_memory(error):
                raise
            cause = str(error)  # The error itself holds the frames, and so the activations.
        finally:
            self._in_pass = False
        has_failed = self._any_rank_failed(cause is not None)
        if not has_failed:
            return result
        gc.collect()
        torch.cuda.synchronize()  # Other streams may still use what is about to be freed.
        self._strategy.discard_gradients()
        gc.collect()
        torch.cuda.empty_cache()
        raise AllRanksOutOfMemoryError(cause or "Another rank ran out of GPU memory")
