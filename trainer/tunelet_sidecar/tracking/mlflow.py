"""The MLflow tracker. Later attempts find the job's run by a tag."""

import json
import logging
import os
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.tracking.tracker import Point, RunStatus, run_key, run_settings

_TAG = "tunelet.run"
_MAX_METRICS_PER_REQUEST = 1000
_STATUS = {RunStatus.FINISHED: "FINISHED", RunStatus.STOPPED: "KILLED", RunStatus.FAILED: "FAILED"}


def _experiment_id(client: Any) -> str:
    configured = os.environ.get("MLFLOW_EXPERIMENT_ID")
    if configured:
        return configured
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "tunelet"
    found = client.get_experiment_by_name(name)
    return str(found.experiment_id if found else client.create_experiment(name))


class Client:
    """A `Tracker` for the server at `MLFLOW_TRACKING_URI`."""

    pause_factor = 1.0

    def __init__(self, work: WorkDir, output: Output) -> None:
        if not os.environ.get("MLFLOW_TRACKING_URI"):  # MLflow would create a store in the current directory.
            raise ValueError("MLFLOW_TRACKING_URI is not set")
        logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # Its messages include the URI with its password.
        self._work = work
        self._output = output
        self._client = MlflowClient()
        self._run_id = ""

    def open(self) -> int:
        client = self._client
        work = self._work
        key = run_key(work, self._output)
        experiment = _experiment_id(client)
        found = client.search_runs([experiment], f"tags.`{_TAG}` = '{key}'", max_results=1)
        tags = {_TAG: key, "tunelet.output": self._output.store.uri()}
        run = found[0] if found else client.create_run(experiment, tags=tags, run_name=work.job.metadata.name)
        self._run_id = run.info.run_id
        params = [
            Param(name, value if isinstance(value, str) else json.dumps(value))
            for name, value in run_settings(work).items()
            if name not in run.data.params
        ]
        client.log_batch(self._run_id, params=params, synchronous=True)
        client.update_run(self._run_id, status="RUNNING")
        return max((int(metric.step) for metric in client.get_metric_history(self._run_id, "loss")), default=0)

    def send(self, points: list[Point]) -> None:
        # A request holds whole steps, because `open` takes a step that has its loss for complete.
        steps_per_request = _MAX_METRICS_PER_REQUEST // max(len(point.values) for point in points)
        for start in range(0, len(points), steps_per_request):
            metrics = [
                Metric(name, value, round(point.time * 1000), point.step)
                for point in points[start : start + steps_per_request]
                for name, value in point.values.items()
            ]
            self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)

    def send_scores(self, scores: Point) -> None:
        logged = self._client.get_run(self._run_id).data.metrics
        if any(logged.get(name) != value for name, value in scores.values.items()):
            self.send([scores])

    def close(self, status: RunStatus) -> None:
        self._client.set_terminated(self._run_id, _STATUS[status])
