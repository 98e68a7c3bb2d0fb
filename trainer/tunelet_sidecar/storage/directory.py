"""A local directory as a store."""

import fcntl
import hashlib
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tunelet_api.reasons import JobError, Reason
from tunelet_sidecar.storage.store import Versioned


class DirectoryStore:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def uri(self, key: str = "") -> str:
        return str(self._root / key)

    @contextmanager
    def _doing(self, action: str, key: str) -> Iterator[Path]:
        try:
            yield self._root / key
        except OSError as error:
            denied = isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
            reason = Reason.STORAGE_DENIED if denied else Reason.STORAGE_UNAVAILABLE
            raise JobError(reason, f"Cannot {action} {self.uri(key)}: {error.strerror}") from None

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        with self._doing("list", folder) as root:
            for parent, _, names in os.walk(root):
                for path in (Path(parent, name) for name in names):
                    with suppress(FileNotFoundError):
                        found[path.relative_to(root).as_posix()] = path.stat().st_size
        return found

    def read(self, key: str) -> Versioned | None:
        with self._doing("read", key) as path, suppress(FileNotFoundError):
            content = path.read_bytes()
            return Versioned(content, hashlib.sha256(content).hexdigest())
        return None

    def _put(self, source: BinaryIO, key: str) -> None:
        with self._doing("write", key) as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{uuid.uuid4().hex}.part")
            try:
                with draft.open("wb") as file:
                    shutil.copyfileobj(source, file)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def write(self, key: str, content: bytes) -> None:
        self._put(io.BytesIO(content), key)

    def swap(self, key: str, content: bytes, version: str | None) -> bool:
        with self._doing("claim", key):
            lock = os.open(self._root, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                current = self.read(key)
                if (current and current.version) != version:
                    return False
                self.write(key, content)
                return True
            finally:
                os.close(lock)

    def upload(self, source: Path, key: str) -> None:
        with source.open("rb") as file:
            self._put(file, key)

    def download(self, key: str, target: Path) -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._doing("read", key) as path, suppress(FileNotFoundError):
            shutil.copyfile(path, target)
            return True
        return False

    def delete(self, key: str) -> None:
        with self._doing("delete", key) as path:
            path.unlink(missing_ok=True)
        with suppress(OSError):  # As in a bucket, a folder goes with its last file.
            for folder in Path(key).parents[:-1]:
                (self._root / folder).rmdir()
