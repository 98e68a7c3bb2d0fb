"""`tunelet status`: prints a job's status, progress and loss curve, and can watch them."""

from collections.abc import Iterator
from datetime import UTC, datetime

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tunelet import Client
from tunelet.job import Object, status_of
from tunelet.progress import explanation
from tunelet_api.reasons import Reason
from tunelet_api.report import Export, Progress
from tunelet_api.scores import Score
from tunelet_api.status import Phase, Status, duration
from tunelet_cli.terminal import console, printable

_STALE_SECONDS = 600
_CURVE_HEIGHT = 5
_BARS = " ▁▂▃▄▅▆▇█"
_COLOURS = {Phase.SUCCEEDED: "green", Phase.FAILED: "red", Phase.TRAINING: "cyan"}


def curve(losses: list[float]) -> list[str]:
    """Draws the losses as a bar chart, and returns its lines from the top. The lowest loss gets an eighth of a line."""
    low = min(losses)
    high = max(losses)
    eighths = 8 * _CURVE_HEIGHT - 1
    heights = [1 + round(eighths * (loss - low) / ((high - low) or 1)) for loss in losses]
    lines = []
    for level in reversed(range(_CURVE_HEIGHT)):
        lines.append("".join(_BARS[min(8, max(0, height - 8 * level))] for height in heights))
    lines[0] += f"  {high:g}"
    lines[-1] += f"  {low:g}"
    return lines


def _steps(progress: Progress, eta: str | None) -> str:
    if progress.reference_percent is not None:
        return f"before step 1, the reference's log-probabilities are {progress.reference_percent}% computed"
    if progress.scoring_percent is not None:
        return f"at step {progress.step:,}, the answers are {progress.scoring_percent}% scored"
    left = f", about {eta} left" if eta else ""
    return f"step {progress.step:,} of {progress.total_steps:,} ({progress.percent}%){left}"


def _task(export: Export) -> str:
    """Returns what the export pod is doing, with how much of it is done."""
    if not export.total_bytes:
        return export.task or f"{decimal(export.converted_bytes)} to convert"
    done = export.done_bytes or 0
    return f"{export.task}: {decimal(done)} of {decimal(export.total_bytes)} ({100 * done // export.total_bytes}%)"


def _age(status: Status) -> int | None:
    """Returns the seconds since the job last made progress, for a job that should be moving."""
    if status.last_progress_time is None or status.phase in (Phase.SUCCEEDED, Phase.FAILED, Phase.SUSPENDED):
        return None
    return max(0, int((datetime.now(UTC) - datetime.fromisoformat(status.last_progress_time)).total_seconds()))


def _rewards(accuracy: float, margin: float | None) -> str:
    return f"accuracy {accuracy:.1%}" if margin is None else f"accuracy {accuracy:.1%}, margin {margin:g}"


def _progress_entries(progress: Progress, eta: str | None) -> Iterator[tuple[str, RenderableType]]:
    yield "Progress", Group(ProgressBar(progress.total_steps, progress.step, width=40), Text(""), _steps(progress, eta))
    if progress.loss is not None:
        lines = [f"{progress.loss:g}"]
        if progress.step > 1 and progress.loss_curve:
            lines += curve(progress.loss_curve)
        yield "Loss", "\n".join(lines)
    if progress.reward_accuracy is not None:
        yield "Rewards", _rewards(progress.reward_accuracy, progress.reward_margin)
    if progress.eval_loss is not None:
        exact = "" if progress.exact_match is None else f"; {progress.exact_match:.1%} exact match"
        best = f"the best is {progress.best_eval_loss:g}, at step {progress.best_step:,}"
        summary = f"loss {progress.eval_loss:g}; {best}{exact}"
        if progress.eval_reward_accuracy is not None:
            summary += f"; reward {_rewards(progress.eval_reward_accuracy, progress.eval_reward_margin)}"
        yield "Validation", summary
    if progress.tokens_per_second and progress.peak_memory_bytes:
        memory = f"{progress.peak_memory_bytes / 2**30:.1f} GiB"
        yield "Speed", f"{progress.tokens_per_second:,} tokens/s, with a peak memory of {memory} per rank"


def _score(metric: str, score: Score) -> str:
    if score.base is None:
        return f"{metric} {score.tuned:.4g}"
    text = f"{metric} {score.tuned:.4g}; the base has {score.base:.4g}"
    if score.low is not None and score.high is not None:
        text += f"; the difference is {score.low:+.3g} to {score.high:+.3g} (95% CI)"
    return text


