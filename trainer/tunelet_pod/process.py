"""Logging, uncaught errors, imports and the termination message, for each of a pod's programs."""

import gc
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from tunelet_api.reasons import JobError, Reason, Retry
from tunelet_api.report import Failure, Outcome, escape_controls
from tunelet_api.spec import Spec
from tunelet_pod.disk import out_of_disk
from tunelet_pod.workdir import WorkDir

log = logging.getLogger("tunelet")


class _EscapedRecord(logging.LogRecord):
    """Escapes control characters. It is a record class, not a formatter, since libraries have their own handlers."""

    def getMessage(self) -> str:  # noqa: N802
        return escape_controls(super().getMessage().rstrip("\n"))


class _Formatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:  # noqa: N802
        return "\n".join(map(escape_controls, super().formatException(ei).split("\n")))


def _report_uncaught(error: BaseException | None, name: str) -> None:
    """Logs an uncaught error. A full disk fails the attempt, since a thread would otherwise die of it unnoticed."""
    if error is None or isinstance(error, SystemExit):
        return
    disk_error = out_of_disk(error, name)
    if disk_error:
        WorkDir.from_environment().record_failure(Failure.of(disk_error))
    else:
        log.error("%s crashed", name, exc_info=error)


def start_logging(name: str) -> None:
    """Sends messages, warnings and uncaught errors to the log, with their control characters escaped."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(f"%(asctime)s {name} %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.setLogRecordFactory(_EscapedRecord)
    logging.captureWarnings(True)
    sys.excepthook = lambda _type, error, _traceback: _report_uncaught(error, name)
    threading.excepthook = lambda raised: _report_uncaught(raised.exc_value, name)
    # Only Tunelet's logger: at lower levels the HTTP clients log signed URLs.
    log.setLevel(logging.INFO)


@contextmanager
def deferring_gc() -> Iterator[None]:
    """Makes garbage collection rare during heavy imports.

    Every restart waits for torch and transformers to load, and a fifth of that time goes to collections that free
    nothing.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def needs_bitsandbytes(spec: Spec, model_dir: Path) -> bool:
    """Whether the job quantizes the model, or the model is stored quantized."""
    return bool(spec.model.quantization) or b"quantization_config" in (model_dir / "config.json").read_bytes()


def disable_bitsandbytes() -> None:
    """Makes bitsandbytes unimportable. peft imports it whenever it is installed, which takes seconds."""
    sys.modules.setdefault("bitsandbytes", None)  # type: ignore[arg-type]


def disable_torch() -> None:
    """Makes torch unimportable, irreversibly. transformers imports it whenever it is installed, even to tokenize."""
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def failure_of(error: BaseException, where: str) -> Failure:
    """Converts an error in the process named `where` into a `Failure`. Logs its traceback if the cause is unknown."""
    error = out_of_disk(error, where) or error
    if not isinstance(error, JobError):
        log.error("%s crashed", where, exc_info=error)
        error = JobError(Reason.CRASHED, f"{where} raised {type(error).__name__}: {error}")
    return Failure.of(error)


def finish(work: WorkDir, failure: Failure | None) -> NoReturn:
    """Writes the termination message, and exits.

    A graceful stop is a failure too, since a pod that exits 0 counts as done. The exit code EX_IOERR means that the
    disk had no space for the failure's termination message.
    """
    report = work.report()
    outcome = Outcome(failure=failure, export=report.export, report=report.model_copy(update={"export": None}))
    if failure:  # A termination message holds 4096 bytes.
        outcome.report.notices = None
    code = 1 if failure else 0
    try:  # In place, not by a rename: the kubelet mounts this one file.
        work.placement.outcome_file.write_text(outcome.model_dump_json(exclude_none=True), encoding="utf-8")
    except OSError:
        with suppress(OSError):
            os.truncate(work.placement.outcome_file, 0)
        code = os.EX_IOERR if failure else 0
    if failure and not work.placement.shared_host:  # `tunelet run` prints only the root cause.
        level = logging.INFO if failure.retry == Retry.FREE else logging.ERROR
        log.log(level, "%s: %s", failure.reason, failure.message)
    os._exit(code)
