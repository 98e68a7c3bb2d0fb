import pytest

from tests.kit.manifests import spec_of
from tunelet_api.early_stopping import Patience
from tunelet_api.gate import headline, missed_thresholds, regression_notice, unreachable_notices
from tunelet_api.scores import Score
from tunelet_api.spec import EarlyStopping
from tunelet_api.stored import Baseline, StepMetrics

SCORES = {"exact": Score(base=0.8, tuned=0.85, low=-0.01, high=0.1), "evalLoss": Score(base=2.0, tuned=1.5)}


def gated(*gate):
    return spec_of(data={"validationFraction": 0.1}, evaluation={"gate": list(gate)})


@pytest.mark.parametrize(
    ("threshold", "missed"),
    [
        ({"metric": "exact", "atLeast": 0.85, "atMost": 0.85, "overBase": 0.05}, []),
        ({"metric": "exact", "atLeast": 0.9}, ["exact is 0.85, and must be at least 0.9"]),
        ({"metric": "exact", "overBase": 0.06}, ["exact went from 0.8 to 0.85, and must improve by 0.06"]),
        ({"metric": "evalLoss", "overBase": 0.5}, []),
        ({"metric": "evalLoss", "overBase": 0.6}, ["evalLoss went from 2 to 1.5, and must improve by 0.6"]),
        ({"metric": "evalLoss", "atMost": 0}, ["evalLoss is 1.5, and must be at most 0"]),
        ({"metric": "number", "atLeast": 0}, ["it was not scored on number"]),
    ],
)
def test_a_threshold_passes_at_its_value_and_names_what_it_misses(threshold, missed):
    assert missed_thresholds(gated(threshold), SCORES) == missed


def test_an_unknown_base_never_passes_a_comparison():
    spec = gated({"metric": "evalLoss", "overBase": -9})
    assert missed_thresholds(spec, {"evalLoss": Score(tuned=1)}) == ["the base has no evalLoss to compare with"]


def test_a_grader_counts_as_worse_only_beyond_its_interval():
    assert regression_notice(SCORES | {"json": Score(base=0.6, tuned=0.5, low=-0.3, high=0.1)}) is None
    worse = SCORES | {"json": Score(base=0.6, tuned=0.4, low=-0.3, high=-0.1)}
    assert regression_notice(worse) == "Training made the model worse: json went from 0.6 to 0.4"


def test_the_headline_is_the_gates_first_metric():
    assert headline(gated({"metric": "exact", "atLeast": 0}), SCORES) == "exact 0.8 -> 0.85"
    assert headline(gated(), SCORES) == "evalLoss 2 -> 1.5"
    assert headline(gated(), {}) is None


@pytest.mark.parametrize(
    ("losses", "min_delta", "ends"),
    [
        ([3.5, 3.1], 0, True),
        ([3.5, None, 2.9], 0, False),
        ([2, 2.1, 1.9, 2], 0, False),
        ([2, 1.95, 1.92], 0.1, True),
        ([2, 1.95, 1.89], 0.1, False),
        ([3.5, 3.1, None], 0, False),
    ],
)
def test_patience_counts_evaluations_from_step_0(losses, min_delta, ends):
    others = dict.fromkeys(("loss", "grad_norm", "learning_rate", "tokens", "supervised_tokens", "seconds"), 1)
    history = [StepMetrics(step=step, eval_loss=loss, **others) for step, loss in enumerate(losses, 1)]
    settings = EarlyStopping.model_validate({"patience": 2, "minDelta": min_delta})
    assert Patience(settings, Baseline(metrics={"evalLoss": 3}), history).has_run_out == ends


@pytest.mark.parametrize(
    ("threshold", "count"),
    [
        ({"metric": "exact", "atLeast": 80}, 1),
        ({"metric": "exact", "atLeast": 0.9, "atMost": 0.1}, 1),
        ({"metric": "exact", "atLeast": 1}, 0),
        ({"metric": "evalLoss", "overBase": 2}, 0),
    ],
)
def test_a_threshold_that_no_model_can_meet_gets_a_notice(threshold, count):
    assert len(unreachable_notices(gated(threshold))) == count


def test_a_near_miss_shows_the_digits_that_differ():
    scores = {"exact": Score(base=0.7, tuned=2 / 3)}
    assert missed_thresholds(gated({"metric": "exact", "atLeast": 0.6667, "overBase": 0}), scores) == [
        "exact is 0.6666666667, and must be at least 0.6667",
        "exact went from 0.7 to 0.6667, and may not get worse",
    ]
