"""Runs a user's `grade` function in a child process, with a bare environment and a time limit.

That keeps a mistake from harming the trainer. It is no sandbox: the function can do what the trainer's container can.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Grader
from tunelet_data.scoring.graders import parse_answer, parse_calls
from tunelet_data.scoring.rows import ScoringRow

_PROGRAM = Path(__file__).with_name("python_child.py")
_INHERITED = ("PATH", "PYTHONPATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "TZ")
_LOADING_SECONDS = 120  # The code may import large libraries.


def _arguments(row: ScoringRow, answer: str) -> dict[str, Any]:
    calls, reference_calls = parse_calls(row, answer)
    return {
        "answer": parse_answer(row, answer).content,
        "reference": row.reference,
        "prompt": row.prompt,
        "tool_calls": [call.plain() for call in calls],
        "reference_tool_calls": [call.plain() for call in reference_calls],
    }


def python_grades(
    grader: Grader, rows: Sequence[ScoringRow], answers: Sequence[str], on_progress: Callable[[], None]
) -> Iterator[float]:
    """Yields the function's grade for each answer. It calls `on_progress` every second while it waits."""
    with tempfile.TemporaryDirectory(prefix="tunelet-grader-", ignore_cleanup_errors=True) as home:
        # A file, since writing to a pipe would block on a child that hangs.
        with tempfile.TemporaryFile("w+", encoding="ascii") as requests:
            print(json.dumps(grader.code), file=requests)
            for row, answer in zip(rows, answers, strict=True):
                print(json.dumps(_arguments(row, answer)), file=requests)
                on_progress()
            requests.seek(0)
            inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
            child = subprocess.Popen(
                [sys.executable, "-P", "-u", str(_PROGRAM), str(os.getpid())],
                stdin=requests,
                stdout=subprocess.PIPE,
                bufsize=0,  # `select` cannot see into a buffer.
                cwd=home,
                env=inherited | {"HOME": home, "TMPDIR": home, "PYTHONHASHSEED": "0", "CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,
            )
        with child:
            try:
                timeout = grader.resolved_timeout_seconds
                _reply(child, f"The grader {grader.metric} does not load", max(timeout, _LOADING_SECONDS), on_progress)
                for row in rows:
                    yield _reply(child, f"The grader {grader.metric} fails on {row.location}", timeout, on_progress)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)  # With whatever it has started.


def _reply(child: subprocess.Popen[bytes], failure: str, seconds: int, on_progress: Callable[[], None]) -> float:
    """Returns the child's next grade. `failure` begins the message of any error."""
    assert child.stdout
    deadline = time.monotonic() + seconds
    while not select.select([child.stdout], [], [], 1)[0]:
        on_progress()
        if child.poll() is not None:  # A process that it has forked still holds the pipe.
            break
        if time.monotonic() > deadline:
            child.send_signal(signal.SIGALRM)  # It replies with the line that it is in, unless that is stuck in C.
            is_answered = select.select([child.stdout], [], [], 1)[0]
            line = json.loads(child.stdout.readline() or "{}").get("line") if is_answered else None
            where = f"line {line}: " if line else ""
            raise JobError(Reason.GRADER_FAILED, f"{failure}: {where}it takes over {seconds} s; see timeoutSeconds")
    text = child.stdout.readline() if select.select([child.stdout], [], [], 0)[0] else b""
    if not text:
        with suppress(subprocess.TimeoutExpired):
            child.wait(5)
        raise JobError(Reason.GRADER_FAILED, f"{failure}: its process ended with code {child.returncode}")
    reply = json.loads(text)
    if "error" in reply:
        where = f"line {reply['line']}: " if reply["line"] else ""
        raise JobError(Reason.GRADER_FAILED, f"{failure}: {where}{reply['error']}")
    return float(reply["grade"])
