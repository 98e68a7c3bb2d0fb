"""Whole programs that take turns on the machine. While one runs the others are stopped, and so are their clocks."""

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

_STEP = re.compile(r"step (\d+)/\d+ loss ([\d.]+)")
GPUS = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
ONE_GPU = {"CUDA_VISIBLE_DEVICES": GPUS[0]}


class Runner:
    """A program that logs its steps."""

    def __init__(self, command: Sequence[str | Path], environment: Mapping[str, str] = {}) -> None:
        self._origin = time.perf_counter()
        self._stopped_at: float | None = None
        self._process = psutil.Popen(
            command,
            env=os.environ | ONE_GPU | dict(environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.ends: list[float] = []
        """Of each step, in seconds of its own."""
        self.losses: list[float] = []
        self.lines: list[str] = []
        self._news = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @classmethod
    def of_job(cls, folder: Path, name: str, spec: dict[str, Any], environment: Mapping[str, str] = {}) -> Self:
        file = folder / f"{name}.yaml"
        file.write_text(json.dumps(manifest(name, {"output": {"uri": name}} | spec)), encoding="utf-8")
        return cls([sys.executable, "-m", "tunelet_cli", "run", file], {"TMPDIR": str(folder), **environment})

    def _read(self) -> None:
        for line in self._process.stdout:
            with self._news:
                self.lines.append(line)
                if step := _STEP.search(line):
                    self.ends.append((self._stopped_at or time.perf_counter()) - self._origin)
                    self.losses.append(float(step[2]))
                    self._news.notify()

    def family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def _tell_all(self, action: str) -> None:
        for process in self.family() if self._process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                getattr(process, action)()

    def stop(self) -> None:
        self._tell_all("suspend")
        self._stopped_at = time.perf_counter()

    def go(self) -> None:
        with self._news:
            self._origin += time.perf_counter() - self._stopped_at if self._stopped_at else 0
            self._stopped_at = None
        self._tell_all("resume")

    def until(self, steps: int) -> None:
        with self._news:
            while not self._news.wait_for(lambda: len(self.ends) >= steps, 1):
                if not self._reader.is_alive():
                    raise RuntimeError("".join(self.lines[-40:]))

    def finish(self) -> None:
        self._reader.join()
        if self._process.wait():
            raise RuntimeError("".join(self.lines[-40:]))

    def kill(self) -> None:
        self._tell_all("kill")
        self._process.wait()

    def host_peaks(self) -> list[int]:
        """Each process's most resident memory."""
        texts = (Path(f"/proc/{process.pid}/status").read_text() for process in self.family())
        return [int(found[1]) * 1024 for text in texts if (found := re.search(r"VmHWM:\s+(\d+)", text))]


@contextmanager
def field() -> Iterator[list[Runner]]:
    """Whatever is put in it is ended afterwards."""
    runners: list[Runner] = []
    try:
        yield runners
    finally:
        for runner in runners:
            runner.kill()


def turn(team: Sequence[Runner], steps: int, tokens: Sequence[int]) -> float:
    """Lets these run together for so many steps. Gives the sum of their tokens a second; `tokens` has each step's."""
    done = [len(runner.ends) for runner in team]
    for runner in team:
        runner.go()
    for runner, first in zip(team, done, strict=True):
        runner.until(first + steps)
    for runner in team:
        runner.stop()
    return sum(
        sum(tokens[first : len(runner.ends)]) / (runner.ends[-1] - runner.ends[first - 1])
        for runner, first in zip(team, done, strict=True)
    )


def spread(values: Sequence[float], style: str) -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
