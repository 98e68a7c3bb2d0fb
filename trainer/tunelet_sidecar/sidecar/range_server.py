"""Reads the job's model and its checkpoint for the trainer, which has no credentials.

It serves the files that `stage` chose and nothing else, and keeps nothing: the ranks read ahead themselves.
"""

import socketserver
import threading
from contextlib import suppress

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import CHECKPOINTS, step_folder
from tunelet_pod.mounts import MAX_READ_BYTES, MAX_REQUESTS, RangeFiles, mount
from tunelet_pod.process import log
from tunelet_pod.range_socket import Folder, Reply, Request, address_of, to_line
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output import lock
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.stage.model_files import remote_weights
from tunelet_sidecar.stage.resuming import fetch_checkpoint
from tunelet_sidecar.storage import open_store

_MAX_REQUEST_BYTES = 4096


class _Files:
    """The files that may be served. Each folder is listed when it is first asked for."""

    def __init__(self, work: WorkDir) -> None:
        self._work = work
        self._output = Output(open_store(work.job.spec.output.uri, work.job.spec.storage))
        self._listing = threading.Lock()
        self._listed: dict[Folder, RangeFiles] = {}

    def of(self, folder: Folder) -> RangeFiles:
        with self._listing:
            if folder not in self._listed:
                listings = {"model": self._weights, "checkpoint": self._shards, "best": self._best}
                self._listed[folder] = listings[folder]()
            return self._listed[folder]

    def _weights(self) -> RangeFiles:
        if not self._work.reads_model_by_range():
            return {}
        provenance = self._work.staged.provenance
        return remote_weights(self._work.job.spec, provenance.model_revision, provenance.model_version)

    def _shards(self) -> RangeFiles:
        if not self._work.reads_checkpoint_by_range():
            return {}
        folder = step_folder(CHECKPOINTS, self._work.staged.resume_step)
        return self._output.open_verified(folder, self._output.required_manifest(folder))

    def _best(self) -> RangeFiles:
        step = self._work.awaited_best_step()
        if step is None:
            return {}
        folder = step_folder(CHECKPOINTS, step)
        shards = self._output.open_verified(folder, self._output.required_manifest(folder))
        return {name: file for name, file in shards.items() if "_adam_" not in name}

    def answer(self, request: Request) -> tuple[Reply, bytes]:
        try:
            return self._answer(request)
        except JobError as error:
            # No earlier checkpoint can stand in for the best.
            if error.reason != Reason.CHECKPOINT_INVALID or request.folder == "best":
                raise
            lock.report_damage(self._output, self._work.placement.gang)
            raise JobError(Reason.CHECKPOINT_SKIPPED, str(error)) from None

    def _answer(self, request: Request) -> tuple[Reply, bytes]:
        files = self.of(request.folder)
        if request.file is None:
            return Reply(sizes={name: file.size for name, file in files.items()}), b""
        file = files.get(request.file)
        end = request.start + request.length
        if not file or not 0 <= request.start <= end <= file.size or request.length > MAX_READ_BYTES:
            cause = (
                f"The sidecar does not serve bytes {request.start} to {end} of the {request.folder}'s {request.file}"
            )
            raise JobError(Reason.CRASHED, cause)
        return Reply(), file.read(request.start, request.length)


class _Handler(socketserver.StreamRequestHandler):
    server: "RangeServer"

    def handle(self) -> None:
        line = self.rfile.readline(_MAX_REQUEST_BYTES)
        with self.server.slots, suppress(ConnectionError):  # The rank may have ended.
            reply, content = self._respond(line)
            self.wfile.write(to_line(reply))
            self.wfile.write(content)

    def _respond(self, line: bytes) -> tuple[Reply, bytes]:
        try:
            return self.server.files.answer(Request.model_validate_json(line))
        except JobError as error:
            return Reply(reason=error.reason, cause=str(error)), b""
        except Exception as error:
            log.exception("The sidecar cannot answer a request for a range")
            return Reply(reason=Reason.CRASHED, cause=f"The sidecar raised {type(error).__name__}"), b""


class RangeServer(socketserver.ThreadingUnixStreamServer):
    """Serves from a daemon thread, until the process ends or the `with` block does."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, work: WorkDir) -> None:
        self.files = _Files(work)
        self.slots = threading.Semaphore(MAX_REQUESTS)
        """Bounds the memory of the answers."""
        work.ranges_socket.unlink(missing_ok=True)  # A restarted sidecar finds its own.
        with address_of(work.ranges_socket) as address:
            super().__init__(address, _Handler)
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


def fetch_best_checkpoint(work: WorkDir, output: Output) -> None:
    """Downloads all but the shards of the checkpoint that the trainer waits for, if it does and that is stored."""
    step = work.awaited_best_step()
    if step is None or work.has_best_checkpoint():
        return
    # Checkpoints are stored in order. Once the last is, a missing best one is an error.
    if not any(output.manifest(step_folder(CHECKPOINTS, stored)) for stored in (step, work.last_step())):
        return
    incomplete = work.best.with_suffix(".incomplete")
    fetch_checkpoint(output, step, incomplete)
    incomplete.rename(work.best)


def serve_ranges(work: WorkDir) -> None:
    """Starts the server if the trainer needs it, and mounts the model's weights for this process's exports."""
    if not (work.reads_model_by_range() or work.reads_checkpoint_by_range() or work.staged.needs_scores):
        return
    server = RangeServer(work)
    if work.reads_model_by_range():
        mount(work.staged.model_dir, lambda: server.files.of("model"))
