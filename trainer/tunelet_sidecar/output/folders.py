"""Writes and deletes the folders under `output.uri`. A folder's manifest.json is written last and deleted first.

No upload replaces a file. So a pod that loses the output lock in mid-upload, or while it is frozen, cannot undo its
successor's work: it would have to delete that file first, and it calls `guard` before every deletion.

Only files that a folder manifest or an intent lists are ever deleted.
"""

import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Storage
from tunelet_api.stored import (
    CHECKPOINTS,
    EXPORTS,
    FINAL,
    MANIFEST,
    PREPARED,
    PREVIOUS,
    REJECTED,
    SCORES,
    Files,
    Manifest,
    Provenance,
    StoredFile,
)
from tunelet_sidecar.export.format import all_formats
from tunelet_sidecar.output.checksums import Checksums
from tunelet_sidecar.output.intents import IntentLog
from tunelet_sidecar.output.reader import OutputReader
from tunelet_sidecar.output.records import describe_file, encode, local_sizes, sizes_of
from tunelet_sidecar.storage import for_each, open_store, split_folder
from tunelet_sidecar.storage.store import Store
from tunelet_sidecar.storage.transfer import UploadHooks

Guard = Callable[[], None]
"""Raises `JobError` unless this gang still holds the output lock."""


def foreign_file_error(uri: str) -> JobError:
    """Returns the error for a file that no job wrote, at a name that this job needs."""
    return JobError(Reason.OUTPUT_IN_USE, f"{uri} is in the way, and no job wrote it; move it away")


