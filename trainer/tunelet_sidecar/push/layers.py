"""Makes image layers of a stored folder: uncompressed tar archives that hold its files under `/models`.

Weights hardly compress. The archives have no times or owners, so the same files always give the same digests.
"""

import tarfile
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from tunelet_sidecar.push.folder import StoredFolder

MODELS = PurePosixPath("models")
"""Where KServe looks."""

_OWN_LAYER_BYTES = 2**20
_MAX_LAYERS = 100  # Docker's overlay driver takes 125, and the base image has some.


def group_files(folder: StoredFolder) -> list[list[str]]:
    """Returns each layer's files. A large file gets its own, which is resumed, pulled and shared by itself."""
    large = [name for name, file in folder.files.items() if file.size >= _OWN_LAYER_BYTES]
    small = [name for name in folder.files if name not in large]
    per_layer = 1 + len(large) // _MAX_LAYERS
    groups = [large[start : start + per_layer] for start in range(0, len(large), per_layer)]
    return [*groups, small] if small else groups


def _header(path: PurePosixPath, size: int | None = None) -> bytes:
    """Returns the header of a file that every user may read or, without a size, of such a directory."""
    member = tarfile.TarInfo(str(path))
    if size is None:
        member.type = tarfile.DIRTYPE
        member.mode = 0o755
    else:
        member.size = size
        member.mode = 0o644
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


def archive(folder: StoredFolder, names: Sequence[str]) -> Iterator[bytes]:
    """Yields the layer of these files."""
    directories = {parent for name in names for parent in (MODELS / name).parents if parent.parts}
    for directory in sorted(directories):
        yield _header(directory)
    for name in names:
        size = folder.files[name].size
        yield _header(MODELS / name, size)
        yield from folder.stream(name)
        yield bytes(-size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
