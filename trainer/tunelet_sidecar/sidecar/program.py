"""The sidecar container's main loop. All its state is in the work directory and the store, so it may restart.

Uploading and publishing run in separate threads, so that a long conversion never delays an eviction's checkpoint. That
checkpoint also interrupts the uploads that it makes pointless.
"""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import STATUS_PORT, Failure
from tunelet_api.stored import CHECKPOINTS, SCORES, STACKS, StepMetrics, parse_metrics
from tunelet_pod.environment import merges_quantized, set_up_libraries
from tunelet_pod.process import failure_of, log, start_logging
from tunelet_pod.signals import on_stop
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output import lock
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.prune import kept_steps
from tunelet_sidecar.sidecar.handover import poll_handover, scores_at_handover, uses_export_pod
from tunelet_sidecar.sidecar.publish import Publisher
from tunelet_sidecar.sidecar.range_server import fetch_best_checkpoint, serve_ranges
from tunelet_sidecar.sidecar.reporter import StorageReporter
from tunelet_sidecar.sidecar.server import serve_status
from tunelet_sidecar.sidecar.upload import upload_checkpoint
from tunelet_sidecar.storage import open_store
from tunelet_sidecar.storage.transfer import AbandonedError
from tunelet_sidecar.tracking.session import Tracking

_POLL_SECONDS = 0.1
_HANDOVER_POLL_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 10
# For how many seconds an error is retried before it ends the attempt. Any other error ends it at once.
_RETRY_SECONDS: dict[str, float] = {
    Reason.STORAGE_UNAVAILABLE: math.inf,
    # Keys and certificates may be in the middle of a rotation.
    Reason.CREDENTIALS_UNAVAILABLE: 600,
    Reason.STORAGE_DENIED: 600,
    Reason.STORAGE_UNTRUSTED: 600,
    Reason.HUB_UNAVAILABLE: 600,  # The result's checks read the base model.
    # Pruning may free space, and a proxy may answer wrongly once.
    Reason.STORAGE_FULL: 15,
    Reason.STORAGE_REFUSED: 15,
}
# Uploads count as lagging once a second checkpoint has waited this long.
_LAG_SECONDS = 10


def _open_output(work: WorkDir) -> Output:
    return Output(open_store(work.job.spec.output.uri, work.job.spec.storage))


