"""The TensorBoard tracker, which writes event files under `output.uri`.

Each file holds only new steps and is never rewritten, because a running TensorBoard keeps reading the file it has open.
"""

import io
import re

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tunelet_api.stored import TENSORBOARD
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output import lock
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.tracking.tracker import Point, RunStatus, run_key

# TensorBoard reads the files in the order of their names.
_NAME = re.compile(r"events\.out\.tfevents\.(?P<number>\d{10})\.tunelet\.(?P<run>\w+)\.(?P<gang>[^/]+)\.(?P<step>\d+)")


def _encode(points: list[Point], are_new_steps: bool) -> bytes:
    first = points[0]
    events = [Event(wall_time=first.time, file_version="brain.Event:2")]
    if are_new_steps:  # Makes TensorBoard discard what a crashed attempt logged from this step on.
        events.append(Event(wall_time=first.time, step=first.step, session_log=SessionLog(status=SessionLog.START)))
    for point in points:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in point.values.items()]
        events.append(Event(wall_time=point.time, step=point.step, summary=Summary(value=values)))
    content = io.BytesIO()
    writer = RecordWriter(content)
    for event in events:
        writer.write(event.SerializeToString())
    return content.getvalue()


class Client:
    """A `Tracker` that writes to `tensorboard/` in the output, while this gang holds the output lock."""

    def __init__(self, work: WorkDir, output: Output) -> None:
        self._work = work
        self._output = output
        self._run = run_key(work, output)
        self._gang = work.placement.gang
        self._last_file_number = 0
        self.pause_factor = 1.0

    def open(self) -> int:
        store = self._output.store
        matches = (_NAME.fullmatch(name) for name in sorted(store.sizes(TENSORBOARD)))
        files = [match for match in matches if match]
        self._last_file_number = max([self._last_file_number, *(int(file["number"]) for file in files)])
        overwritten = [file for file in files if file["run"] != self._run]
        if overwritten:
            lock.check_held(self._output, self._gang)
            for file in overwritten:
                store.delete(f"{TENSORBOARD}/{file.string}")
        of_this_run = [file for file in files if file["run"] == self._run]
        if not of_this_run:
            return 0
        latest = of_this_run[-1]
        if latest["gang"] == self._gang:
            return int(latest["step"])
        # An earlier attempt's steps after the checkpoint are trained again, and so are logged again.
        return min(int(latest["step"]), self._work.staged.resume_step)

    def send(self, points: list[Point]) -> None:
        self._write(points, are_new_steps=True)

    def send_scores(self, scores: Point) -> None:
        self._write([scores], are_new_steps=False)

    def _write(self, points: list[Point], are_new_steps: bool) -> None:
        number = self._last_file_number + 1
        name = f"events.out.tfevents.{number:010d}.tunelet.{self._run}.{self._gang}.{points[-1].step}"
        content = _encode(points, are_new_steps)
        lock.check_held(self._output, self._gang)
        self._output.store.write(f"{TENSORBOARD}/{name}", content)
        self._last_file_number = number
        self.pause_factor *= 1.01  # TensorBoard keeps every file open, so a week's run may write only hundreds.

    def close(self, status: RunStatus) -> None:
        """Does nothing, because event files record no status."""
