"""A complete folder of the output, as the source of a push. Its files are streamed, and never touch the disk."""

import hashlib
import io
from collections.abc import Callable, Iterator
from typing import Any

from tunelet_api.stored import MANIFEST, PREDICTIONS, Manifest, StoredFile
from tunelet_sidecar.output.checksums import mismatch_error
from tunelet_sidecar.output.reader import OutputReader, manifest_digest
from tunelet_sidecar.output.records import decode, encode


class StoredFolder:
    """The files that a folder manifest lists, and that manifest. `on_read` gets the size of each part that is read.

    predictions.jsonl is left out of both, because it quotes the user's data.
    """

    def __init__(self, output: OutputReader, name: str, on_read: Callable[[int], None] = lambda _size: None) -> None:
        self._on_read = on_read
        self._stored = output.store.files(name)
        self.uri = output.store.uri(name)
        stored = output.store.read(f"{name}/{MANIFEST}")
        manifest = decode(stored.content, Manifest, f"{self.uri}/{MANIFEST}") if stored else None
        if stored is None or manifest is None:
            raise mismatch_error(f"{self.uri}/{MANIFEST}")
        self.digest = manifest_digest(stored.content)
        self.step = manifest.step
        self.manifest_bytes = stored.content
        if manifest.files.pop(PREDICTIONS, None):
            self.manifest_bytes = encode(manifest)
        for file_name, file in manifest.files.items():
            if file_name not in self._stored or self._stored[file_name].size != file.size:
                raise mismatch_error(f"{self.uri}/{file_name}")
        itself = StoredFile(size=len(self.manifest_bytes), sha256=hashlib.sha256(self.manifest_bytes).hexdigest())
        self.files = dict(sorted((manifest.files | {MANIFEST: itself}).items()))

    def stream(self, name: str, start: int = 0) -> Iterator[bytes]:
        """Yields a file in parts. Read from its start, it raises `JobError` at the end if the checksum differs."""
        if name == MANIFEST:
            yield self.manifest_bytes[start:]
            return
        listed = self.files[name]
        checksum = hashlib.sha256()
        for part in self._stored[name].stream(start, listed.size - start):
            checksum.update(part)
            self._on_read(len(part))
            yield part
        if start == 0 and checksum.hexdigest() != listed.sha256:
            raise mismatch_error(f"{self.uri}/{name}")

    def open(self, name: str) -> io.BufferedReader:
        """Returns a file for a library that wants to seek in it."""
        return io.BufferedReader(_SeekableStream(self, name))


class _SeekableStream(io.RawIOBase):
    """Reads a stored file through one stream, which starts anew after a jump."""

    def __init__(self, folder: StoredFolder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._position = 0
        self._parts: Iterator[bytes] | None = None
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._folder.files[self._name].size}
        position = origins[whence] + offset
        if position != self._position:
            self._position = position
            self._parts = None
            self._unread = memoryview(b"")
        return position

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._parts = self._parts or self._folder.stream(self._name, self._position)
            self._unread = memoryview(next(self._parts, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:] if count < len(self._unread) else memoryview(b"")
        self._position += count
        return count
