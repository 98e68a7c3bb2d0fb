"""Writes the sidecar's part of the pod's report, from several threads."""

import threading

from tunelet_api.gate import regression_notice
from tunelet_api.report import Failure, Report, shortened
from tunelet_api.scores import Scores
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir, read, write


class StorageReporter:
    """Keeps storage.json in the work directory up to date. `stage` has written its first version."""

    def __init__(self, work: WorkDir) -> None:
        self._file = work.storage_file
        self._lock = threading.RLock()
        self._task_errors: dict[str, Failure | None] = {}
        self._lag: Failure | None = None
        self._initial_notices = self._read().notices or []

    def _read(self) -> Report:
        return read(self._file, Report) or Report()

    def update(self, **fields: object) -> None:
        """Replaces these fields of the report."""
        with self._lock:
            write(self._file, self._read().model_copy(update=fields))

    def set_notice(self, notice: str) -> None:
        """Shows one notice ahead of those that the report had when the sidecar started."""
        self.update(notices=shortened(list(dict.fromkeys([notice, *self._initial_notices]))))

    def set_scores(self, scores: Scores) -> None:
        """Reports the result's scores, with a lasting notice if it is worse than its base."""
        with self._lock:
            notices = self._read().notices or []
            regression = regression_notice(scores)
            if regression and regression not in self._initial_notices:
                self._initial_notices.insert(0, regression)
                notices.insert(0, regression)
            self.update(scores=scores or None, notices=shortened(notices) or None)

    def set_error(self, task: str, failure: Failure | None) -> None:
        """Records the error that a task is retrying, or None once it has succeeded."""
        with self._lock:
            if self._task_errors.get(task) != failure:
                self._task_errors[task] = failure
                self._show_trouble()

    def set_lag(self, lag: Failure | None) -> None:
        """Records that uploads are falling behind, or None once they have caught up. An error takes precedence."""
        with self._lock:
            if self._lag == lag:
                return
            self._lag = lag
            if lag and not any(self._task_errors.values()):
                log.warning("%s", lag.message)
            self._show_trouble()

    def _show_trouble(self) -> None:
        errors = [error for error in self._task_errors.values() if error]
        trouble = errors[0] if errors else self._lag
        if trouble is None:
            log.info("The object store has recovered")
        self.update(storage_trouble=trouble)