class Output(OutputReader):
    """Read and write access to an output. Every operation can be repeated after a crash at any point.

    `abandon` is polled during uploads. Once it is true, they raise `AbandonedError`.
    """

    def __init__(self, store: Store, abandon: Callable[[], bool] = lambda: False) -> None:
        super().__init__(store)
        self.intents = IntentLog(store)
        self._abandon = abandon

    def prove_writable(self) -> None:
        """Writes and deletes an empty file, so that missing permissions fail the job before it trains."""
        probe = f".write-test-{uuid.uuid4().hex[:8]}"
        self.store.write(probe, b"")
        self.store.delete(probe)

    def owned(self, folder: str, if_changed: bool = True) -> set[str]:
        """Returns the folder's files that Tunelet wrote: those that a folder manifest or an intent lists at their size.

        With `if_changed`, a file that the folder manifest lists counts even if its size has changed.
        """
        # Read in the order in which another pod's upload makes them stale.
        sizes = self.store.sizes(folder)
        intents = self.intents.read(folder)
        manifest = self.manifest(folder)
        if manifest is None and MANIFEST in sizes:  # Another thread or pod may just have replaced it with an intent.
            intents |= self.intents.read(folder)

        listings = [intent.sizes for intent in intents.values()]
        if manifest:
            listings.append(sizes_of(manifest.files))
        names = {name for name, size in sizes.items() if any(listing.get(name) == size for listing in listings)}
        if manifest:
            names |= sizes.keys() & {MANIFEST}
            if if_changed:
                names |= sizes.keys() & manifest.files.keys()
        return names

    def _refuse_foreign(self, folder: str, names: set[str], guard: Guard) -> None:
        """Raises `JobError` if one of `names` is a file that Tunelet did not write."""
        if not names:
            return
        foreign = names - self.owned(folder)
        if foreign:  # Another pod may have deleted them in the meantime.
            foreign &= self.store.sizes(folder).keys()
        if foreign:
            guard()
            raise foreign_file_error(self.store.uri(f"{folder}/{min(foreign)}"))

    def _uncommit(self, folder: str, names: set[str], guard: Guard) -> None:
        """Deletes the folder manifest, if it is among `names`, after listing those files in an intent instead."""
        if MANIFEST not in names:
            return
        guard()
        sizes = self.store.sizes(folder)
        self.intents.record(folder, {name: sizes[name] for name in sorted(names & sizes.keys())})
        guard()
        self.store.delete(f"{folder}/{MANIFEST}")

    def upload(self, source: Path, folder: str, guard: Guard = lambda: None) -> Files:
        """Uploads a local folder's files without committing them, and returns their sizes and checksums.

        Each file is hashed while it is sent. Files that an interrupted upload has already stored are skipped.
        """
        guard()
        sizes = local_sizes(source)
        present = self.store.sizes(folder)
        self._refuse_foreign(folder, present.keys() & {MANIFEST, *sizes}, guard)
        self.intents.record(folder, sizes)
        hooks = UploadHooks(abandon=self._abandon)

        def upload_file(name: str) -> StoredFile:
            key = f"{folder}/{name}"
            if name in present:
                file = describe_file(source / name, hooks)
            else:
                checksums = Checksums(name, sizes[name])
                is_stored = self.store.upload(source / name, key, UploadHooks(checksums.update, self._abandon))
                file = checksums.result()
                if is_stored:
                    return file
            if self.store.sha256(key) == file.sha256:
                return file
            self._refuse_foreign(folder, {name}, guard)
            self._uncommit(folder, self.owned(folder), guard)
            guard()
            self.store.delete(key)
            if not self.store.upload(source / name, key, hooks):
                raise JobError(Reason.STORAGE_UNAVAILABLE, f"Another process is writing {self.store.uri(key)}")
            return file

        return for_each(upload_file, sizes)

    def commit(self, folder: str, manifest: Manifest, guard: Guard = lambda: None) -> None:
        """Makes an uploaded folder complete by writing its folder manifest."""
        key = f"{folder}/{MANIFEST}"
        previous = self.store.read(key)  # Before the guard, so that a successor's manifest.json is never replaced.
        guard()
        if previous:
            self._refuse_foreign(folder, {MANIFEST}, guard)
        if self.altered(folder, manifest.files):
            raise JobError(Reason.STORAGE_UNAVAILABLE, f"{self.store.uri(folder)} lacks files that were sent to it")
        written = self.store.swap(key, encode(manifest), previous.version if previous else None)
        if not written and self.manifest(folder) != manifest:  # Another pod of this gang may have committed first.
            raise JobError(Reason.STORAGE_UNAVAILABLE, f"Another process is writing {self.store.uri(key)}")
        self.intents.delete_fulfilled(folder, sizes_of(manifest.files))

    def upload_verified(self, source: Path, folder: str, guard: Guard) -> Files:
        """Uploads a local folder's files, and reads each back to verify its checksum."""
        files = self.upload(source, folder, guard)
        corrupted = self.mismatched(folder, files)
        if corrupted:
            raise JobError(Reason.STORAGE_UNAVAILABLE, f"{self.store.uri(folder)}/{corrupted[0]} is not what was sent")
        return files

    def publish(self, source: Path, folder: str, step: int, provenance: Provenance, guard: Guard) -> None:
        """Uploads and verifies a local folder, and then commits it."""
        files = self.upload_verified(source, folder, guard)
        self.commit(folder, Manifest(step=step, files=files, provenance=provenance), guard)

    def abort_uploads(self, guard: Guard = lambda: None) -> None:
        """Frees the space of the incomplete uploads that killed pods have left."""
        guard()
        self.store.abort_uploads((CHECKPOINTS, EXPORTS, FINAL, PREPARED, PREVIOUS, REJECTED, SCORES, *all_formats()))

    def _delete_keys(self, keys: Iterable[str], guard: Guard) -> None:
        for key in keys:
            guard()
            self.store.delete(key)

    def empty(self, folder: str, guard: Guard, if_changed: bool = True) -> None:
        """Deletes the folder's files that Tunelet wrote, as `owned` finds them.

        The intents of uploads are kept, because a replaced pod's files may still arrive.
        """
        names = self.owned(folder, if_changed)
        self._uncommit(folder, names, guard)
        self._delete_keys((f"{folder}/{name}" for name in sorted(names - {MANIFEST})), guard)
        deletion_intents = [key for key, intent in self.intents.read(folder).items() if MANIFEST in intent.sizes]
        self._delete_keys(deletion_intents, guard)

    def delete(self, folder: str, guard: Guard = lambda: None, if_changed: bool = True) -> None:
        """Empties a folder that the job will not write again, and deletes its intents too."""
        self.empty(folder, guard, if_changed)
        self._delete_keys(self.intents.read(folder), guard)

    def delete_leftovers(self, guard: Guard) -> None:
        """Deletes all intents, and those of their files that no folder manifest lists."""
        for folder in self.intents.folders():
            manifest = self.manifest(folder)
            if manifest is None and self.store.read(f"{folder}/{MANIFEST}") is not None:
                continue  # Its manifest.json is damaged, so which files were committed is unknown.
            leftovers = self.owned(folder) - {MANIFEST}
            if manifest:
                leftovers -= manifest.files.keys()
            keys = [f"{folder}/{name}" for name in leftovers]
            self._delete_keys([*keys, *self.intents.read(folder)], guard)


def open_folder(uri: str, storage: Storage) -> tuple[Output, str]:
    """Opens the parent of a folder that a user names, and returns it with the folder's name."""
    parent, name = split_folder(uri)
    return Output(open_store(parent, storage)), name