class Sidecar:
    """Uploads this pod's checkpoints and reports on the store. In pod 0 it also runs the publisher and the trackers."""

    def __init__(self, work: WorkDir, stop: threading.Event) -> None:
        self._work = work
        self._stop = stop
        self._output = _open_output(work)
        self._reporter = StorageReporter(work)
        self._publisher = None
        if work.placement.node == 0:
            output = Output(self._output.store, self._exports_give_way)
            self._publisher = Publisher(work, output, on_scores=self._reporter.set_scores)
        self._upload_seconds = 0.0
        """How long the latest checkpoint took to upload."""
        self._uploaded = threading.Event()
        self._finished = threading.Event()

    def run(self) -> None:
        """Returns once `stop` is set and the outbox is uploaded, or an upload has failed for good."""
        for loop in (self._publish_loop, self._scoring_loop, self._handover_loop, self._lag_loop):
            threading.Thread(target=loop, daemon=True).start()
        tracking = Tracking(self._work, self._output)
        self._upload_loop()
        self._stop.wait()
        self._upload_stack_traces()
        tracking.close()  # After the last checkpoint, and while the output lock is still held.
        if self._publisher and not self._work.staged.resume_step and not self._work.has_released_checkpoint():
            # Nothing was stored, so a corrected job manifest may use the same output.
            with suppress(JobError):
                lock.release(self._output, self._work.placement.gang)
        self._finished.set()

    def _is_stopping(self) -> bool:
        return self._stop.is_set() or self._work.stop_requested()

    def _upload_loop(self) -> None:
        while True:
            was_stopped = self._stop.is_set()  # Read first, so that a checkpoint saved just before is still uploaded.
            if not self._retry(self._upload_next):
                return
            if not self._work.waiting_checkpoints():
                if was_stopped:
                    return
                self._stop.wait(_POLL_SECONDS)

    def _upload_next(self) -> None:
        waiting = self._work.waiting_checkpoints()
        if self._is_stopping() and len(waiting) > 1:
            waiting = self._discard_superseded(waiting)
        if not waiting:
            return
        output = Output(self._output.store, abandon=partial(self._upload_gives_way, waiting[0]))
        started = time.monotonic()
        with suppress(AbandonedError):  # The next call discards that step.
            upload_checkpoint(self._work, output, waiting[0])
            self._record_upload(time.monotonic() - started)
            self._uploaded.set()
            self._report_lag()

    def _record_upload(self, seconds: float) -> None:
        """Notes how long an upload took, with a notice when that first exceeds the grace period."""
        grace = self._work.job.spec.run.grace_period_seconds
        if self._upload_seconds <= grace < seconds:
            notice = (
                f"A checkpoint took {seconds:.0f} s to upload, and run.gracePeriodSeconds is {grace}: at that speed an "
                "eviction loses the steps since the last stored checkpoint"
            )
            log.warning("%s", notice)
            self._reporter.set_notice(notice)
        self._upload_seconds = seconds

    def _upload_gives_way(self, step: int) -> bool:
        """Whether to abandon this step's upload for a later step's, which a stop has saved.

        It goes on if the later one cannot be stored in time, since both would then be lost.
        """
        if not self._is_stopping():
            return False
        seconds_left = self._work.job.spec.run.grace_period_seconds - self._work.seconds_since_stop()
        if self._upload_seconds > seconds_left > 0:
            return False
        return step not in self._needed_steps(self._work.waiting_checkpoints())

    def _exports_give_way(self) -> bool:
        """Whether to abandon an export, because a stop's checkpoint is on its way."""
        if not self._is_stopping():
            return False
        return not self._work.is_trained() or bool(self._work.waiting_checkpoints())

    def _needed_steps(self, waiting: list[int]) -> list[int]:
        """Returns the latest of these steps and, with `keepBest`, the best."""
        history: list[StepMetrics] = []
        if self._work.job.spec.evaluation.keep_best and len(waiting) > 1:
            history = parse_metrics(self._work.metrics.read_bytes())
        return kept_steps(dict.fromkeys(waiting, True), 1, history)

    def _discard_superseded(self, waiting: list[int]) -> list[int]:
        """Discards all but the needed steps, so that the grace period is spent on those. Returns them."""
        kept = self._needed_steps(waiting)
        for step in set(waiting) - set(kept):
            self._work.discard(step)
        return kept

    def _upload_stack_traces(self) -> None:
        """Uploads the workers' stack dump, if there is one, because the pod's log is deleted with the pod."""
        placement = self._work.placement
        store = self._output.store
        name = f"{STACKS}/attempt-{placement.attempt}-pod-{placement.node}"
        with suppress(JobError, FileNotFoundError):
            content = self._work.stacks.read_bytes()
            if not store.swap(f"{name}.txt", content, None):  # Another job's attempt had the same number.
                store.swap(f"{name}-{placement.gang}.txt", content, None)

    def _lag_loop(self) -> None:
        """Runs in its own thread, because the upload that lags may not return for minutes."""
        while not self._stop.wait(1):
            self._report_lag()

    def _report_lag(self) -> None:
        try:
            lag = self._measure_lag()
        except FileNotFoundError:  # That checkpoint has just left the outbox.
            lag = None
        self._reporter.set_lag(lag)

    def _measure_lag(self) -> Failure | None:
        waiting = self._work.waiting_checkpoints()
        if len(waiting) < 2:
            return None
        cause = f"Checkpoints are saved faster than they upload to {self._output.store.uri()}"
        if self._work.outbox_is_full():
            return Failure.because(Reason.STORAGE_SLOW, f"{cause}, and some are skipped")
        saved_at = self._work.waiting_checkpoint(waiting[1]).stat().st_mtime
        if time.time() > saved_at + _LAG_SECONDS:
            return Failure.because(Reason.STORAGE_SLOW, cause)
        return None

    def _await_training(self) -> None:
        """Waits for the attempt's first step, since exporting the checkpoint that it resumes would delay that."""
        work = self._work
        while not (work.has_stepped() or work.has_released_checkpoint() or work.is_trained()):
            if self._stop.wait(_POLL_SECONDS):
                return

    def _scoring_loop(self) -> None:
        """Fetches the best checkpoint if the trainer needs it, and on pod 0 uploads the scores."""
        work = self._work
        while work.staged.needs_scores and not self._stop.wait(_HANDOVER_POLL_SECONDS):
            if not self._retry(self._fetch_best):
                return
            if work.has_scores():
                self._retry(self._upload_scores)
                self._uploaded.set()
                return

    def _fetch_best(self) -> None:
        fetch_best_checkpoint(self._work, self._output)

    def _upload_scores(self) -> None:
        work = self._work
        guard = partial(lock.check_held, self._output, work.placement.gang)
        self._output.publish(work.scores, SCORES, work.last_step(), work.staged.provenance, guard)

    def _handover_loop(self) -> None:
        """Runs in its own thread, so that the GPUs do not wait for the export of an earlier checkpoint."""
        if self._work.placement.export_pod == "never":
            return
        while not self._stop.wait(_HANDOVER_POLL_SECONDS) and not self._work.is_finished():
            if self._work.is_trained() and not self._retry(self._hand_over):
                return

    def _hand_over(self) -> None:
        export = poll_handover(self._work, self._output)
        if export and self._publisher and self._work.job.spec.training.report_to:
            self._reporter.set_scores(scores_at_handover(self._work, self._output))
        if export:
            self._reporter.update(export=export, checkpoint=self._output.checkpoint(self._work.last_step()))

    def _publish_loop(self) -> None:
        """Polls the store, because other pods commit checkpoints too: often after an upload and at the end."""
        self._await_training()
        pause = _POLL_SECONDS
        while self._retry(self._sync_with_store) and not self._work.is_finished():
            max_pause = 1 if self._work.is_trained() else 60
            has_uploaded = self._uploaded.wait(pause)
            pause = _POLL_SECONDS if has_uploaded else min(pause * 1.5, max_pause)
            self._uploaded.clear()

    def _sync_with_store(self) -> None:
        """Reports the latest stored checkpoint, lets the publisher do all that is due, and reports the artifact."""
        while True:
            checkpoints = self._output.steps(CHECKPOINTS)
            complete = [step for step, is_complete in checkpoints.items() if is_complete]
            if complete:
                self._reporter.update(checkpoint=self._output.checkpoint(complete[-1]))
            if self._publisher is None or self._is_stopping():
                break
            if self._work.last_step() in complete and uses_export_pod(self._work, self._work.staged):
                break
            try:
                if not self._publisher.advance(checkpoints):
                    break
            except AbandonedError:
                break
            notices = list(self._publisher.failed_exports.values())
            if notices:
                self._reporter.set_notice(notices[-1])
        if self._work.is_trained():
            lock.check_held(self._output, self._work.placement.gang)  # Otherwise final/ might be another job's.
            self._reporter.update(artifact=self._output.artifact())

    def _retry(self, task: Callable[[], None]) -> bool:
        """Runs `task`, retrying storage errors with exponential backoff, and returns whether it succeeded.

        If it did not, either `run` has returned, or the failure has been recorded, which ends the attempt.
        """
        pause = 0.5
        reason = None
        deadline = 0.0
        while not self._finished.is_set():
            try:
                task()
            except Exception as error:
                if self._finished.is_set():
                    break
                failure = failure_of(error, "the sidecar")
                if failure.reason != reason:
                    reason = failure.reason
                    deadline = time.monotonic() + _RETRY_SECONDS.get(reason, 0)
                stays_full = reason == Reason.STORAGE_FULL and self._is_stopping()  # Nothing is pruned any more.
                if stays_full or time.monotonic() >= deadline:
                    self._work.record_failure(failure)
                    return False
                log.warning("%s; trying again", error)
                self._reporter.set_error(task.__name__, failure)
                pause = min(pause * 2, _MAX_BACKOFF_SECONDS)
                time.sleep(pause)
            else:
                self._reporter.set_error(task.__name__, None)
                return True
        return False


def main() -> None:
    """Runs the sidecar container until it gets a stop signal."""
    work = WorkDir.from_environment()
    stop = threading.Event()
    start_logging(f"sidecar {work.placement.node}")
    on_stop(stop.set)
    set_up_libraries(bitsandbytes=merges_quantized(work.job.spec))
    if work.placement.pod_ip:
        serve_status(work, work.placement.pod_ip, STATUS_PORT)
    if work.is_finished():
        # The sidecar may have restarted after publishing, but before it ended the trackers' runs.
        tracking = Tracking(work, _open_output(work))
        stop.wait()
        tracking.close()
    else:
        serve_ranges(work)
        Sidecar(work, stop).run()
    os._exit(0)  # Without waiting for a conversion, which the next attempt repeats.
