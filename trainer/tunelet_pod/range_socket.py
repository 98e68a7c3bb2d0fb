"""How the trainer, which has no credentials, has the sidecar read for it, over a Unix socket in the work directory.

A connection carries a `Request` and a `Reply`, each a line of JSON, and then the bytes that were asked for.
"""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from tunelet_api.reasons import JobError, Reason
from tunelet_api.schema import Record
from tunelet_pod.mounts import RangeFiles, mount
from tunelet_pod.workdir import WorkDir

Folder = Literal["model", "checkpoint", "best"]

_MAX_ADDRESS_BYTES = 103
# The kubelet's longest pause before it restarts a container is five minutes.
_SIDECAR_SECONDS = 360


class Request(Record):
    folder: Folder
    file: str | None = None
    """Without one, the folder is listed."""
    start: int = 0
    length: int = 0


class Reply(Record):
    sizes: dict[str, int] = {}
    reason: Reason | None = None
    """Why the request failed, if it did."""
    cause: str = ""


def to_line(message: Request | Reply) -> bytes:
    return message.model_dump_json().encode() + b"\n"


@contextmanager
def address_of(path: Path) -> Iterator[str]:
    """Yields an address for the socket at `path`, which may be longer than an address can be."""
    if len(bytes(path)) <= _MAX_ADDRESS_BYTES:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _receive(connection: socket.socket, length: int) -> bytes:
    """Returns the next `length` bytes. Unless a signal arrives that is one system call, which does not hold the GIL."""
    parts = []
    while length:
        parts.append(connection.recv(length, socket.MSG_WAITALL))
        if not parts[-1]:
            raise ConnectionResetError
        length -= len(parts[-1])
    return b"".join(parts)


def _ask_once(path: Path, request: Request) -> tuple[Reply, bytes]:
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb", buffering=0) as answer:
        with address_of(path) as address:
            connection.connect(address)
        connection.sendall(to_line(request))
        line = answer.readline()
        if not line.endswith(b"\n"):
            raise ConnectionResetError
        reply = Reply.model_validate_json(line)
        if reply.reason:
            raise JobError(reply.reason, reply.cause)
        return reply, _receive(connection, request.length)


def ask(path: Path, request: Request) -> tuple[Reply, bytes]:
    """Sends a request, and waits for a sidecar that has not started yet or is restarting."""
    deadline = time.monotonic() + _SIDECAR_SECONDS
    while True:
        try:
            return _ask_once(path, request)
        except (ConnectionError, FileNotFoundError):
            if time.monotonic() > deadline:
                raise JobError(Reason.CRASHED, f"The sidecar has not answered for {_SIDECAR_SECONDS} s") from None
            time.sleep(0.1)


@dataclass(frozen=True)
class _ServedFile:
    socket_path: Path
    folder: Folder
    name: str
    size: int

    def read(self, start: int, length: int) -> bytes:
        return ask(self.socket_path, Request(folder=self.folder, file=self.name, start=start, length=length))[1]


def _served_files(work: WorkDir, folder: Folder) -> RangeFiles:
    listing, _ = ask(work.ranges_socket, Request(folder=folder))
    return {name: _ServedFile(work.ranges_socket, folder, name, size) for name, size in listing.sizes.items()}


def mount_from_sidecar(work: WorkDir) -> None:
    """Mounts the model's weights and the checkpoint's shards, unless they are on disk."""
    if work.reads_model_by_range():
        mount(work.staged.model_dir, partial(_served_files, work, "model"))
    if work.reads_checkpoint_by_range():
        mount(work.resume, partial(_served_files, work, "checkpoint"))


def mount_best_from_sidecar(work: WorkDir) -> None:
    """Mounts the shards of the best step's checkpoint. Requires `work.has_best_checkpoint()`."""
    mount(work.best, partial(_served_files, work, "best"))
