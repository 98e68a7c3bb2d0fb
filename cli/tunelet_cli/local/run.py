"""`tunelet run`: one attempt, with a local pod for each of `parallel.nodes`."""

import json
import os
import signal
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tunelet_api.placement import Placement
from tunelet_api.reasons import Reason
from tunelet_api.report import Failure, Outcome, Report, root_cause
from tunelet_api.spec import FineTuneJob
from tunelet_cli.local.limits import usable_cores, usable_memory
from tunelet_cli.local.pod import LocalExportPod, LocalPod
from tunelet_cli.local.ports import free_port
from tunelet_cli.terminal import printable
from tunelet_pod.process import failure_of

_INTERNAL_ERRORS = (Reason.CRASHED, Reason.PEER_LOST, Reason.EXPORT_INVALID)


def placements(job: FineTuneJob, root: Path, cpu: bool = False) -> list[Placement]:
    """Creates a work directory under `root` for each node, and returns the nodes' placements.

    With `cpu` they ask for no GPU, whatever `resources.limits` says.
    """
    nodes = job.spec.parallel.nodes
    run_id = uuid.uuid4().hex
    job_file = root / "job.json"
    job_file.write_text(json.dumps(job.for_pods()), encoding="utf-8")
    port = free_port()
    return [
        Placement(
            job_file=job_file,
            work_dir=Path(tempfile.mkdtemp(prefix=f"node-{node}-", dir=root)),
            owner=run_id,
            attempt=0,
            gang=run_id,
            node=node,
            master_address="127.0.0.1",
            master_port=port,
            cpus=max(1, usable_cores() // nodes),
            gpus=0 if cpu else job.spec.resources.gpus,
            memory=usable_memory() // nodes,
            stall_seconds=job.spec.run.stall_seconds,
            # The workers free the GPUs when they exit, so `auto` would gain nothing.
            export_pod="always" if job.spec.export_pod_choice == "always" else "never",
            outcome_file=root / f"outcome-{node}.json",
            shared_host=True,
        )
        for node in range(nodes)
    ]


def _export_placement(pod_zero: Placement, root: Path) -> Placement:
    """Returns the export pod's placement. As on a cluster, it has an empty work directory and is a gang of its own."""
    work_dir = Path(tempfile.mkdtemp(prefix="export-", dir=root))
    return pod_zero.model_copy(update={"work_dir": work_dir, "gang": uuid.uuid4().hex, "gpus": 0})


def _print_line(console: Console, line: str) -> None:
    """Prints a line, ignoring errors: if a log file on a full disk stopped the relay, the pods would block."""
    with suppress(OSError):
        if console.is_terminal:
            console.out(printable(line))
        else:  # rich would keep each line that it failed to write, and try them all again.
            os.write(sys.stderr.fileno(), f"{printable(line)}\n".encode(console.encoding, "backslashreplace"))


def _relay(descriptor: int, console: Console) -> None:
    with os.fdopen(descriptor, errors="replace") as lines:
        for line in lines:
            _print_line(console, line.removesuffix("\n"))


def _supervise(pods: list[LocalPod], signals: list[int], console: Console) -> None:
    """Returns when all pods have ended. The first signal or failure stops them gracefully; a second signal kills."""
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    deadline = None
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("staging", total=None)
        while any(pod.thread.is_alive() for pod in pods):
            if deadline is None and (signals or any(pod.failure for pod in pods)):
                deadline = time.monotonic() + pods[0].work.job.spec.run.grace_period_seconds
                if signals:
                    _print_line(console, "Stopping after this step. Press Ctrl-C again to stop without a checkpoint.")
                for pod in pods:
                    pod.stop()
            if any(pod.failure and pod.work.waiting_checkpoints() for pod in pods):
                for pod in pods:  # They would wait for a checkpoint that will never get that pod's shards.
                    pod.abandon()
            if len(signals) > 1 or (deadline and time.monotonic() > deadline):
                for pod in pods:
                    pod.kill()
            report = pods[0].work.report()
            progress = report.progress
            if report.export and report.export.task:
                export = report.export
                bar.update(task, description=export.task, completed=export.done_bytes, total=export.total_bytes)
            elif progress and progress.scoring_percent is not None:
                bar.update(task, description="scoring", completed=progress.scoring_percent, total=100)
            elif progress:
                state = "loading" if progress.loss is None else f"loss {progress.loss}"
                bar.update(task, description=state, completed=progress.step, total=progress.total_steps)
            time.sleep(0.1)


def _on_hangup(signals: list[int]) -> None:
    """Stops gracefully when the terminal closes.

    Writing to it would fail from here on. Both it and the shell send SIGHUP, which must not count as a second signal.
    """
    with Path(os.devnull).open("wb") as devnull:
        for descriptor in (sys.stdout.fileno(), sys.stderr.fileno()):
            os.dup2(devnull.fileno(), descriptor)
    if not signals:
        signals.append(signal.SIGHUP)


def _run_pods(pods: list[LocalPod], signals: list[int], console: Console) -> tuple[Report, Failure | None]:
    """Runs the pods to their end. Returns pod 0's last report, and the root cause of any failure."""
    for pod in pods:
        pod.thread.start()
    _supervise(pods, signals, console)
    for pod in pods:
        pod.kill()
    return pods[0].work.report(), root_cause(pod.failure for pod in pods if pod.failure)


def _attempt(
    job: FineTuneJob, directory: Path, cpu: bool, signals: list[int], console: Console
) -> tuple[Report, Failure | None]:
    """Runs the training pods and then, if they ask for it, the export pod. Returns what `_run_pods` does."""
    log_reader, log = os.pipe()
    relay = threading.Thread(target=_relay, args=(log_reader, console), daemon=True)
    relay.start()
    try:
        with tempfile.TemporaryDirectory(prefix="tunelet-", ignore_cleanup_errors=True) as root:
            pods = [LocalPod(placement, directory, log) for placement in placements(job, Path(root), cpu)]
            report, failure = _run_pods(pods, signals, console)
            if report.export is None:
                return report, failure
            export_pod = LocalExportPod(_export_placement(pods[0].work.placement, Path(root)), directory, log)
            exported, failure = _run_pods([export_pod], signals, console)
            report.artifact = exported.artifact
            report.published = exported.published
            report.scores = exported.scores or report.scores
            report.notices = list(dict.fromkeys([*(exported.notices or ()), *(report.notices or ())])) or None
            return report, failure
    except OSError as error:
        return Report(), failure_of(error, "tunelet run")
    finally:
        os.close(log)
        relay.join(timeout=2)


def train(job: FineTuneJob, directory: Path, cpu: bool) -> tuple[Outcome, list[int]]:
    """Runs the job, and returns its outcome and the signals that stopped it. With `cpu` the programs see no GPU."""
    if cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    console = Console(stderr=True, highlight=False)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        signal.signal(signal.SIGHUP, lambda _number, _frame: _on_hangup(signals))
    report, failure = _attempt(job, directory, cpu, signals, console)
    if failure and failure.reason == Reason.CHECKPOINT_SKIPPED and not signals:
        report, failure = _attempt(job, directory, cpu, signals, console)
    if report.artifact:
        return Outcome(report=report), signals
    return Outcome(report=report, failure=failure), signals


def run_job(job: FineTuneJob, directory: Path, cpu: bool = False) -> int:
    """Runs the job, prints its result's URI and returns the exit code."""
    outcome, signals = train(job, directory, cpu)
    report = outcome.report
    failure = outcome.failure
    console = Console(stderr=True, highlight=False)
    if report.artifact:
        print(printable(report.artifact.uri))
        return 0
    assert failure, "pod 0 ends with an artifact or a failure"
    if failure.reason == Reason.INTERRUPTED or (signals and failure.reason == Reason.PEER_LOST):
        stored = f"Step {report.checkpoint.step} is stored" if report.checkpoint else "No step is stored"
        _print_line(console, f"Stopped. {stored}; run the same command to resume.")
        return 128 + (signals[0] if signals else signal.SIGTERM)
    hint = " On this machine, TMPDIR chooses the disk." if failure.reason == Reason.OUT_OF_DISK else ""
    _print_line(console, f"error: {failure.reason}: {failure.message}{hint}")
    return os.EX_SOFTWARE if failure.reason in _INTERNAL_ERRORS else 1
