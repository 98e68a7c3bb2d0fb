"""`Tracker`, the interface of an experiment tracker, and the values that every tracker is sent."""

from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from tunelet_api import identity
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output.folders import Output


class Point(NamedTuple):
    """One step's metrics. `time` is in seconds since the Unix epoch."""

    step: int
    time: float
    values: dict[str, float]


class RunStatus(Enum):
    """How an attempt ended."""

    FINISHED = auto()
    STOPPED = auto()
    FAILED = auto()


class Tracker(Protocol):
    """An experiment tracker's client. Any call may raise or hang. After an error, `open` is called again."""

    pause_factor: float
    """Multiplies the pause before the next `send`."""

    def open(self) -> int:
        """Finds or creates the job's run, and returns the last step that need not be sent to it."""

    def send(self, points: list[Point]) -> None:
        """Appends steps to the run."""

    def send_scores(self, scores: Point) -> None:
        """Records the result's scores. Their step is the last one, which has been sent already."""

    def close(self, status: RunStatus) -> None:
        """Ends the run. A later attempt may open it again."""


def run_key(work: WorkDir, output: Output) -> str:
    """Returns an ID for the run that is the same in every attempt that resumes the same checkpoints."""
    digest = identity.digest([output.store.uri(), work.staged.provenance.run()])
    return digest.removeprefix("sha256:")[:16]


def run_settings(work: WorkDir) -> dict[str, Any]:
    """Returns the run's hyperparameters. Unlike the provenance it includes defaults, since trackers compare values."""
    spec = work.job.spec.resolved().plain()
    settings = {}
    for field in identity.FIELDS:
        section, _, name = field.rpartition(".")
        values = spec[section] if section else spec
        settings[field] = values.get(name)
    return {field: value for field, value in settings.items() if value is not None}
