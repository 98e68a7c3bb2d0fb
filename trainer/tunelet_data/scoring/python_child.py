"""The child process of `python_grader.py`. It imports nothing of Tunelet's, so that it starts at once.

It reads JSON lines: the code, then each row's arguments. It replies to each with a grade, or an error and its line.
"""

import inspect
import json
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NoReturn

_FILE_NAME = "<grader>"
_MAX_GRADE = 1e100  # The square of a grade must be finite too.


class _Timeout(BaseException):
    """No `Exception`, which the user's code may catch."""


def _interrupt(*_: object) -> NoReturn:
    raise _Timeout


def _exit_without(parent: int) -> None:
    """Ends the process group once the parent is gone. A killed trainer cannot."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def _as_grade(result: Any) -> float:
    if not hasattr(result, "__float__") or math.isnan(result) or abs(float(result)) > _MAX_GRADE:
        raise TypeError(f"grade must return a bool or a finite number, not {result!r:.80}")
    return float(result)


def _grades(requests: Iterable[str]) -> Iterator[float]:
    """Yields 0 once the code has loaded, and then each row's grade."""
    values = map(json.loads, requests)
    module = sys.modules["grader"] = ModuleType("grader")
    exec(compile(next(values), _FILE_NAME, "exec"), vars(module))
    parameters = inspect.signature(module.grade).parameters
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    yield 0
    for arguments in values:
        wanted = {name: value for name, value in arguments.items() if takes_all or name in parameters}
        yield _as_grade(module.grade(**wanted))


def main() -> None:
    # The user's code gets neither stream: it reads nothing, and what it prints goes to the log.
    requests = os.fdopen(os.dup(0))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    signal.signal(signal.SIGALRM, _interrupt)
    threading.Thread(target=_exit_without, args=[int(sys.argv[1])], daemon=True).start()
    try:
        for grade in _grades(requests):
            print(json.dumps({"grade": grade}), file=replies, flush=True)
    except BaseException as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _FILE_NAME]
        reply = {"error": f"{type(error).__name__}: {error!s:.500}", "line": lines[-1] if lines else None}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
