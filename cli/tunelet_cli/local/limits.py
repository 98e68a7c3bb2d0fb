"""The cores and the memory that this process may use. In a container they are its cgroup's, not the machine's."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of those above it, for cgroup v1 and v2."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _numbers(folder: Path, *files: str) -> list[int]:
    """Returns the numbers in the files, or none if a file is missing or says `max`."""
    with suppress(OSError, ValueError):
        return [int(word) for file in files for word in (folder / file).read_text().split()]
    return []


def usable_cores(root: Path = Path("/")) -> int:
    """Returns how many cores this process may keep busy."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for folder in _cgroups(root, "cpu"):
        match _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory(root: Path = Path("/")) -> int:
    """Returns how many bytes this process and its children may use."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups(root, "memory"):
        limits += _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
    return min(limits)
