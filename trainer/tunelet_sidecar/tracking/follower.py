"""Tails `metrics.jsonl` and sends its new lines to one tracker.

The tracker itself is asked which steps it has, so no step is lost or sent twice when the sidecar restarts.
"""

import threading
import time
from importlib import import_module
from pathlib import Path

from tunelet_api.reasons import Reason
from tunelet_api.scores import Scores
from tunelet_api.stored import METRICS, StepMetrics, parse_metrics
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.tracking.redaction import redact
from tunelet_sidecar.tracking.tracker import Point, RunStatus, Tracker

POLL_SECONDS = 5.0
CLOSE_TRIES = 3
_MAX_BACKOFF_SECONDS = 300

# The trackers' libraries share protobuf, and threads that import one package at once may see it half initialized.
_import_lock = threading.Lock()


def _to_points(lines: list[StepMetrics], last_timestamp: float) -> list[Point]:
    """Converts lines to points. A line has no timestamp, so the steps' durations are counted back from the last."""
    points = []
    timestamp = last_timestamp
    for line in reversed(lines):
        values = {name: value for name, value in line.plain().items() if isinstance(value, int | float)}
        step = int(values.pop("step"))
        points.append(Point(step, timestamp, values))
        timestamp -= line.seconds
    return points[::-1]


class Follower:
    """Feeds one tracker, the `Client` of this package's module `name`. Its errors never fail the job."""

    def __init__(self, name: str, work: WorkDir, output: Output) -> None:
        self._name = name
        self._work = work
        self._output = output
        self._tracker: Tracker | None = None
        self._is_open = False
        self._has_warned = False
        self._file_offset = 0
        self._last_tracked_step = 0
        self._sent_scores: Scores | None = None

    def follow(self, closing: threading.Event) -> None:
        """Sends new lines until `closing` is set, with exponential backoff after errors, and then ends the run."""
        pause = 0.0
        backoff = 0.0
        while not closing.wait(pause):
            if self._sync(None) and self._tracker:
                backoff = 0
                pause = POLL_SECONDS * self._tracker.pause_factor
            else:
                backoff = min(backoff * 2 or POLL_SECONDS, _MAX_BACKOFF_SECONDS)
                pause = backoff
        self._end_run()

    def warn(self, cause: str) -> None:
        """Logs that metrics are not arriving, once for each outage."""
        if not self._has_warned:
            log.warning("Metrics are not reaching %s, which does not affect the job: %s", self._name, cause)
        self._has_warned = True

    def _end_run(self) -> None:
        failure = self._work.first_failure()
        if failure and failure.reason == Reason.OUTPUT_TAKEN_OVER:  # The run belongs to another gang.
            return
        if self._work.is_finished():
            status = RunStatus.FINISHED
        elif failure:
            status = RunStatus.FAILED
        else:
            status = RunStatus.STOPPED
        for tries in range(CLOSE_TRIES):
            time.sleep(tries / 2)
            if self._sync(status):
                return

    def _sync(self, final_status: RunStatus | None) -> bool:
        """Sends the new lines and, given a status, closes the run. Returns whether that succeeded."""
        try:
            tracker = self._open()
            scores = self._work.report().scores  # Read first, so that their step is among the lines.
            self._send_new_lines(tracker)
            self._send_scores(tracker, scores)
            if final_status:
                tracker.close(final_status)
        except Exception as error:
            self._is_open = False  # The failed request may have arrived, so the tracker is asked again what it has.
            self.warn(redact(error))
            return False
        return True

    def _open(self) -> Tracker:
        if self._tracker is None:
            with _import_lock:
                module = import_module(f"{__package__}.{self._name}")
            self._tracker = module.Client(self._work, self._output)
        if not self._is_open:
            self._last_tracked_step = self._tracker.open()
            self._file_offset = 0
            self._is_open = True
        return self._tracker

    def _metrics_file(self) -> Path:
        # The trainer's file begins as a copy of the checkpoint's, and is never written if no step is left to train.
        work = self._work
        if work.staged.resume_step == work.staged.total_steps:
            return work.resume / METRICS
        return work.metrics

    def _send_scores(self, tracker: Tracker, scores: Scores | None) -> None:
        if not scores or scores == self._sent_scores:
            return
        values: dict[str, float] = {}
        for metric, score in scores.items():
            values |= {f"scores/{metric}/{part}": value for part, value in score.plain().items()}
        tracker.send_scores(Point(self._work.last_step(), time.time(), values))
        self._sent_scores = scores

    def _send_new_lines(self, tracker: Tracker) -> None:
        path = self._metrics_file()
        try:
            with path.open("rb") as file:
                file.seek(self._file_offset)
                content = file.read()
        except FileNotFoundError:  # No step is done yet.
            return
        lines = [line for line in parse_metrics(content) if line.step > self._last_tracked_step]
        if lines:
            tracker.send(_to_points(lines, path.stat().st_mtime))
            if self._has_warned:
                log.info("Metrics are reaching %s again", self._name)
            self._has_warned = False
        self._file_offset += content.rfind(b"\n") + 1
