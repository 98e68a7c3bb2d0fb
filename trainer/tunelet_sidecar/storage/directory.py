"""The `Store` for a directory, on this machine or on a volume that several nodes share."""

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from tunelet_api.reasons import JobError, Reason
from tunelet_sidecar.storage.remote import RemoteFile
from tunelet_sidecar.storage.store import Versioned, sha256_of, temporary_name
from tunelet_sidecar.storage.transfer import NO_HOOKS, FileChangedError, UploadHooks, read_parts

_REASONS: dict[int | None, Reason] = {
    **dict.fromkeys((errno.EACCES, errno.EEXIST, errno.ENOTDIR, errno.EPERM, errno.EROFS), Reason.STORAGE_DENIED),
    **dict.fromkeys((errno.EDQUOT, errno.EFBIG, errno.ENOSPC), Reason.STORAGE_FULL),
    **dict.fromkeys((errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTSUP, errno.EXDEV), Reason.STORAGE_REFUSED),
}


def _create(temporary: Path, path: Path) -> bool:
    """Gives a temporary file its name, unless that exists. Returns whether it did.

    It uses a hard link, which is atomic across nodes on NFS too. A lock on a directory holds on one node only.
    """
    try:
        path.hardlink_to(temporary)
    except FileExistsError:
        return False
    except OSError:  # This file system has no hard links.
        if path.exists():
            return False
        temporary.replace(path)
    return True


def _raise_unless_missing(error: OSError) -> None:
    """Keeps `os.walk` from listing a failing volume as an empty one."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _version(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


class DirectoryStore:
    """Implements `Store` on a file system. `name` is the URI that messages show, by default the resolved path."""

    def __init__(self, root: Path, name: str | None = None) -> None:
        self._root = root.resolve()
        self._name = (name or str(self._root)).rstrip("/")

    def uri(self, key: str = "") -> str:
        return f"{self._name}/{key}" if key else self._name

    @contextmanager
    def _access(self, action: str, key: str) -> Iterator[Path]:
        """Yields the key's path, and translates an `OSError` into a `JobError`."""
        try:
            yield self._root / key
        except OSError as error:
            reason = _REASONS.get(error.errno, Reason.STORAGE_UNAVAILABLE)
            if reason == Reason.STORAGE_FULL and action == "read":  # The full disk is the download's target.
                raise
            raise JobError(reason, f"Cannot {action} {self.uri(key)}: {error.strerror}") from None

    def _list(self, folder: str) -> dict[str, os.stat_result]:
        listing = {}
        with self._access("list", folder) as root:
            for parent, _, names in os.walk(root, onerror=_raise_unless_missing):
                for path in (Path(parent, name) for name in names):
                    with suppress(FileNotFoundError):
                        status = path.stat() if path.exists() else path.lstat()  # A dangling symlink counts too.
                        listing[path.relative_to(root).as_posix()] = status
        return listing

    def sizes(self, folder: str) -> dict[str, int]:
        return {name: status.st_size for name, status in self._list(folder).items()}

    def files(self, folder: str) -> dict[str, RemoteFile]:
        files = {}
        for name, status in self._list(folder).items():
            key = f"{folder}/{name}".lstrip("/")
            version = _version(status)
            files[name] = RemoteFile(self.uri(key), status.st_size, version, partial(self._fetch, key, version))
        return files

    def _fetch(self, key: str, version: str, start: int, length: int) -> bytes:
        with self._access("read", key) as path, suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(start)
            content = file.read(length)
            if _version(os.fstat(file.fileno())) == version:
                return content
        raise FileChangedError(self.uri(key))

    def read(self, key: str) -> Versioned | None:
        with self._access("read", key) as path, suppress(FileNotFoundError):
            content = path.read_bytes()
            return Versioned(content, hashlib.sha256(content).hexdigest())
        return None

    def read_range(self, key: str, start: int, length: int) -> bytes | None:
        with self._access("read", key) as path, suppress(FileNotFoundError), path.open("rb") as file:
            remaining = os.fstat(file.fileno()).st_size - start
            file.seek(start)
            return file.read(max(0, min(length, remaining)))  # `read` allocates all that it is asked for.
        return None

    def sha256(self, key: str) -> str | None:
        with self._access("read", key) as path, suppress(FileNotFoundError):
            return sha256_of(path)
        return None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = os.open(self._root, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)

    def _put(self, parts: Iterable[bytes], key: str, move: Callable[[Path, Path], object]) -> bool:
        """Writes a temporary file, lets `move` rename it under the lock, and returns whether that did.

        The temporary file is outside the key's folder, so that a folder never holds more than its manifest lists.
        """
        with self._access("write", key) as path:
            self._root.mkdir(parents=True, exist_ok=True)
            temporary = self._root / temporary_name(key.partition("/")[0])
            try:
                with temporary.open("wb") as file:
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
                with self._locked():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    return bool(move(temporary, path))
            finally:
                temporary.unlink(missing_ok=True)

    def write(self, key: str, content: bytes) -> None:
        self._put([content], key, Path.replace)

    def swap(self, key: str, content: bytes, version: str | None) -> bool:
        def replace_if_unchanged(temporary: Path, path: Path) -> bool:
            current = self.read(key)
            if current is None or current.version != version:
                return False
            temporary.replace(path)
            return True

        return self._put([content], key, replace_if_unchanged if version else _create)

    def upload(self, source: Path, key: str, hooks: UploadHooks = NO_HOOKS) -> bool:
        return self._put(read_parts(source, hooks), key, _create)

    def notices(self) -> list[str]:
        return []

    def in_place(self, folder: str) -> Path:
        return self._root / folder

    def download(self, key: str, target: Path) -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._access("read", key) as path, suppress(FileNotFoundError):
            shutil.copyfile(path, target)
            return True
        return False

    def delete(self, key: str) -> None:
        with self._access("delete", key) as path:
            path.unlink(missing_ok=True)
        with suppress(OSError), self._locked():  # As in a bucket, a folder disappears with its last file.
            for folder in Path(key).parents[:-1]:
                (self._root / folder).rmdir()

    def abort_uploads(self, folders: tuple[str, ...]) -> None:
        with self._access("clean", "") as root:
            for folder in folders:
                for temporary in root.glob(temporary_name(folder, "*")):
                    temporary.unlink(missing_ok=True)
