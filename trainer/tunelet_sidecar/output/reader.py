"""Lists, verifies and downloads the folders under `output.uri`. A folder is complete once it has its manifest.json."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Artifact, StoredCheckpoint
from tunelet_api.stored import CHECKPOINTS, FINAL, MANIFEST, Files, Manifest, step_folder, step_of
from tunelet_sidecar.output.checksums import mismatch_error, verifying
from tunelet_sidecar.output.records import R, decode
from tunelet_sidecar.storage import for_each
from tunelet_sidecar.storage.remote import RemoteFile
from tunelet_sidecar.storage.store import Store, sha256_of


def manifest_digest(content: bytes) -> str:
    """Returns the digest of a stored folder manifest, as `status.artifact` shows it."""
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class OutputReader:
    """Read access to an output. Keys and folders are relative to its URI."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def read(self, key: str, record_type: type[R]) -> R | None:
        """Returns the record at `key`, or None if it is missing or damaged."""
        stored = self.store.read(key)
        if stored is None:
            return None
        return decode(stored.content, record_type, self.store.uri(key))

    def manifest(self, folder: str) -> Manifest | None:
        """Returns the folder manifest, or None if it is missing or damaged."""
        return self.read(f"{folder}/{MANIFEST}", Manifest)

    def required_manifest(self, folder: str) -> Manifest:
        """Returns the folder manifest, and raises `JobError` if it is missing or damaged."""
        manifest = self.manifest(folder)
        if manifest is None:
            raise JobError(Reason.CHECKPOINT_INVALID, f"{self.store.uri(folder)} has no readable {MANIFEST}")
        return manifest

    def steps(self, parent: str) -> dict[int, bool]:
        """Returns the steps that have a folder in `parent`, in order, and whether each folder is complete."""
        is_complete: dict[int, bool] = {}
        for key in self.store.sizes(parent):
            folder, _, name = key.partition("/")
            step = step_of(folder)
            if name and step is not None:
                is_complete[step] = is_complete.get(step, False) or name == MANIFEST
        return dict(sorted(is_complete.items()))

    def complete_steps(self, parent: str) -> list[int]:
        """Returns the steps that have a complete folder in `parent`, in order."""
        return [step for step, is_complete in self.steps(parent).items() if is_complete]

    def checkpoint(self, step: int) -> StoredCheckpoint:
        """Returns `status.checkpoint` for this step."""
        return StoredCheckpoint(step=step, uri=self.store.uri(step_folder(CHECKPOINTS, step)))

    def artifact(self) -> Artifact | None:
        """Returns `status.artifact` once `final/` is complete. It is published after every output format."""
        stored = self.store.read(f"{FINAL}/{MANIFEST}")
        if stored is None:
            return None
        uri = self.store.uri(FINAL)
        manifest = decode(stored.content, Manifest, f"{uri}/{MANIFEST}")
        return Artifact(uri=uri, digest=manifest_digest(stored.content), step=manifest.step if manifest else None)

    def altered(self, folder: str, files: Files) -> list[str]:
        """Returns those of `files` that are missing from the folder or have another size. It only lists the folder."""
        sizes = self.store.sizes(folder)
        return [name for name, file in files.items() if sizes.get(name) != file.size]

    def mismatched(self, folder: str, files: Files) -> list[str]:
        """Returns those of `files` whose stored bytes have another checksum. It reads every file whole."""
        checksums = for_each(lambda name: self.store.sha256(f"{folder}/{name}"), files)
        return [name for name, file in files.items() if checksums[name] != file.sha256]

    def fetch(self, folder: str, manifest: Manifest, names: Iterable[str], target: Path) -> None:
        """Downloads the named files to `target`, and verifies them against the folder manifest.

        If `target` is the stored folder itself, the files are only verified.
        """

        def fetch_file(name: str) -> None:
            key = f"{folder}/{name}"
            path = target / name
            is_in_place = target == self.store.in_place(folder)
            exists = path.is_file() if is_in_place else self.store.download(key, path)
            listed = manifest.files.get(name)
            if not exists or not listed or sha256_of(path) != listed.sha256:
                raise mismatch_error(self.store.uri(key))

        for_each(fetch_file, names)

    def open_verified(self, folder: str, manifest: Manifest) -> dict[str, RemoteFile]:
        """Returns those files of a folder whose ranges can be verified. Reading a damaged one raises `JobError`."""
        stored = self.store.files(folder)
        files = {}
        for name, listed in manifest.files.items():
            if not listed.chunk_size or listed.chunk_crc32 is None:
                continue
            if name not in stored or stored[name].size != listed.size:
                raise mismatch_error(self.store.uri(f"{folder}/{name}"))
            files[name] = verifying(stored[name], listed.chunk_size, listed.chunk_crc32)
        return files

    def download(self, folder: str, target: Path) -> Manifest:
        """Downloads and verifies all files of a complete folder, and returns its folder manifest."""
        manifest = self.required_manifest(folder)
        self.fetch(folder, manifest, manifest.files, target)
        return manifest
