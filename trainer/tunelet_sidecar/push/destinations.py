"""Checks the items of `output.publish` in `stage`, and pushes to them in the export pod."""

import threading
import time
from typing import Protocol

from tunelet_api.placement import Placement
from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Export, Published
from tunelet_api.spec import Publish, Spec
from tunelet_api.stored import SMALL_EXPORT
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output.folders import Guard, Output
from tunelet_sidecar.push.folder import StoredFolder
from tunelet_sidecar.sidecar.reporter import StorageReporter

_REPORT_SECONDS = 2


class Target(Protocol):
    """A repository in a registry or on the Hub."""

    def check(self) -> list[str]:
        """Raises `JobError` unless a push would be let in. Returns notices."""

    def push(self, folder: StoredFolder, guard: Guard) -> str:
        """Pushes what the repository lacks of the folder, and returns the digest. Readers see all of it or none."""


def open_target(publish: Publish, spec: Spec, placement: Placement) -> Target:
    """Returns a destination with its credentials as they are now. The clients are imported only if they are used."""
    secret = None
    if publish.secret_name and placement.publish_secrets:
        secret = placement.publish_secrets / publish.secret_name / publish.secret_key
        if not secret.is_file():
            raise JobError(Reason.PUBLISH_DENIED, f"The Secret {publish.secret_name} has no key {publish.secret_key}")
    if publish.is_oci:
        from tunelet_sidecar.push.image import ImageTarget

        return ImageTarget(publish, secret, spec.storage)
    from tunelet_sidecar.push.hub import HubTarget

    return HubTarget(publish, secret)


def _checked(target: Target) -> list[str]:
    notices = target.check()
    for notice in notices:
        log.warning("%s", notice)
    return notices


def check_destinations(spec: Spec, placement: Placement) -> list[str]:
    """Raises `JobError` unless the job may push to every destination. Returns notices, which it has logged."""
    notices = []
    for publish in spec.output.publish or ():
        notices += _checked(open_target(publish, spec, placement))
    return notices


class _Progress:
    """Shows a push in `status.export`, which also keeps the progress deadline from passing."""

    def __init__(self, reporter: StorageReporter, task: str) -> None:
        self._reporter = reporter
        self._export = Export.of(SMALL_EXPORT)
        self._export.task = task
        self._lock = threading.Lock()
        self._read_bytes = 0
        self._reported_at = 0.0

    def start(self, folder: StoredFolder) -> None:
        self._export.total_bytes = sum(file.size for file in folder.files.values())

    def on_read(self, size: int) -> None:
        """Counts a part. Each is read twice: for its checksum, and to be sent."""
        with self._lock:
            self._read_bytes += size
            if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
                self._reported_at = time.monotonic()
                self._export.done_bytes = min(self._read_bytes // 2, self._export.total_bytes or 0)
                self._reporter.update(export=self._export)


def push_all(work: WorkDir, output: Output, reporter: StorageReporter, guard: Guard) -> None:
    """Pushes each destination's folder from the output, and reports it as published."""
    spec = work.job.spec
    published = []
    for publish in spec.output.publish or ():
        target = open_target(publish, spec, work.placement)
        for notice in _checked(target):  # `stage` has not seen a destination that was added to a finished job.
            reporter.set_notice(notice)
        progress = _Progress(reporter, f"Pushing {publish.folder}/ to {publish.uri}")
        folder = StoredFolder(output, publish.folder, progress.on_read)
        progress.start(folder)
        digest = target.push(folder, guard)
        log.info("Published %s/ as %s@%s", publish.folder, publish.uri, digest)
        published.append(Published(uri=publish.uri, digest=digest))
        reporter.update(published=list(published))
