"""Builds, encodes and decodes the JSON records of an output, such as folder manifests and the output lock."""

from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from tunelet_api.reasons import JobError, Reason
from tunelet_api.schema import Record
from tunelet_api.stored import FORMAT_VERSION, Files, StoredFile
from tunelet_sidecar.output.checksums import Checksums
from tunelet_sidecar.storage.store import sha256_of
from tunelet_sidecar.storage.transfer import NO_HOOKS, UploadHooks, read_parts

R = TypeVar("R", bound=Record)


class _Header(Record):
    format_version: int = FORMAT_VERSION


def encode(record: Record) -> bytes:
    """Returns the bytes that a record is stored as."""
    return (record.model_dump_json(exclude_none=True, indent=2) + "\n").encode()


def decode(content: bytes, record_type: type[R], uri: str) -> R | None:
    """Parses a stored record. Returns None for a file that is damaged or another program's.

    Raises `JobError` if a newer release wrote it in a version that this one cannot read.
    """
    try:
        version = _Header.model_validate_json(content).format_version
        if version > FORMAT_VERSION:
            raise JobError(
                Reason.OUTPUT_TOO_NEW, f"{uri} has format {version}, and this release reads {FORMAT_VERSION}"
            )
        return record_type.model_validate_json(content)
    except ValidationError:
        return None


def describe_file(path: Path, hooks: UploadHooks = NO_HOOKS) -> StoredFile:
    """Returns a local file's size and checksums."""
    if hooks is NO_HOOKS and path.suffix != ".distcp":  # It needs no parts, each of which would be allocated anew.
        return StoredFile(size=path.stat().st_size, sha256=sha256_of(path))
    checksums = Checksums(path.name, path.stat().st_size)
    for part in read_parts(path, hooks):
        checksums.update(part)
    return checksums.result()


def local_sizes(folder: Path) -> dict[str, int]:
    """Returns the size of every file below a local folder, by its path within the folder."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}


def describe(folder: Path) -> Files:
    """Returns the size and checksums of every file below a local folder, as a folder manifest lists them."""
    return {name: describe_file(folder / name) for name in local_sizes(folder)}


def sizes_of(files: Files) -> dict[str, int]:
    """Returns each file's size by its name, for comparison with a store's listing."""
    return {name: file.size for name, file in files.items()}
