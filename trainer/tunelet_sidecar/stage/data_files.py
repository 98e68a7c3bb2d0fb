"""Fetches the data files that a URI names. Local ones are read in place, and others downloaded."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path, PurePosixPath

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_data.readers.files import DataFile
from tunelet_sidecar.output.format_folders import is_job_file_name
from tunelet_sidecar.stage.data_listing import Listing, find
from tunelet_sidecar.stage.data_selection import (
    Remark,
    Remarks,
    is_hidden,
    select_as_first_release,
    select_data,
    without_copies,
)
from tunelet_sidecar.storage import is_unmounted_volume, location


def _without_output(names: Iterable[str], folder: PurePosixPath, spec: Spec) -> list[str]:
    """Leaves out the files that the job itself writes, if its output is inside this data folder."""
    if not spec.output.uri or is_unmounted_volume(spec.output.uri):  # As for `tunelet preview` and `tunelet plan`.
        return list(names)
    output = location(spec.output.uri)
    if not output.is_relative_to(folder):
        return list(names)
    prefix = "" if output == folder else f"{output.relative_to(folder)}/"
    return [name for name in names if not (name.startswith(prefix) and is_job_file_name(name.removeprefix(prefix)))]


@contextmanager
def _reporting_permissions() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise JobError(Reason.STORAGE_DENIED, f"Cannot read {error.filename}: {error.strerror}") from None


class Fetcher:
    """Fetches one URI at a time, each into a folder of its own.

    With `as_first_release`, a folder means the files that it meant to release 0.1.0.
    """

    def __init__(self, spec: Spec, downloads: Path, commits: dict[str, str], as_first_release: bool = False) -> None:
        self._spec = spec
        self._folders = (downloads / f"input-{number}" for number in count())
        self._as_first_release = as_first_release
        self._remarks = Remarks()
        self.commits = commits
        self.differs_from_first_release = False
        """Whether release 0.1.0 would have read other files, if any, from one of the folders so far."""

    @property
    def notices(self) -> list[str]:
        """Messages about the files that were skipped."""
        return self._remarks.notices()

    def data(self, uris: Iterable[str]) -> list[DataFile]:
        """Returns the data files at these URIs, each of which is a file, a folder or a glob."""
        files = []
        with _reporting_permissions():
            for uri in uris:
                found = self._find(uri, Reason.DATA_NOT_FOUND)
                files += [DataFile(found, uri)] if isinstance(found, Path) else self._data_in(found, uri)
            for file in files:
                file.path.open("rb").close()
        return files

    def file(self, uri: str, absent: Reason, name: str = "") -> DataFile:
        """Returns the file at the URI or, given a `name`, that file in the folder at the URI.

        `absent` is the failure reason if there is none.
        """
        if name:
            uri = f"{uri.rstrip('/')}/{name}"
        with _reporting_permissions():
            found = self._find(uri, absent)
            if not isinstance(found, Path):
                raise JobError(absent, f"There is no file {uri}")
            found.open("rb").close()
        return DataFile(found, uri)

    def _find(self, uri: str, absent: Reason) -> Path | Listing:
        return find(uri, self._spec.storage, next(self._folders), self.commits, absent)

    def _data_in(self, listing: Listing, uri: str) -> list[DataFile]:
        def fetch(names: Iterable[str]) -> dict[str, DataFile]:
            paths = listing.fetch(names)
            return {name: DataFile(path, f"{listing.uri}/{name}", is_shard=True) for name, path in paths.items()}

        def read(name: str) -> bytes:
            return b"".join(path.read_bytes() for path in listing.fetch([name]).values())

        sizes = {name: listing.sizes[name] for name in _without_output(listing.sizes, listing.location, self._spec)}
        earlier_names = [] if listing.glob.parts else select_as_first_release(sizes)
        if self._as_first_release:
            return list(fetch(earlier_names).values())

        remarks = Remarks()
        remarks.add(Remark.UNREADABLE, (name for name in listing.unreadable if not is_hidden(name, listing.glob)))
        files = fetch(select_data(sizes, listing.glob, read, listing.uri, remarks))
        names = without_copies(files, remarks)
        if not names:
            problem = (
                "matches no data file" if listing.glob.parts else "is neither a file nor a folder with data files in it"
            )
            raise JobError(Reason.DATA_NOT_FOUND, ". ".join([f"{uri} {problem}", *remarks.notices()]))
        self._remarks.merge(remarks, listing.uri.rpartition("/")[2])
        if earlier_names and names != earlier_names:
            self.differs_from_first_release = True
        return [files[name] for name in names]
