"""The sidecar's HTTP server: the pod's report at /status for the operator, and at /metrics for Prometheus."""

import socket
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic.alias_generators import to_snake

from tunelet_api.report import Progress
from tunelet_pod.workdir import WorkDir


class _TrainingCollector(Collector):
    """Exports each pod's upload state and, from pod 0, each number of `status.progress` under its field's name."""

    def __init__(self, work: WorkDir) -> None:
        self._work = work

    def _gauge(self, name: str, value: float, description: str) -> GaugeMetricFamily:
        family = GaugeMetricFamily(f"tunelet_training_{name}", description, labels=["finetunejob"])
        family.add_metric([self._work.job.metadata.name], value)
        return family

    def collect(self) -> Iterator[GaugeMetricFamily]:
        work = self._work
        report = work.report()
        waiting = len(work.waiting_checkpoints())
        yield self._gauge("checkpoints_waiting", waiting, "Checkpoints that this pod has yet to store.")
        has_trouble = report.storage_trouble is not None
        yield self._gauge("storage_trouble", int(has_trouble), "1 while the object store is down or too slow.")
        if work.placement.node != 0:
            return
        yield self._gauge("attempt", work.placement.attempt, "Attempts before this one.")
        checkpoint_step = report.checkpoint.step if report.checkpoint else 0
        yield self._gauge("checkpoint_step", checkpoint_step, "The newest stored step.")
        if report.progress is None:
            return
        for alias, value in report.progress.plain().items():
            if not isinstance(value, list):
                name = to_snake(alias)
                yield self._gauge(name, value, Progress.model_fields[name].description or "")


def serve_status(work: WorkDir, address: str, port: int) -> None:
    """Starts the server in a daemon thread."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if self.path == "/status":
                report = work.report()
                report.awaits_peers = work.needs_workers() and not work.workers_started()
                self._send(report.model_dump_json(exclude_none=True).encode(), "application/json")
            elif self.path == "/metrics":
                self._send(generate_latest(_TrainingCollector(work)), CONTENT_TYPE_PLAIN_0_0_4)
            else:
                self.send_error(404)

        def _send(self, body: bytes, content_type: str) -> None:
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object, **__: object) -> None:
            """Logs nothing, because polls would flood the log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET

    threading.Thread(target=Server((address, port), Handler).serve_forever, daemon=True).start()
