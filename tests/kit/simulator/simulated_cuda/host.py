"""What the host sees of the device: how often it launches and waits, and copies that have not arrived yet."""

from collections import Counter

import torch

launches = Counter()
"""By operator."""
syncs = Counter()
"""By what made the host wait."""
collectives = Counter()
"""By operator."""
watchers = []
"""Each is called after every launch, with its name and a `(tensor, bytes)` for each tensor read and each written."""

_host_view = torch.ops.simulated_cuda.host_view.default
_pending = []
_sync_debug_mode = ["default"]


def reset_counters():
    for counter in (launches, syncs, collectives):
        counter.clear()


def launch(name, traffic):
    """Counts a launch, and tells the watchers of it."""
    launches[name] += 1
    for watcher in watchers:
        watcher(name, traffic)


def set_sync_debug_mode(mode):
    _sync_debug_mode[0] = mode


def view(tensor):
    """Returns the bytes of a tensor as a CPU tensor, without a copy."""
    if tensor.is_cuda and tensor.is_conj():  # An operator would first copy it, and that copy comes here.
        return _host_view(tensor.conj()).conj()
    return _host_view(tensor) if tensor.is_cuda else tensor


def synchronize(cause):
    """Waits for the device, so that all non-blocking copies to the host arrive."""
    if _sync_debug_mode[0] == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
    syncs[cause] += 1
    while _pending:
        target, values = _pending.pop(0)
        target.copy_(values)


def copy_later(target, source):
    """Starts a non-blocking copy to pinned memory. Until the host synchronizes, the target holds poison."""
    _pending.append((target.detach(), view(source).clone()))
    target.detach().fill_(torch.nan if target.is_floating_point() else 1)


def deliver_to(tensor):
    """Completes the copies into this tensor. The device runs in order, so it reads what it has written before."""
    address = tensor.untyped_storage().data_ptr()
    for target, values in _pending:
        if target.untyped_storage().data_ptr() == address:
            target.copy_(values)
