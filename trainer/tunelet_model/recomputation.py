"""Keeps small results of a checkpointed forward pass, so that its recomputation does not compute them again.

torch's selective checkpointing does that for operators, at the price of a Python call for every operator.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import count
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# The results that the running forward pass keeps, and the index of its next one.
_running: ContextVar[tuple[list[Any], Iterator[int]] | None] = ContextVar("running", default=None)


def without_recomputation(compute: Callable[[], T]) -> T:
    """Returns `compute()`, or in a recomputation what it returned the first time. It must not need a gradient."""
    running = _running.get()
    if running is None:
        return compute()
    results, indices = running
    index = next(indices)
    if index == len(results):
        results.append(compute())
    result: T = results[index]
    return result


def keeping_results(forward: Callable[P, T]) -> Callable[P, T]:
    """Wraps `forward` for one call of `checkpoint`. Each call of the wrapper after the first is a recomputation."""
    results: list[Any] = without_recomputation(list)  # This checkpoint may be inside another.

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        token = _running.set((results, count()))
        try:
            return forward(*args, **kwargs)
        finally:
            _running.reset(token)

    return run
