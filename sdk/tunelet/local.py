"""`run` and `pull`, each in a process of its own.

The commands handle signals and put credentials into their environment, and the caller's process must see neither.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tunelet.errors import JobFailedError, UserError
from tunelet.job import FineTuneJob
from tunelet_api.reasons import Reason
from tunelet_api.report import Outcome, Report

# -P keeps a json.py in the working directory from being imported.
_PYTHON = (sys.executable, "-P", "-X", "utf8", "-m")


def _wait_through_interrupts(process: subprocess.Popen[str]) -> None:
    """Waits for a process, and passes each KeyboardInterrupt on to it. The first is raised once it has ended."""
    interruption = None
    while process.returncode is None:
        try:
            process.wait()
        except BaseException as error:
            process.send_signal(signal.SIGINT)
            interruption = interruption or error
    if interruption:
        raise interruption


def command(*arguments: str) -> None:
    """Runs a `tunelet` command, and raises its error as a `UserError`."""
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log,
        subprocess.Popen(
            [*_PYTHON, "tunelet_cli", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        _wait_through_interrupts(process)
        log.seek(0)
        printed = log.read().strip()
    if process.returncode:
        raise UserError(re.sub(r"^error: ", "", printed, flags=re.MULTILINE) or f"exit code {process.returncode}")


def _relay(lines: Iterable[str], quiet: bool) -> None:
    """Copies the log to `sys.stderr`, which in a notebook is the cell. It reads on if that fails, or the job blocks."""
    for line in lines:
        if not quiet:
            with suppress(OSError, ValueError):
                sys.stderr.write(line)


def run(job: FineTuneJob | str | os.PathLike[str], *, cpu: bool = False, quiet: bool = False) -> Report:
    """Trains a job, or a job manifest's file, on this machine, as `tunelet run` does. It needs the extra `trainer`.

    Returns the report, with `artifact.uri` and `scores`. Raises `JobFailedError` if the job fails. At a
    KeyboardInterrupt the job stores a checkpoint first, and the same call then resumes it.
    """
    if not isinstance(job, FineTuneJob):
        job = FineTuneJob.from_file(job)
    is_terminal = sys.stderr is sys.__stderr__ and os.isatty(2)
    with tempfile.TemporaryDirectory(prefix="tunelet-") as folder:
        manifest = Path(folder, "job.json")
        manifest.write_text(json.dumps(job.manifest | {"metadata": {"name": job.name}}))
        outcome_file = Path(folder, "outcome.json")
        with subprocess.Popen(
            [*_PYTHON, "tunelet_cli.local.child", manifest, outcome_file, "cpu" if cpu else "any"],
            cwd=job.directory,
            stdin=subprocess.PIPE,  # It closes if this process dies, which stops the job.
            stderr=None if is_terminal and not quiet else subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Or Ctrl-C would arrive twice, and the second stops without a checkpoint.
        ) as process:
            relay = threading.Thread(target=_relay, args=(process.stderr or (), quiet), daemon=True)
            relay.start()
            try:
                _wait_through_interrupts(process)
            finally:
                relay.join()
        if not outcome_file.exists():
            raise JobFailedError(Reason.CRASHED.value, f"tunelet run ended with code {process.returncode}", {})
        outcome = Outcome.model_validate_json(outcome_file.read_bytes())
    if outcome.failure:
        raise JobFailedError(outcome.failure.reason, outcome.failure.message, outcome.report.scores or {})
    return outcome.report
