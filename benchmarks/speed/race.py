"""Runs whole programs in alternating rounds. While one runs the others are paused, and so are their clocks."""

import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.local import manifest

_STEP = re.compile(r"step (\d+)/\d+ loss ([\d.]+)(?: peak \d+ tokens (\d+))?")
GPUS = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
ONE_GPU = {"CUDA_VISIBLE_DEVICES": GPUS[0]}


def torchrun(processes: int) -> list[str]:
    """Returns the start of a command that runs a program in so many processes."""
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


class Runner:
    """A training program that can be paused, and whose steps are read from its log."""

    def __init__(self, command: Sequence[str | Path], environment: Mapping[str, str] = {}, packs: bool = False) -> None:
        self.packs = packs
        """Whether it packs examples across steps, and so has other steps than its workload."""
        self._origin = time.perf_counter()
        self._paused_at: float | None = None
        self._process = psutil.Popen(
            command,
            env=os.environ | ONE_GPU | dict(environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.step_ends: list[float] = []
        """When each step ended, in seconds for which the program was not paused."""
        self.losses: list[float] = []
        self.tokens: list[int] = []
        """Of each step, if the program logs them as the peer does."""
        self.lines: list[str] = []
        self._line_times: list[float] = []
        self._step_logged = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @classmethod
    def of_job(cls, folder: Path, name: str, spec: dict[str, Any], environment: Mapping[str, str] = {}) -> Self:
        """Starts `tunelet run` for a spec."""
        file = folder / f"{name}.yaml"
        file.write_text(json.dumps(manifest(name, {"output": {"uri": name}} | spec)), encoding="utf-8")
        return cls([sys.executable, "-m", "tunelet_cli", "run", file], {"TMPDIR": str(folder), **environment})

    def _read(self) -> None:
        for line in self._process.stdout:
            with self._step_logged:
                self.lines.append(line)
                self._line_times.append((self._paused_at or time.perf_counter()) - self._origin)
                step = _STEP.search(line)
                if step:
                    self.tokens.append(int(step[3] or 0))
                    self.step_ends.append(self._line_times[-1])
                    self.losses.append(float(step[2]))
                    self._step_logged.notify()

    def logged_at(self, pattern: str) -> float:
        """Returns when the first line that matches was logged, on the clock of `step_ends`."""
        return next(when for when, line in zip(self._line_times, self.lines, strict=False) if re.search(pattern, line))

    def processes(self) -> list[psutil.Process]:
        """Returns the program and all its descendants."""
        return [self._process, *self._process.children(recursive=True)]

    def _signal_all(self, action: str) -> None:
        if self._process.poll() is not None:
            return
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                getattr(process, action)()

    def pause(self) -> None:
        self._signal_all("suspend")
        self._paused_at = time.perf_counter()

    def resume(self) -> None:
        with self._step_logged:
            if self._paused_at:
                self._origin += time.perf_counter() - self._paused_at
            self._paused_at = None
        self._signal_all("resume")

    def wait_for_step(self, steps: int) -> None:
        """Blocks until so many steps are logged. Raises with the log's tail if the program ends first."""
        with self._step_logged:
            while not self._step_logged.wait_for(lambda: len(self.step_ends) >= steps, 1):
                if not self._reader.is_alive():
                    raise RuntimeError("".join(self.lines[-40:]))

    def finish(self) -> None:
        """Waits for the program to end, and raises if it failed."""
        self._reader.join()
        if self._process.wait():
            raise RuntimeError("".join(self.lines[-40:]))

    def kill(self) -> None:
        self._signal_all("kill")
        self._process.wait()

    def host_peaks(self) -> list[int]:
        """Returns each process's peak resident memory in bytes."""
        texts = (Path(f"/proc/{process.pid}/status").read_text() for process in self.processes())
        matches = (re.search(r"VmHWM:\s+(\d+)", text) for text in texts)
        return [int(match[1]) * 1024 for match in matches if match]


@contextmanager
def managed_runners() -> Iterator[list[Runner]]:
    """Yields a list whose runners are killed when the block ends."""
    runners: list[Runner] = []
    try:
        yield runners
    finally:
        for runner in runners:
            runner.kill()


def run_round(runners: Sequence[Runner], steps: int, tokens: Sequence[int]) -> float:
    """Runs these together for `steps` steps, and returns the sum of their tokens/s. `tokens` has each step's count."""
    done = [len(runner.step_ends) for runner in runners]
    for runner in runners:
        runner.resume()
    for runner, first in zip(runners, done, strict=True):
        runner.wait_for_step(first + steps)
    for runner in runners:
        runner.pause()
    return sum(
        sum(tokens[first : len(runner.step_ends)]) / (runner.step_ends[-1] - runner.step_ends[first - 1])
        for runner, first in zip(runners, done, strict=True)
    )


def spread(values: Sequence[float], style: str) -> str:
    """Formats values as "median (min to max)"."""
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
