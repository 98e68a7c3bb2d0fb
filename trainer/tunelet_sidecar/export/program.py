"""The export pod's program, which publishes a job's result after its training pods have ended.

It starts from the output and the base model alone, and the publisher continues from whatever is stored. So the pod may
be killed at any moment.
"""

import os
import threading
import time
from contextlib import suppress
from functools import partial

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import STATUS_PORT, Export, Failure
from tunelet_api.stored import CHECKPOINTS, FINAL, Claim, Manifest, ModelSize, step_folder
from tunelet_pod.environment import merges_quantized, set_up_libraries, use_huge_pages
from tunelet_pod.process import deferring_gc, failure_of, finish, log, start_logging
from tunelet_pod.signals import on_stop
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.export.progress import export_progress
from tunelet_sidecar.export.sizing import export_size
from tunelet_sidecar.export.takeover import take_lock
from tunelet_sidecar.output import lock, prepared
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.scores import awaits_scores, final_scores, is_scored_again, scored_with
from tunelet_sidecar.push.destinations import push_all
from tunelet_sidecar.sidecar.publish import Publisher
from tunelet_sidecar.sidecar.reporter import StorageReporter
from tunelet_sidecar.sidecar.server import serve_status
from tunelet_sidecar.sidecar.verdict import final_notices, judge_final
from tunelet_sidecar.stage.finished import missing_formats
from tunelet_sidecar.stage.inputs import digest_of_test_data, fetch_test_data
from tunelet_sidecar.stage.prepare import restore_run
from tunelet_sidecar.storage import open_store

_REPORT_SECONDS = 2
# These errors are retried for a while within the pod, which keeps what it has converted.
_PASSING = (
    Reason.STORAGE_UNAVAILABLE,
    Reason.CREDENTIALS_UNAVAILABLE,
    Reason.HUB_UNAVAILABLE,
    Reason.PUBLISH_UNAVAILABLE,
)
_RETRIES = 60
_MAX_BACKOFF_SECONDS = 10


class ExportPod:
    """Publishes all that the training pods have left, and reports on it."""

    def __init__(self, work: WorkDir) -> None:
        self._work = work
        self._spec = work.job.spec
        self._output = Output(open_store(self._spec.output.uri, self._spec.storage))
        self._reporter = StorageReporter(work)
        self._publisher: Publisher | None = None
        self._model_size: ModelSize | None = None

    def run(self) -> None:
        """Returns once `final/` and every output format are stored and pushed. Raises `JobError` otherwise."""
        threading.Thread(target=self._report_loop, daemon=True).start()
        for retry in range(_RETRIES + 1):
            try:
                self._publish()
                break
            except JobError as error:
                if error.reason not in _PASSING or retry == _RETRIES:
                    raise
                log.warning("%s; trying again", error)
                self._reporter.set_error("export", Failure.of(error))
                time.sleep(min(2**retry, _MAX_BACKOFF_SECONDS))
                self._reporter.set_error("export", None)

    def _check_size(self, model: ModelSize) -> None:
        """Asks for a larger pod if need be. The operator cannot know the size of a format that an edit has added."""
        placement = self._work.placement
        if placement.export_memory is None or placement.export_disk is None:
            return
        needed = export_size(self._spec, model)
        if needed.memory_bytes > placement.export_memory or needed.disk_bytes > placement.export_disk:
            self._reporter.update(export=Export.of(needed))
            raise JobError(Reason.EXPORT_POD_TOO_SMALL, f"There are {needed.converted_bytes / 1e9:.1f} GB to convert")

    def _prepare(self, held: Claim) -> Publisher:
        """Fetches the tokenizer and the base model."""
        work = self._work
        if held.preflight:  # Not every output of format 1 has one.
            self._check_size(held.preflight.size)
            self._model_size = held.preflight.size
        source = FINAL if self._output.manifest(FINAL) else step_folder(CHECKPOINTS, held.resume_step)
        if self._output.manifest(source) is None:
            raise JobError(Reason.CHECKPOINT_DAMAGED, f"{self._output.store.uri(source)} is no longer complete")
        with deferring_gc():
            staged = restore_run(work, self._output, held.provenance)
        staged.total_steps = held.resume_step
        return Publisher(work, self._output, staged, is_export_pod=True, on_scores=self._reporter.set_scores)

    def _publish(self) -> None:
        output = self._output
        if self._publisher is None:
            held = take_lock(self._work, output)
            final = output.manifest(FINAL)
            self._check_scores(final)
            if final is None or missing_formats(output, final, self._spec):
                self._publisher = self._prepare(held)
        if self._publisher:
            self._complete(self._publisher)
        guard = partial(lock.check_held, output, self._work.placement.gang)
        prepared.delete(output, guard)
        output.delete_leftovers(guard)
        guard()  # Otherwise final/ might be another job's.
        self._model_size = None  # From here on, the pushes report the progress.
        push_all(self._work, output, self._reporter, guard)
        self._reporter.update(artifact=output.artifact())

    def _check_scores(self, final: Manifest | None) -> None:
        """Raises if the trainer has to score the result again, or if a released one misses the gate as it is now."""
        if final is None:
            is_outdated = awaits_scores(self._output, self._spec) or self._has_other_test_data()
        else:
            is_outdated = is_scored_again(self._output, self._spec, final)
        if is_outdated:
            raise JobError(Reason.SCORES_OUTDATED, "The result has not been scored with these graders and this data")
        if final is None:
            return
        scores = final_scores(self._output, final)
        self._reporter.set_scores(scores)
        for notice in final_notices(self._output, self._spec, scores):
            self._reporter.set_notice(notice)
        judge_final(self._output, self._spec, final)

    def _has_other_test_data(self) -> bool:
        """Whether the test files were changed in place since scoring. If they are gone, the scores stand."""
        record = scored_with(self._output, self._spec) if self._spec.data.test else None
        with suppress(JobError):
            if record:
                files, _ = fetch_test_data(self._spec, self._work.inputs)
                return digest_of_test_data(files) != record.test_files
        return False

    def _complete(self, publisher: Publisher) -> None:
        output = self._output
        while publisher.advance(output.steps(CHECKPOINTS)):
            for notice in publisher.failed_exports.values():
                self._reporter.set_notice(notice)
        final = output.manifest(FINAL)
        if final is None:
            raise JobError(Reason.CHECKPOINT_DAMAGED, f"The last checkpoint in {output.store.uri()} has been removed")
        if missing_formats(output, final, self._spec):
            publisher.add_formats(final)

    def _report_loop(self) -> None:
        while True:
            time.sleep(_REPORT_SECONDS)
            size = self._model_size
            if self._publisher and size:
                with suppress(JobError, OSError):  # The publisher meets the same error, and reports it.
                    progress = export_progress(self._publisher.task, self._spec, size, self._output)
                    self._reporter.update(export=progress)


def main() -> None:
    """Runs the `export` container, and exits with its termination message written."""
    work = WorkDir.from_environment()
    start_logging("export")
    on_stop(lambda: finish(work, Failure.because(Reason.INTERRUPTED, "Stopped while exporting")))
    try:
        os.environ.setdefault("OMP_NUM_THREADS", str(work.placement.cpus))
        use_huge_pages()
        set_up_libraries(bitsandbytes=merges_quantized(work.job.spec))
        if work.placement.pod_ip:
            serve_status(work, work.placement.pod_ip, STATUS_PORT)
        ExportPod(work).run()
    except Exception as error:
        finish(work, failure_of(error, "the export"))
    finish(work, None)