def _entries(job: Object, status: Status) -> Iterator[tuple[str, RenderableType]]:
    age = _age(status)
    if age is not None:
        stale = status.phase == Phase.TRAINING and age > _STALE_SECONDS
        advice = "; `tunelet doctor --cluster` checks that the operator runs" if stale else ""
        yield "Last change", f"{duration(age)} ago{advice}"
    if status.progress:
        yield from _progress_entries(status.progress, status.eta)
    if status.scores:
        yield "Scores", "\n".join(_score(metric, score) for metric, score in status.scores.items())
    if status.published:
        yield "Published", "\n".join(f"{pushed.uri}  {pushed.digest}" for pushed in status.published)
    if status.export and status.phase != Phase.SUCCEEDED:
        needs = f"{decimal(status.export.memory_bytes)} of memory and {decimal(status.export.disk_bytes)} of disk"
        yield "Export", f"{_task(status.export)}\nIts pod has no GPUs, and needs {needs}."
    if status.data:
        data = status.data
        counts = f"{data.examples:,} examples of {data.rows:,} rows"
        skipped = f", {data.skipped:,} skipped" if data.skipped else ""
        yield "Data", f"{counts}; {data.truncated:,} truncated, {data.dropped:,} dropped{skipped}"
    checkpointed = status.condition("Checkpointed")
    if checkpointed:
        yield "Checkpoint", checkpointed.message
    if status.restarts:
        limit = job["spec"]["run"]["backoffLimit"]
        resumed = f"; resumed from step {status.resumed_from_step:,}" if status.resumed_from_step else ""
        later = f"; the next attempt is at {status.retry_at}" if status.retry_at else ""
        yield "Restarts", f"{status.restarts}, with {status.retries} of {limit} retries in use{later or resumed}"
    for notice in status.notices or ():
        yield "Notice", notice
    # With `ftj/`, since `pull` creates a folder of the job's name, which a bare name would then refer to.
    name = f"ftj/{job['metadata']['name']} -n {job['metadata']['namespace']}"
    running = status.condition("Running")
    if status.phase == Phase.SUCCEEDED:
        yield "Next", f"tunelet pull {name}\ntunelet generate {name}"
    elif status.phase == Phase.FAILED and running and running.reason != Reason.INVALID_SPEC:
        yield "Next", f"tunelet logs {name}"


def view(job: Object) -> RenderableType:
    """Renders a job's status as a heading, a summary and a table."""
    status = status_of(job)
    phase = status.phase or Phase.PENDING
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for title, content in _entries(job, status):
        table.add_row(title, Text(printable(content)) if isinstance(content, str) else content)
    head = Text.assemble((job["metadata"]["name"], "bold"), "  ", (phase, f"bold {_COLOURS.get(phase, 'yellow')}"))
    summary = printable(explanation(status))
    if table.rows:
        summary += "\n"
    return Group(head, Text(summary), table)


def _line(job: Object) -> str:
    """Returns the status in one line, for output that is not a terminal."""
    status = status_of(job)
    if status.phase == Phase.TRAINING and status.progress and status.progress.loss is not None:
        age = _age(status) or 0
        # The age is rounded down coarsely, since every change of the line is printed.
        stale = f", unchanged for {duration(age - age % _STALE_SECONDS)}" if age > _STALE_SECONDS else ""
        return f"Training: {_steps(status.progress, status.eta)}, loss {status.progress.loss:g}{stale}"
    if status.phase == Phase.PUBLISHING and status.export and status.export.task:
        return f"Publishing: {_task(status.export)}"
    return printable(f"{status.phase or Phase.PENDING}: {explanation(status)}")


def show(client: Client, name: str, watch: bool) -> int:
    """Prints a job's status, and returns the exit code: 1 if the job was watched and has failed."""
    screen = console()
    if not watch:
        job = client.get(name)
    elif screen.is_terminal:
        with Live(console=screen, auto_refresh=False, transient=True) as live:
            for job in client.watch(name):
                live.update(view(job.manifest), refresh=True)
    else:
        last_line = ""
        for job in client.watch(name):
            line = _line(job.manifest)
            if line != last_line:
                print(line, flush=True)
                last_line = line
    screen.print(view(job.manifest))
    return int(watch and job.status.holds("Failed"))
