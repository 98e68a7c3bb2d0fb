"""`Destination`, where a finished folder is pushed, and its implementation for the job's `output.uri`."""

from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from tunelet_api.spec import Spec
from tunelet_api.stored import Files, Manifest, Provenance
from tunelet_pod.mounts import RangeFile
from tunelet_sidecar.export.format import all_formats
from tunelet_sidecar.output import format_folders
from tunelet_sidecar.output.folders import Guard, Output


class Destination(Protocol):
    """Receives the finished folders of one run. `name` is a folder's name in the output, such as `final`."""

    def has(self, name: str, step: int) -> bool:
        """Returns whether this step's folder has been pushed completely, so that a restart need not make it again."""

    def push_shard(self, shard: Path, name: str, step: int) -> RangeFile:
        """Pushes one file of a folder ahead of the others, and may take it off the disk. Returns the pushed file."""

    def discard(self, name: str, step: int) -> None:
        """Deletes the shards of a folder that will not be completed."""

    def push(self, source: Path, name: str, step: int) -> str:
        """Pushes a local folder, and returns its URI.

        Readers must not take the folder for complete before all of it is there. A failed push may be repeated.
        """


class OutputDestination:
    """The job's `output.uri` as a `Destination`. A folder is complete once its manifest.json is written."""

    def __init__(self, output: Output, spec: Spec, provenance: Provenance, guard: Guard) -> None:
        self._output = output
        self._spec = spec
        self._provenance = provenance
        self._guard = guard
        # The formats' folders that have been emptied for a push, so that its retry keeps what is already uploaded.
        self._emptied: set[tuple[str, int]] = set()
        self._shards: defaultdict[tuple[str, int], Files] = defaultdict(dict)

    def has(self, name: str, step: int) -> bool:
        options = format_folders.options_of(name, self._spec)
        return format_folders.is_published(self._output, name, step, self._provenance, options)

    def _make_room(self, name: str, step: int) -> None:
        if name in all_formats() and (name, step) not in self._emptied:
            format_folders.refuse_if_in_use(self._output, name, self._spec)
            self._output.empty(name, self._guard)
            self._output.abort_uploads(self._guard)
            self._emptied.add((name, step))

    def push_shard(self, shard: Path, name: str, step: int) -> RangeFile:
        self._make_room(name, step)
        with TemporaryDirectory(dir=shard.parent.parent) as alone:
            shard.rename(Path(alone, shard.name))
            self._shards[name, step] |= self._output.upload_verified(Path(alone), name, self._guard)
        return self._output.store.files(name)[shard.name]

    def discard(self, name: str, step: int) -> None:
        if self._shards.pop((name, step), None):
            self._output.delete(name, self._guard)

    def push(self, source: Path, name: str, step: int) -> str:
        self._make_room(name, step)
        files = self._shards[name, step] | self._output.upload_verified(source, name, self._guard)
        options = format_folders.options_of(name, self._spec)
        manifest = Manifest(step=step, files=files, provenance=self._provenance, options=options)
        self._output.commit(name, manifest, self._guard)
        self._emptied.discard((name, step))
        del self._shards[name, step]
        return self._output.store.uri(name)
