"""A pod without Kubernetes: the same three programs, started as a kubelet starts them.

Only the trainer starts earlier, beside `stage`, so that its imports are done by the time that staging is.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tunelet_api.placement import EXPORT_PROGRAM, PROGRAMS, Placement
from tunelet_api.reasons import Reason
from tunelet_api.report import Failure, Outcome
from tunelet_pod.process import failure_of
from tunelet_pod.workdir import DISK_FULL, WorkDir

_CREDENTIALS = ("AWS_", "AZURE_", "DOCKER_", "GOOGLE_", "HF_TOKEN", "MLFLOW_", "WANDB_")
_PROGRAMS = PROGRAMS | {"export": EXPORT_PROGRAM}


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kills what is left of a program, as a container's processes end with its first."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class LocalPod:
    """Runs one pod's programs as subprocesses, from `thread`. `failure` is set when that thread ends."""

    def __init__(self, placement: Placement, directory: Path, log: int) -> None:
        """`directory` is the programs' working directory, and `log` the file descriptor for all their output."""
        self.work = WorkDir(placement)
        self._directory = directory
        self._log = log
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stopping = threading.Event()
        self._abandoned = threading.Event()
        self.failure: Failure | None = None
        self.thread = threading.Thread(target=self._run, daemon=True)

    def stop(self) -> None:
        """Stops the pod gracefully, as an eviction does."""
        self._stopping.set()

    def abandon(self) -> None:
        """Kills the trainer, and lets the sidecar stop gracefully."""
        self.stop()
        self._abandoned.set()

    def kill(self) -> None:
        """Kills all of the pod's processes."""
        self.stop()
        for process in self._processes:
            if process.poll() is None:
                _kill_group(process)

    def _start(self, program: str) -> subprocess.Popen[bytes]:
        placement = self.work.placement.model_copy(update={"outcome_file": self._outcome_file(program)})
        placement.outcome_file.write_bytes(b"")
        credentials = program != "trainer"
        inherited = {
            name: value for name, value in os.environ.items() if credentials or not name.startswith(_CREDENTIALS)
        }
        process = subprocess.Popen(
            [sys.executable, *_PROGRAMS[program]],
            cwd=self._directory,
            # PYTHONSAFEPATH keeps a json.py beside the job manifest from being imported.
            env=inherited | placement.environment() | {"PYTHONSAFEPATH": "1"},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for `tunelet run` alone, which then stops the pods gracefully.
        )
        self._processes.append(process)
        return process

    def _outcome_file(self, program: str) -> Path:
        file = self.work.placement.outcome_file
        return file.with_name(f"{program}-{file.name}")

    def _wait(self, program: str, main: subprocess.Popen[bytes], with_sidecar: bool) -> Failure | None:
        """Waits for a program as for a container. A sidecar is restarted whenever it exits."""
        sidecar = self._start("sidecar") if with_sidecar else None
        terminated = False
        while main.poll() is None and not self._abandoned.is_set():
            if self._stopping.is_set() and not terminated:
                main.terminate()
                terminated = True
            if sidecar and sidecar.poll() is not None:
                sidecar = self._start("sidecar")
            with suppress(subprocess.TimeoutExpired):
                main.wait(0.1)
        _kill_group(main)
        if sidecar:
            sidecar.terminate()
            with suppress(subprocess.TimeoutExpired):
                sidecar.wait(self.work.job.spec.run.grace_period_seconds)
        return self._failure_of(program, main)

    def _failure_of(self, program: str, process: subprocess.Popen[bytes]) -> Failure | None:
        """Returns the failure in a program's termination message or, if it left none, in its exit code."""
        termination_message = self._outcome_file(program).read_bytes()
        if termination_message:
            return Outcome.model_validate_json(termination_message).failure
        code = process.wait()
        if code == 0:
            return None
        if code == os.EX_IOERR:
            return self.work.first_failure() or DISK_FULL
        reason = Reason.INTERRUPTED if self._stopping.is_set() else Reason.CRASHED
        return Failure.because(reason, f"{program} ended with code {code}")

    def _run_programs(self) -> Failure | None:
        stage = self._start("stage")
        trainer = self._start("trainer")
        failure = self._wait("stage", stage, with_sidecar=False)
        if failure:
            _kill_group(trainer)
            return failure
        if not self.work.needs_workers():  # They wait for steps to train, and there are none.
            _kill_group(trainer)
            trainer.wait()
            trainer = self._start("trainer")
        return self._wait("trainer", trainer, with_sidecar=True)

    def _run(self) -> None:
        try:
            self.failure = self._run_programs()
        except Exception as error:
            self.failure = failure_of(error, "tunelet run")


class LocalExportPod(LocalPod):
    """Runs the export pod's one program."""

    def _run_programs(self) -> Failure | None:
        return self._wait("export", self._start("export"), with_sidecar=False)
