"""A job's progress bar: redrawn in a terminal or a notebook, and a line for each change anywhere else."""

import html
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from tunelet.job import FineTuneJob
from tunelet_api.reasons import Milestone
from tunelet_api.status import Phase, Status

Show = Callable[[FineTuneJob], None]

_UNSEEN = "The operator has not seen this job yet. If that lasts, check that it runs and serves this namespace."


def explanation(status: Status) -> str:
    """Returns what the job is doing or, if something is wrong, the reason and the fix."""
    running = status.condition("Running")
    if running is None:
        return _UNSEEN
    return running.message if running.reason in {*Milestone} else f"{running.reason}: {running.message}"


def summary(status: Status) -> str:
    """Returns the status in one line."""
    progress = status.progress
    if status.holds("Running") and progress and progress.scoring_percent is not None:
        return f"Scoring: {progress.scoring_percent}% of the answers, at step {progress.step:,}"
    if status.phase == Phase.TRAINING and progress and progress.loss is not None:
        left = f", about {status.eta} left" if status.eta else ""
        return f"Training: step {progress.step:,} of {progress.total_steps:,}{left}, loss {progress.loss:g}"
    return f"{status.phase or Phase.PENDING}: {explanation(status)}"


def _percent(status: Status) -> int:
    return status.progress.percent if status.progress else 0


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _notebook_bar() -> Show:
    """Returns a bar of plain HTML, which needs no widget extension and stays in the saved notebook."""
    handle = sys.modules["IPython.display"].DisplayHandle()
    shown = None

    def show(job: FineTuneJob) -> None:
        nonlocal shown
        text = f"{job.name} {summary(job.status)}"
        bar = f'<progress value="{_percent(job.status)}" max="100"></progress> {html.escape(text)}'
        if bar != shown:
            draw = handle.update if shown else handle.display
            draw({"text/html": bar, "text/plain": text}, raw=True)
        shown = bar

    return show


def _lines() -> Show:
    shown = None

    def show(job: FineTuneJob) -> None:
        nonlocal shown
        line = f"{job.name} {summary(job.status)}"
        if line != shown:
            print(line, file=sys.stderr, flush=True)
        shown = line

    return show


@contextmanager
def _terminal_bar(console: Console) -> Iterator[Show]:
    columns = BarColumn(20), TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold"))
    with Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("")

        def show(job: FineTuneJob) -> None:
            text = f"{job.name} {summary(job.status)}"
            bar.update(task, description=text, completed=_percent(job.status), refresh=True)

        yield show


@contextmanager
def display(quiet: bool) -> Iterator[Show]:
    """Yields the function that shows a job's state, on stderr or in the notebook's cell."""
    console = Console(stderr=True, emoji=False)
    if quiet:
        yield lambda job: None
    elif _in_notebook():
        yield _notebook_bar()
    elif console.is_terminal:
        with _terminal_bar(console) as show:
            yield show
    else:
        yield _lines()
