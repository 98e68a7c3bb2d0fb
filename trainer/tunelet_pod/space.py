"""How much disk space a pod has left, and the refusal of a download or a job that needs more.

The file system's free space is not enough to know: the kubelet evicts a pod that exceeds its limit on ephemeral
storage, however much is free.
"""

import math
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunelet_api.placement import Placement, variable
from tunelet_api.reasons import JobError, Reason

_GIB = 2**30
# A smaller download is not worth measuring the work directory for.
_LARGE_BYTES = 2**26


def gibibytes(size: float) -> str:
    """Formats a count of bytes."""
    decimals = 1 if size >= _GIB else 2
    return f"{size / _GIB:,.{decimals}f} GiB"


def quantity_for(size: float) -> str:
    """Returns the Kubernetes quantity to set for this many bytes, with a margin for logs and for the estimate."""
    return f"{math.ceil(1.1 * size / _GIB) + 1}Gi"


def folder_bytes(folder: Path) -> int:
    """Returns the size of all files below a folder. A link counts as itself."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_size
    return total


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free


@dataclass(frozen=True)
class Space:
    """The most that a work directory can hold."""

    used: int
    capacity: int
    """Including what is used."""
    bound: str
    """What sets the capacity, for a message."""
    setting: str | None
    """The field that raises it, on a cluster."""

    @classmethod
    def of(cls, placement: Placement) -> "Space":
        """Measures a pod's work directory, and returns the tightest of its bounds."""
        used = folder_bytes(placement.work_dir)
        free = _free_bytes(placement.work_dir)
        if placement.disk_request is None:
            return cls(used, used + free, "its disk has room for", None)
        bounds = [cls(used, used + free, "its node has room for", "resources.requests.ephemeral-storage")]
        if placement.disk_request and placement.disk_limit:  # Without a request there is no limit either.
            # A pod's limit is that of its containers together, or that of an init container if it is larger.
            limit = max(placement.disk_limit + placement.sidecar_disk, placement.stage_disk)
            bounds.append(cls(used, limit, "its limit is", "resources.limits.ephemeral-storage"))
        if placement.work_size_limit:
            setting = "the sizeLimit of the volume `work`"
            bounds.append(cls(used, placement.work_size_limit, "its volume holds", setting))
        return min(bounds, key=lambda space: space.capacity)

    def shortfall(self, needed: float, what: str, planned: float = 0) -> str:
        """Says that `needed` bytes do not fit, and what to set so that they do, or `planned` bytes if that is more."""
        text = f"A pod needs {gibibytes(needed)} of disk {what}, and {self.bound} {gibibytes(self.capacity)}"
        return f"{text}. Set {self.setting} to {quantity_for(max(needed, planned))}" if self.setting else text


def require_space(folder: Path, size: int, what: str) -> None:
    """Raises a `JobError` if a large download of `size` bytes into `folder` cannot fit. `what` is its URI."""
    if size < _LARGE_BYTES:
        return
    if variable("work_dir") in os.environ:
        placement = Placement.from_environment(os.environ)
        if folder.is_relative_to(placement.work_dir):
            space = Space.of(placement)
            if space.used + size > space.capacity:
                cause = space.shortfall(space.used + size, f"to download {what}")
                raise JobError(Reason.OUT_OF_DISK, f"{cause}; training needs more")
            return
    free = _free_bytes(folder)
    if size > free:
        raise JobError(Reason.STORAGE_FULL, f"{what} takes {gibibytes(size)}, and {folder} has {gibibytes(free)} free")
