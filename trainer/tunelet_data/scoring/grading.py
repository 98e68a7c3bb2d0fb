"""Grades generated answers."""

from collections.abc import Callable, Iterator, Sequence

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Grader
from tunelet_data.chat.limits import TimeLimitExceeded, time_limit
from tunelet_data.scoring.graders import BUILT_IN, UnusableReferenceError, parse_calls
from tunelet_data.scoring.python_grader import python_grades
from tunelet_data.scoring.results import Grades
from tunelet_data.scoring.rows import ScoringRow

MAX_SECONDS = 10
"""The CPU time of a built-in grader for one answer. A user's pattern can backtrack for ever."""


def grade(
    graders: Sequence[Grader],
    rows: Sequence[ScoringRow],
    answers: Sequence[str],
    on_progress: Callable[[], None] = lambda: None,
) -> list[Grades]:
    """Returns each answer's grades. Call it from the main thread, where the time limit works."""
    grades: list[Grades] = [{} for _ in rows]
    for grader in graders if rows else ():
        if grader.type == "python":
            values = python_grades(grader, rows, answers, on_progress)
        else:
            values = _built_in_grades(grader, rows, answers)
        for row_grades, value in zip(grades, values, strict=True):
            row_grades[grader.metric] = value
            on_progress()
    return grades


def check_references(graders: Sequence[Grader], rows: Sequence[ScoringRow]) -> list[str]:
    """Raises what the built-in graders would raise after training. Returns notices about graders that cannot tell much.

    It runs no user's code, so `stage` may call it.
    """
    grade([grader for grader in graders if grader.type != "python"], rows, [""] * len(rows))
    notices = []
    for grader in graders:
        if grader.type == "toolCall" and not any(parse_calls(row, "")[1] for row in rows):
            notices.append(f"No reference has a tool call, so the grader {grader.metric} passes any answer without one")
    return notices


def _built_in_grades(grader: Grader, rows: Sequence[ScoringRow], answers: Sequence[str]) -> Iterator[float]:
    check = BUILT_IN[grader.type](grader)
    for row, answer in zip(rows, answers, strict=True):
        try:
            with time_limit(MAX_SECONDS):
                is_right = check(row, answer)
        except UnusableReferenceError as error:
            cause = f"The grader {grader.metric} cannot grade {row.location}: its reference {error}"
            raise JobError(Reason.GRADER_FAILED, cause) from None
        except TimeLimitExceeded:
            cause = f"The grader {grader.metric} takes over {MAX_SECONDS} s for {row.location}; simplify its pattern"
            raise JobError(Reason.GRADER_FAILED, cause) from None
        yield float(is_right)
