"""The confidence interval, against its published formula and its true coverage."""

import random
from math import comb

import pytest

from tunelet_data.scoring.results import compare, paired_interval, score_table


def grades(better, worse, both_right, both_wrong=0):
    pairs = [(0, 1)] * better + [(1, 0)] * worse + [(1, 1)] * both_right + [(0, 0)] * both_wrong
    return [base for base, _ in pairs], [tuned for _, tuned in pairs]


def formula_of_bonett_and_price(better, worse, rows):
    up = (better + 1) / (rows + 2)
    down = (worse + 1) / (rows + 2)
    margin = 1.959964 * ((up + down - (up - down) ** 2) / (rows + 2)) ** 0.5
    return max(up - down - margin, -1), min(up - down + margin, 1)


@pytest.mark.parametrize(("better", "worse", "same"), [(1, 7, 13), (0, 0, 5), (1, 0, 0), (300, 20, 180)])
def test_for_grades_of_0_and_1_it_is_the_interval_of_bonett_and_price(better, worse, same):
    expected = formula_of_bonett_and_price(better, worse, better + worse + same)
    assert paired_interval(*grades(better, worse, same)) == pytest.approx(expected)


@pytest.mark.parametrize("rows", [5, 10, 30])
def test_it_covers_the_true_change_of_0_and_1_grades_even_for_few_rows(rows):
    outcomes = [(better, worse) for better in range(rows + 1) for worse in range(rows + 1 - better)]
    intervals = {outcome: paired_interval(*grades(*outcome, rows - sum(outcome))) for outcome in outcomes}
    coverages = []
    for up, down in [(0.02, 0.02), (0.1, 0), (0.1, 0.1), (0.3, 0.05), (0.5, 0.2), (0.4, 0.4), (0.9, 0.01)]:
        coverage = 0
        for (better, worse), (low, high) in intervals.items():
            ways = comb(rows, better) * comb(rows - better, worse)
            if low <= up - down <= high:
                coverage += ways * up**better * down**worse * (1 - up - down) ** (rows - better - worse)
        coverages.append(coverage)
    assert min(coverages) > 0.9
    assert sum(coverages) / len(coverages) > 0.95


@pytest.mark.parametrize("rows", [5, 200])
def test_it_covers_the_true_change_of_any_numbers_and_is_not_much_wider_than_needed(rows):
    rng = random.Random(0)
    covered = 0
    for _ in range(400):
        base = [rng.gauss(50, 10) for _ in range(rows)]
        low, high = paired_interval(base, [grade + rng.gauss(3, 10) for grade in base])
        covered += low <= 3 <= high
    assert covered / 400 > 0.93
    if rows == 200:
        assert high - low < 1.5 * (2 * 1.96 * 10 / rows**0.5)


def test_the_table_has_the_means_and_the_interval():
    base, tuned = ([{"exact": grade} for grade in model] for model in grades(1, 7, 1, 12))
    assert score_table(compare(base, tuned)) == [
        "| metric | base  | tuned | change | 95% interval     |",
        "| ------ | ----- | ----- | ------ | ---------------- |",
        "| exact  | 0.381 | 0.095 | -0.286 | -0.508 to -0.013 |",
    ]
