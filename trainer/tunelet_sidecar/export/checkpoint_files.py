"""Gets the files of a checkpoint that an export reads, and verifies them."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tunelet_api.stored import CHECKPOINT_INDEX
from tunelet_pod.mounts import mount
from tunelet_sidecar.output.reader import OutputReader

# An adapter has many small chunks, and reading it by range would take a request for each.
_MAX_DOWNLOAD_BYTES = 2**30

StartCheck = Callable[[Callable[[], None]], None]


@contextmanager
def background_checks() -> Iterator[StartCheck]:
    """Yields a function that starts a check in a thread. The block ends with its error, which explains any other."""
    checks: list[Future[None]] = []
    with ThreadPoolExecutor() as pool:
        try:
            yield lambda check: checks.append(pool.submit(check))
        finally:
            for started in checks:
                started.result()


def fetch_checkpoint(output: OutputReader, folder: str, scratch: Path, start_check: StartCheck | None = None) -> Path:
    """Fetches a checkpoint without its optimizer state, and returns the local folder.

    That is `scratch`, unless the store can be read in place. The shards of a large checkpoint are only mounted, and
    damage to them shows as they are read. With `start_check`, shards in place are verified while they are converted.
    """
    manifest = output.required_manifest(folder)
    target = output.store.in_place(folder) or scratch
    shard_files = {name for name in manifest.files if name.endswith(".distcp")}
    output.fetch(folder, manifest, {CHECKPOINT_INDEX, *manifest.files} - shard_files, target)
    being_checked = set()
    if target != scratch and start_check:
        being_checked = {name for name in shard_files if "_adam_" not in name}
        start_check(partial(output.fetch, folder, manifest, being_checked, target))

    from tunelet_model.checkpoint.reader import StoredTensors  # The check runs while torch is imported.

    needed = StoredTensors(target).files - being_checked
    is_large = sum(manifest.files[name].size for name in needed & manifest.files.keys()) > _MAX_DOWNLOAD_BYTES
    if target == scratch and is_large:
        shards = output.open_verified(folder, manifest)
        mount(target, lambda: shards)
        needed -= shards.keys()
    output.fetch(folder, manifest, needed, target)
    return target
