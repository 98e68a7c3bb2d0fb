"""Chooses whether a job's longest row needs a tiled MLP, and its activations offloaded to the host."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tunelet_trainer.memory_usage import USABLE

if TYPE_CHECKING:
    from tunelet_trainer.planner.estimate import Estimate

# What a rank takes of the host anyway: torch, CUDA's libraries, NCCL, and the buffer of an adapter's checkpoint.
_HOST_OF_RANK = 3 * 2**30


class LongRows(NamedTuple):
    """What a job does beyond activation checkpointing to save GPU memory. Each costs time."""

    tiled_mlp: bool = False
    offloading: bool = False

    def describe(self) -> str:
        used = []
        if self.tiled_mlp:
            used.append("a tiled MLP")
        if self.offloading:
            used.append("activations offloaded to the host")
        return " and ".join(used)


NEITHER = LongRows()


def choose_long_rows(need_of: Callable[[LongRows], "Estimate"], usable: int, host: float | None) -> LongRows:
    """Returns the first choice that leaves a margin for an estimate that is too low, or else the one that saves most.

    `need_of` estimates the longest row alone. `usable` and `host` are one rank's memory on the device and the host.
    """
    chosen = NEITHER
    need = need_of(chosen)
    for name in LongRows._fields:
        if need.activations <= USABLE * (usable - (need.peak - need.activations)):
            break
        candidate = chosen._replace(**{name: True})
        reduced = need_of(candidate)
        host_suffices = not host or reduced.host - need.host <= USABLE * max(0, host - _HOST_OF_RANK - need.host)
        if reduced.peak < need.peak and host_suffices:
            chosen = candidate
            need = reduced
    return chosen
