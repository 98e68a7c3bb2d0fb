"""`tunelet list`: prints one line for each job."""

import logging
from datetime import UTC, datetime

from tunelet import Client, FineTuneJob
from tunelet_api.reasons import Milestone
from tunelet_api.scores import Score
from tunelet_api.status import Phase, duration
from tunelet_cli.terminal import printable

_HEADER = ["NAMESPACE", "NAME", "PHASE", "STEP", "LOSS", "SCORES", "REASON", "AGE"]


def _score(metric: str, score: Score) -> str:
    base = "" if score.base is None else f"{score.base:.3g}->"
    return f"{metric}={base}{score.tuned:.3g}"


def _row(job: FineTuneJob, now: datetime) -> list[str]:
    """Returns a job's cells. None is empty or has a space, so that awk and cut can read the table."""
    status = job.status
    progress = status.progress
    running = status.condition("Running")
    age = now - datetime.fromisoformat(job.manifest["metadata"]["creationTimestamp"])
    return [
        job.namespace or "-",
        job.name,
        status.phase or Phase.PENDING,
        f"{progress.step}/{progress.total_steps}" if progress else "-",
        f"{progress.loss:.4g}" if progress and progress.loss is not None else "-",
        ",".join(_score(metric, score) for metric, score in job.scores.items()) or "-",
        running.reason if running and running.reason not in {*Milestone} else "-",
        duration(max(0, int(age.total_seconds()))),
    ]


def show(client: Client, selector: str | None, all_namespaces: bool) -> None:
    """Prints the jobs as a table, the newest last."""
    jobs = client.list(selector, all_namespaces=all_namespaces)
    if not jobs:
        where = "any namespace" if all_namespaces else f"the namespace {client.api.namespace}"
        logging.getLogger("tunelet.cli").info("No jobs found in %s", where)
        return
    jobs.sort(key=lambda job: job.manifest["metadata"]["creationTimestamp"])
    now = datetime.now(UTC)
    rows = [_HEADER, *(_row(job, now) for job in jobs)]
    if not all_namespaces:
        rows = [row[1:] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("   ".join(map(str.ljust, row, widths)).rstrip()))
