"""Finds the files that a URI names. Local ones are read in place, and others downloaded."""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path, PurePosixPath

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_data.readers.files import SUFFIXES, DataFile
from tunelet_pod.process import log
from tunelet_sidecar.output.format_folders import is_job_file_name
from tunelet_sidecar.storage import (
    for_each,
    hub,
    is_bucket,
    is_hub,
    is_unmounted_volume,
    local_path,
    location,
    open_store,
)


def _stem(name: str) -> str:
    return name.lower().removesuffix(".gz").rpartition(".")[0]


def _is_data_file(name: str) -> bool:
    """Hidden and underscored names are other tools' bookkeeping: `.ipynb_checkpoints`, `._train.csv`, `_SUCCESS`."""
    is_hidden = any(part.startswith((".", "_")) for part in PurePosixPath(name).parts)
    return name.lower().endswith(SUFFIXES) and not is_hidden


def _data_names(names: Iterable[str]) -> list[str]:
    """Returns the data files in a listing, sorted, without compressed copies of the others."""
    data_names = set(filter(_is_data_file, names))
    compressed = {name for name in data_names if name.lower().endswith((".gz", ".parquet"))}
    plain_stems = {_stem(name) for name in data_names - compressed}
    copies = {name for name in compressed if _stem(name) in plain_stems}
    for name in sorted(copies):
        log.warning("Skipping %r, which by its name is a copy of the file beside it", name)
    return sorted(data_names - copies)


def _without_output(names: Iterable[str], folder: PurePosixPath, spec: Spec) -> list[str]:
    """Leaves out the files that the job itself writes, if its output is inside this data folder."""
    if is_unmounted_volume(spec.output.uri):  # As for `tunelet preview` and `tunelet plan`.
        return list(names)
    output = location(spec.output.uri)
    if not output.is_relative_to(folder):
        return list(names)
    prefix = "" if output == folder else f"{output.relative_to(folder)}/"
    return [name for name in names if not (name.startswith(prefix) and is_job_file_name(name.removeprefix(prefix)))]


def _local_files(path: Path, uri: str, spec: Spec) -> Iterator[DataFile]:
    if path.is_file():
        yield DataFile(path, uri)
    names = (file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    for name in _data_names(_without_output(names, location(str(path)), spec)):
        yield DataFile(path / name, f"{uri.rstrip('/')}/{name}")


def _bucket_files(uri: str, spec: Spec, downloads: Path) -> list[DataFile]:
    # Downloads are numbered, so that no key decides a path.
    store = open_store(uri, spec.storage)
    if not uri.endswith("/") and store.download("", downloads / "0"):
        return [DataFile(downloads / "0", uri)]
    names = _data_names(_without_output(store.sizes(""), location(uri), spec))
    paths = {name: downloads / str(number) for number, name in enumerate(names)}
    downloaded = for_each(lambda name: store.download(name, paths[name]), paths)
    return [DataFile(path, store.uri(name)) for name, path in paths.items() if downloaded[name]]


class Fetcher:
    """Fetches one URI at a time, each into a folder of its own. `absent` is the failure reason for a missing one."""

    def __init__(self, spec: Spec, downloads: Path, commits: dict[str, str]) -> None:
        self._spec = spec
        self._folders = (downloads / f"input-{number}" for number in count())
        self.commits = commits
        self.notices: list[str] = []
        """Messages about the files that were skipped."""

    def _find(self, uri: str, absent: Reason) -> list[DataFile]:
        downloads = next(self._folders)
        try:
            if is_bucket(uri):
                return _bucket_files(uri, self._spec, downloads)
            path = hub.data_path(uri, SUFFIXES, absent, self.commits) if is_hub(uri) else local_path(uri)
            files = list(_local_files(path, uri, self._spec))
            for file in files:
                file.path.open("rb").close()
        except PermissionError as error:
            raise JobError(Reason.STORAGE_DENIED, f"Cannot read {error.filename}: {error.strerror}") from None
        return files

    def data(self, uris: Iterable[str]) -> list[DataFile]:
        """Returns the data files at these URIs, each of which is a file or a folder."""
        files = []
        for uri in uris:
            found = self._find(uri, Reason.DATA_NOT_FOUND)
            if not found:
                raise JobError(Reason.DATA_NOT_FOUND, f"{uri} is neither a file nor a folder with data files in it")
            files += found
        return files

    def file(self, uri: str, absent: Reason, name: str = "") -> DataFile:
        """Returns the file at the URI or, given a `name`, that file in the folder at the URI."""
        if name:
            uri = f"{uri.rstrip('/')}/{name}"
        found = self._find(uri, absent)
        if [file.name for file in found] != [uri]:
            raise JobError(absent, f"There is no file {uri}")
        return found[0]
