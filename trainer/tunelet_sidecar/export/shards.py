"""Keeps a large model off the disk while it is exported: each full shard is pushed, deleted, and mounted from there."""

from collections.abc import Callable
from pathlib import Path

from tunelet_api.stored import ModelSize
from tunelet_pod.mounts import RangeFile, mount

SHARD_BYTES = 2 * 2**30

PushShard = Callable[[Path], RangeFile]
"""Stores a shard where its folder will be, and returns the stored file."""


def shard_on_disk(model: ModelSize) -> int:
    """Returns the size of one shard of a whole model, which exceeds the limit only by a single tensor."""
    return min(model.exported_bytes, max(SHARD_BYTES, model.largest_layer_bytes))


class PushedShards:
    """The shards of a local folder that have left the disk. Readers that use `files_in` still find them."""

    def __init__(self, push: PushShard) -> None:
        self._push = push
        self._files: dict[str, RangeFile] = {}

    def add(self, shard: Path) -> None:
        """Pushes a shard, and deletes it."""
        self._files[shard.name] = self._push(shard)
        shard.unlink(missing_ok=True)
        mount(shard.parent, lambda: self._files)
