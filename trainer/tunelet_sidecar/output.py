"""The folders under `output.uri`. Each is made whole by its manifest, written last and deleted first."""

import hashlib
import uuid
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Artifact, StoredCheckpoint
from tunelet_api.schema import Record
from tunelet_api.stored import (
    CHECKPOINTS,
    FINAL,
    FORMAT_VERSION,
    MANIFEST,
    Files,
    Manifest,
    StoredFile,
    step_folder,
    step_of,
)
from tunelet_sidecar.inputs import sha256_of
from tunelet_sidecar.storage.store import Store

R = TypeVar("R", bound=Record)


class _Header(Record):
    format_version: int = FORMAT_VERSION


def encode(record: Record) -> bytes:
    return (record.model_dump_json(exclude_none=True, indent=2) + "\n").encode()


def decode(content: bytes, kind: type[R], uri: str) -> R | None:
    """None for a file that is damaged, or some other program's."""
    try:
        if (version := _Header.model_validate_json(content).format_version) > FORMAT_VERSION:
            raise JobError(
                Reason.OUTPUT_TOO_NEW, f"{uri} has format {version}, and this release reads {FORMAT_VERSION}"
            )
        return kind.model_validate_json(content)
    except ValidationError:
        return None


def _describe(path: Path) -> StoredFile:
    return StoredFile(size=path.stat().st_size, sha256=sha256_of(path))


class Output:
    def __init__(self, store: Store) -> None:
        self.store = store

    def prove_writable(self) -> None:
        probe = f".write-test-{uuid.uuid4().hex[:8]}"
        self.store.write(probe, b"")
        self.store.delete(probe)

    def read(self, key: str, kind: type[R]) -> R | None:
        found = self.store.read(key)
        return decode(found.content, kind, self.store.uri(key)) if found else None

    def manifest(self, folder: str) -> Manifest | None:
        return self.read(f"{folder}/{MANIFEST}", Manifest)

    def steps(self, kind: str) -> dict[int, bool]:
        """The steps that have a folder, in order, and whether it has its manifest."""
        found: dict[int, bool] = {}
        for key in self.store.sizes(kind):
            folder, _, name = key.partition("/")
            if name and (step := step_of(folder)) is not None:
                found[step] = found.get(step, False) or name == MANIFEST
        return dict(sorted(found.items()))

    def complete_steps(self, kind: str) -> list[int]:
        return [step for step, complete in self.steps(kind).items() if complete]

    def checkpoint(self, step: int) -> StoredCheckpoint:
        return StoredCheckpoint(step=step, uri=self.store.uri(step_folder(CHECKPOINTS, step)))

    def artifact(self) -> Artifact | None:
        found = self.store.read(f"{FINAL}/{MANIFEST}")
        digest = found and hashlib.sha256(found.content).hexdigest()
        return Artifact(uri=self.store.uri(FINAL), digest=f"sha256:{digest}") if found else None

    def upload(self, source: Path, folder: str) -> Files:
        files = {}
        for path in sorted(filter(Path.is_file, source.rglob("*"))):
            name = path.relative_to(source).as_posix()
            files[name] = _describe(path)
            self.store.upload(path, f"{folder}/{name}")
        return files

    def altered(self, folder: str, files: Files) -> list[str]:
        """The files that are absent, or of another size."""
        sizes = self.store.sizes(folder)
        return [name for name, file in files.items() if sizes.get(name) != file.size]

    def commit(self, folder: str, manifest: Manifest) -> None:
        if self.altered(folder, manifest.files):
            raise JobError(Reason.STORAGE_UNAVAILABLE, f"{self.store.uri(folder)} lacks files that were sent to it")
        self.store.write(f"{folder}/{MANIFEST}", encode(manifest))

    def download(self, folder: str, target: Path) -> Manifest:
        """Every file, checked against the manifest."""
        manifest = self.manifest(folder)
        if manifest is None:
            raise JobError(Reason.CHECKPOINT_INVALID, f"{self.store.uri(folder)} has no readable {MANIFEST}")
        for name, expected in manifest.files.items():
            if not self.store.download(f"{folder}/{name}", target / name) or _describe(target / name) != expected:
                uri = self.store.uri(f"{folder}/{name}")
                raise JobError(Reason.CHECKPOINT_INVALID, f"{uri} is missing or does not match its checksum")
        return manifest

    def delete(self, folder: str) -> None:
        for name in sorted(self.store.sizes(folder), key=lambda name: name != MANIFEST):
            self.store.delete(f"{folder}/{name}")
