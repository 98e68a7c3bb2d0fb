"""Lists the files that a URI names, on a disk, in a bucket or on the Hub: one file, a folder, or a glob's matches."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Storage
from tunelet_data.readers.files import SUFFIXES
from tunelet_pod.space import require_space
from tunelet_sidecar.storage import for_each, is_bucket, is_hub, local_path, location, open_store
from tunelet_sidecar.storage.globs import Glob, has_wildcard, split_glob


@dataclass(frozen=True)
class Listing:
    """The files below a folder that a glob matches, by their paths within the folder."""

    uri: str
    """The folder's, without a slash at its end."""
    location: PurePosixPath
    glob: Glob
    sizes: dict[str, int]
    fetch: Callable[[Iterable[str]], dict[str, Path]]
    """Returns the local paths of these files, and downloads them if need be. One that has gone is left out."""
    unreadable: list[str] = field(default_factory=list)
    """Links to folders, broken links, and folders that may not be listed."""


def find(uri: str, storage: Storage, downloads: Path, commits: dict[str, str], absent: Reason) -> Path | Listing:
    """Returns the local path of the file at a URI, or else a listing. A name that exists is never read as a glob."""
    if is_bucket(uri):
        return _in_bucket(uri, storage, downloads)
    if is_hub(uri):
        return _on_hub(uri, commits, absent)
    return _on_disk(local_path(uri), uri)


def _on_disk(path: Path, uri: str) -> Path | Listing:
    if path.is_file():
        return path
    folder = path
    folder_uri = uri.rstrip("/")
    if has_wildcard(uri):
        while not folder.exists():
            folder = folder.parent
            folder_uri = folder_uri.rpartition("/")[0].rstrip("/") if "/" in folder_uri else "."
    glob = Glob("/".join(path.relative_to(folder).parts))
    sizes, unreadable = _walk(folder, glob)
    return Listing(
        folder_uri,
        location(str(folder)),
        glob,
        sizes,
        lambda names: {name: folder / name for name in names},
        unreadable,
    )


def _walk(root: Path, glob: Glob) -> tuple[dict[str, int], list[str]]:
    """Returns the sizes of the matching files, and what is `Listing.unreadable`. It follows no link to a folder."""
    sizes = {}
    unreadable = []
    folders = [""] if root.is_dir() else []
    while folders:
        folder = folders.pop()
        try:
            entries = list(os.scandir(root / folder))
        except PermissionError:
            if not folder:
                raise
            unreadable.append(folder)
            continue
        for entry in entries:
            name = f"{folder}/{entry.name}" if folder else entry.name
            path = Path(entry.path)
            if path.is_file():
                if glob.matches(name):
                    sizes[name] = path.stat().st_size
            elif not glob.may_match_inside(name) or name == "lost+found":
                continue
            elif entry.is_dir(follow_symlinks=False):
                folders.append(name)
            else:
                unreadable.append(name)
    return sizes, unreadable


def _in_bucket(uri: str, storage: Storage, downloads: Path) -> Path | Listing:
    store = open_store(uri, storage)
    if not uri.endswith("/") and store.download("", downloads / "file"):
        return downloads / "file"
    glob = Glob()
    sizes = store.sizes("")
    if not sizes and has_wildcard(uri):
        uri, pattern = split_glob(uri)
        if uri.endswith("://"):
            raise JobError(Reason.INVALID_SPEC, f"{uri}{pattern} has a wildcard in the name of its bucket")
        store = open_store(uri, storage)
        glob = Glob(pattern)
        sizes = {name: size for name, size in store.sizes("").items() if glob.matches(name)}
    # Downloads are numbered, so that no key decides a path.
    paths = {name: downloads / str(number) for number, name in enumerate(sizes)}

    def fetch(names: Iterable[str]) -> dict[str, Path]:
        names = list(names)
        require_space(downloads, sum(sizes[name] for name in names), uri)
        downloaded = for_each(lambda name: store.download(name, paths[name]), names)
        return {name: paths[name] for name, exists in downloaded.items() if exists}

    return Listing(store.uri().rstrip("/"), location(uri), glob, sizes, fetch)


def _on_hub(uri: str, commits: dict[str, str], absent: Reason) -> Path | Listing:
    from tunelet_sidecar.storage import hub  # Other jobs need not wait for the import of its client.

    path = hub.data_path(uri, SUFFIXES, absent, commits)
    found = _on_disk(path, uri)
    # Without a single download the repository has no folder, and the listing is that of one above it.
    if isinstance(found, Path) or not found.sizes:
        return found
    for name in hub.file_names(found.uri, commits):  # Only files with the suffixes of data are on the disk.
        if name in found.sizes or not found.glob.matches(name):
            continue
        if name.lower().endswith(SUFFIXES):  # The Hub's patterns are case-sensitive.
            found.unreadable.append(name)
        else:
            found.sizes[name] = 0
    return found
