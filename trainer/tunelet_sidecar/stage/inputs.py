"""Finds a job's input files: data, graph embeddings and `initFrom`. Local ones are read in place, others downloaded."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, product
from pathlib import Path

from tunelet_api import identity
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import ADAPTER_CONFIG, ADAPTER_WEIGHTS, FINAL, MANIFEST, PROJECTION_FILE, TRAINED_ON
from tunelet_data.readers.files import DataFile
from tunelet_data.readers.values import listed
from tunelet_pod.process import log
from tunelet_sidecar.stage.data_files import Fetcher
from tunelet_sidecar.storage.globs import has_wildcard, split_glob
from tunelet_sidecar.storage.store import sha256_of

_HELD_OUT = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Inputs:
    """Every file that a job reads, apart from the model's."""

    train: list[DataFile]
    validation: list[DataFile]
    table: DataFile | None
    """The graph embeddings."""
    validation_table: DataFile | None
    adapter: list[DataFile]
    """The configuration and the weights of `lora.initFrom`."""
    projection: DataFile | None
    """The weights of `graphPrefix.initFrom`."""
    commits: dict[str, str] = field(default_factory=dict)
    """The commit of each Hub repository among them."""
    skipped: list[str] = field(default_factory=list)
    """Notices about the files of data folders that are not read."""
    sources: list[list[DataFile]] = field(default_factory=list)
    """The files of `train`, grouped by the item of `data.sources` that they belong to."""
    test: list[DataFile] = field(default_factory=list)
    """The files of `data.test`. They may change during a run, so they are not among `files`."""
    adapter_trained_on: DataFile | None = None
    """What the adapter of `lora.initFrom` was trained on, if it says. It is only checked, so it is not in `files`."""

    def files(self) -> list[DataFile]:
        """Returns the files that decide what the job learns, in the order that `digest` depends on."""
        files = (*self.train, *self.validation, self.table, self.validation_table, *self.adapter, self.projection)
        return [file for file in files if file]

    def digest(self) -> str:
        """Returns the fingerprint of the files' contents. They are hashed on the first call only."""
        return self._digest

    @cached_property
    def _digest(self) -> str:
        checksums = [sha256_of(file.path) for file in self.files()]
        if not self.sources:
            return identity.digest(checksums)
        # A file that moves to the next source keeps its place among the checksums, but is repeated differently.
        return identity.digest({"files": checksums, "sources": [len(files) for files in self.sources]})

    def notices(self, spec: Spec) -> Iterator[str]:
        """Yields notices about skipped files, and about a test or validation split in a folder of training data."""
        yield from self.skipped
        field_name = "data.sources" if self.sources else "data.train"
        for uri, file in product(spec.data.train_uris, self.train):
            folder = f"{uri.rstrip('/')}/"
            if has_wildcard(uri) and not file.name.startswith(folder):
                folder, _ = split_glob(uri)
            name = file.name.removeprefix(folder)
            if file.is_shard and file.name.startswith(folder) and _HELD_OUT.search(name):
                yield f"{field_name} includes {name}, whose name suggests held-out data"
                return


def fetch_inputs(
    spec: Spec, downloads: Path, pinned: Mapping[str, str] | None = None, earlier_digests: Collection[str] = ()
) -> Inputs:
    """Finds or downloads all of a job's input files. `pinned` is the `commits` of an earlier call.

    `earlier_digests` are those of the runs that the job may resume. Release 0.1.0 took other files from some folders,
    and a run that began with those goes on with them.
    """
    inputs = _fetch_as_trained(spec, downloads, pinned, earlier_digests)
    test, skipped = fetch_test_data(spec, downloads)
    return replace(inputs, test=test, skipped=[*inputs.skipped, *skipped]) if test else inputs


def fetch_test_data(spec: Spec, downloads: Path) -> tuple[list[DataFile], list[str]]:
    """Returns the files of `data.test`, and notices about those that are skipped."""
    fetcher = Fetcher(spec, downloads / "test", commits={})  # Test data may be newer than the run's pinned commit.
    return fetcher.data(spec.data.test or ()), fetcher.notices


def digest_of_test_data(files: list[DataFile]) -> str | None:
    """Returns the fingerprint of the test files' contents, if there are any."""
    return identity.digest([sha256_of(file.path) for file in files]) if files else None


def _fetch_as_trained(
    spec: Spec, downloads: Path, pinned: Mapping[str, str] | None, earlier_digests: Collection[str]
) -> Inputs:
    fetcher = Fetcher(spec, downloads, dict(pinned or {}))
    inputs = _fetch(spec, fetcher)
    if not earlier_digests or not fetcher.differs_from_first_release or inputs.digest() in earlier_digests:
        return inputs
    earlier = _fetch(spec, Fetcher(spec, downloads / "earlier", fetcher.commits, as_first_release=True))
    if earlier.digest() not in earlier_digests:
        return inputs
    differing = {file.name for file in inputs.files()} ^ {file.name for file in earlier.files()}
    names = listed(sorted(differing), 6)
    notice = f"The run goes on with the data files that it began with. A new job's differ in {names}"
    log.warning("%s", notice)  # A finished job reports no notices.
    earlier.skipped.append(notice)
    return earlier


def _exported_file(fetcher: Fetcher, uri: str, name: str) -> DataFile:
    """Returns a file of the export at `uri` or, if that is a finished job's output, of its `final/`."""
    try:
        return fetcher.file(uri, Reason.ADAPTER_INVALID, name)
    except JobError as error:
        if error.reason != Reason.ADAPTER_INVALID:
            raise
        try:
            fetcher.file(uri, Reason.ADAPTER_INVALID, f"{FINAL}/{MANIFEST}")  # It is written last.
        except JobError:
            raise error from None
    return fetcher.file(uri, Reason.ADAPTER_INVALID, f"{FINAL}/{name}")


def _trained_on(fetcher: Fetcher, uri: str) -> DataFile | None:
    try:
        return _exported_file(fetcher, uri, TRAINED_ON)
    except JobError as error:
        if error.reason == Reason.STORAGE_UNAVAILABLE:
            raise
        return None  # Only Tunelet's adapters have it, and a bucket may report a missing file as forbidden.


def _fetch(spec: Spec, fetcher: Fetcher) -> Inputs:
    graph_prefix = spec.graph_prefix
    sources = [fetcher.data([source.uri]) for source in spec.data.sources or ()]
    train = list(chain.from_iterable(sources)) if sources else fetcher.data(spec.data.train)
    validation = fetcher.data(spec.data.validation)
    table = None
    if graph_prefix:
        table = fetcher.file(graph_prefix.embeddings, Reason.EMBEDDINGS_INVALID)
    validation_table = None
    if graph_prefix and graph_prefix.validation_embeddings:
        validation_table = fetcher.file(graph_prefix.validation_embeddings, Reason.EMBEDDINGS_INVALID)
    adapter = []
    if spec.lora.init_from:
        adapter = [_exported_file(fetcher, spec.lora.init_from, name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    projection = None
    if graph_prefix and graph_prefix.init_from:
        projection = _exported_file(fetcher, graph_prefix.init_from, PROJECTION_FILE)
    return Inputs(
        train=train,
        validation=validation,
        table=table,
        validation_table=validation_table,
        adapter=adapter,
        projection=projection,
        commits=fetcher.commits,
        skipped=fetcher.notices,
        sources=sources,
        adapter_trained_on=_trained_on(fetcher, spec.lora.init_from) if spec.lora.init_from else None,
    )
