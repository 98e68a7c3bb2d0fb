"""Compares two models' grades on the same rows, and writes every row's answers."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist, fmean, pvariance
from typing import Any

from tunelet_api.scores import Score, Scores
from tunelet_data.scoring.rows import ScoringRow

Grades = dict[str, float]
"""One answer's grades, by metric."""

_Z = NormalDist().inv_cdf(0.975)


def paired_interval(base: Sequence[float], tuned: Sequence[float]) -> tuple[float, float]:
    """Returns the 95% confidence interval of the mean of `tuned` less `base`, row by row.

    It is the normal interval after adding two rows, one as much better as a grade can be and one as much worse. For
    grades of 0 and 1 that is the method of Bonett and Price (2012). Unlike a bootstrap or a t-interval, it does not
    shrink to a point when a few rows happen to agree.
    """
    lowest = min(*base, *tuned)
    highest = max(*base, *tuned)
    is_fraction = lowest >= 0 and highest <= 1
    span = 1.0 if is_fraction else (highest - lowest) or 1.0
    differences = [after - before for before, after in zip(base, tuned, strict=True)]
    differences += [span, -span]
    center = fmean(differences)
    margin = _Z * math.sqrt(pvariance(differences) / len(differences))
    bound = 1.0 if is_fraction else math.inf
    return max(center - margin, -bound), min(center + margin, bound)


def compare(base_grades: Sequence[Grades], tuned_grades: Sequence[Grades]) -> Scores:
    """Returns each metric's two means, and the confidence interval of their difference."""
    scores = {}
    for metric in tuned_grades[0] if tuned_grades else ():
        base = [grades[metric] for grades in base_grades]
        tuned = [grades[metric] for grades in tuned_grades]
        low, high = paired_interval(base, tuned)
        scores[metric] = Score(base=fmean(base), tuned=fmean(tuned), low=low, high=high)
    return scores


def score_table(scores: Scores) -> list[str]:
    """Returns the lines of a Markdown table, aligned so that it reads well in a terminal too."""
    rows = [("metric", "base", "tuned", "change", "95% interval")]
    for metric, score in scores.items():
        base = "" if score.base is None else f"{score.base:.3f}"
        change = "" if score.base is None else f"{score.tuned - score.base:+.3f}"
        interval = "" if score.low is None or score.high is None else f"{score.low:+.3f} to {score.high:+.3f}"
        rows.append((metric, base, f"{score.tuned:.3f}", change, interval))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [" | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    lines.insert(1, " | ".join("-" * width for width in widths))
    return [f"| {line} |" for line in lines]


def write_predictions(
    path: Path,
    rows: Sequence[ScoringRow],
    base_answers: Sequence[str],
    tuned_answers: Sequence[str],
    base_grades: Sequence[Grades],
    tuned_grades: Sequence[Grades],
) -> None:
    """Writes a line of JSON for each row, with its prompt, its reference, and both models' answers and grades."""
    base = zip(base_answers, base_grades, strict=True)
    tuned = zip(tuned_answers, tuned_grades, strict=True)
    with path.open("w", encoding="utf-8") as file:
        for row, of_base, of_tuned in zip(rows, base, tuned, strict=True):
            line: dict[str, Any] = {"row": row.location, "prompt": row.prompt, "reference": row.reference}
            if row.reference_calls:
                line["referenceToolCalls"] = [call.plain() for call in row.reference_calls]
            for name, (answer, grades) in (("base", of_base), ("tuned", of_tuned)):
                line[name] = {"answer": answer, "grades": grades}
            file.write(json.dumps(line, ensure_ascii=False) + "\n")
