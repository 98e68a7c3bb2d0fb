"""What `tunelet status` prints for the status that the operator writes."""

from datetime import UTC, datetime

from rich.console import Console

from tests.kit.fake_cluster import START, FakeCluster, pod
from tunelet_api.report import Progress, Published, Report, loss_curve
from tunelet_api.scores import Score
from tunelet_api.stored import StepMetrics
from tunelet_cli.cluster.status import curve, view


def test_the_curve_has_the_mean_of_each_interval_and_falls_with_the_loss():
    assert loss_curve([0, 4, 6, 7]) == [4, 2, 1]
    assert loss_curve([step * (step + 1) / 2 for step in range(81)])[::39] == [1.5, 79.5]
    assert curve([4, 2, 1]) == ["█    4", "█  ", "█  ", "█▆ ", "██▁  1"]


def shown(job):
    console = Console(record=True, width=120)
    console.print(view(job))
    return console.export_text()


def test_figures_that_the_operator_has_not_updated_show_their_age():
    cluster = FakeCluster(run={"backoffLimit": 3})
    cluster.second = int((datetime.now(UTC) - START).total_seconds()) - 2 * 3600 - 5 * 60 - 2
    cluster.step(pod(0), pod(1), report=Report(progress=Progress.at(3, 9, 1.0)))
    cluster.step(pod(0), pod(1), report=Report(progress=Progress.at(3, 9, 1.0)), after=60)
    assert "2h5m ago; `tunelet doctor --cluster`" in shown(cluster.owner)

    cluster.step(pod(0), pod(1), report=Report(progress=Progress.at(4, 9, 1.0)), after=2 * 3600)
    assert "Last change  4m" in shown(cluster.owner)
    assert "doctor" not in shown(cluster.owner)


def test_what_a_pod_reports_stays_text():
    cluster = FakeCluster(run={"backoffLimit": 3})
    progress = Progress.at(3, 9, 1.0).model_copy(update={"loss_curve": [1, 1, 1]})
    cluster.step(pod(0), pod(1), report=Report(progress=progress, notices=["[bold]\x1b[2J:fire:"]))
    printed = shown(cluster.owner)
    assert "[bold]\\x1b[2J:fire:" in printed
    assert "step 3 of 9 (33%)" in printed


def test_a_preference_job_shows_its_reference_pass_and_then_its_rewards():
    cluster = FakeCluster(run={"backoffLimit": 3})
    computing = Progress.at(0, 9, None).model_copy(update={"reference_percent": 40})
    cluster.step(pod(0), pod(1), report=Report(progress=computing))
    assert "Computing the reference's log-probabilities" in shown(cluster.owner)
    assert "40% computed" in shown(cluster.owner)

    line = {"step": 1, "loss": 0.5, "gradNorm": 1, "learningRate": 1, "tokens": 9, "supervisedTokens": 4, "seconds": 1}
    line |= {"rewardAccuracy": 0.75, "rewardMargin": 0.5, "evalLoss": 0.6, "evalRewardAccuracy": 0.625}
    progress = Progress.after([StepMetrics.model_validate(line)], 9)
    cluster.step(pod(0), pod(1), report=Report(progress=progress), after=60)
    printed = shown(cluster.owner)
    assert "accuracy 75.0%, margin 0.5" in printed
    assert "reward accuracy 62.5%" in printed
    assert "computed" not in printed


def test_the_scores_and_what_is_published_are_shown():
    cluster = FakeCluster(run={"backoffLimit": 3})
    scores = {"exact": Score(base=0.125, tuned=0.85, low=0.65, high=0.8), "evalRewardAccuracy": Score(tuned=0.7)}
    published = [Published(uri="oci://registry/intents:1", digest="sha256:abc")]
    cluster.step(pod(0), pod(1), report=Report(scores=scores, published=published))
    printed = shown(cluster.owner)
    assert "exact 0.85; the base has 0.125; the difference is +0.65 to +0.8 (95% CI)" in printed
    assert "evalRewardAccuracy 0.7" in printed
    assert "oci://registry/intents:1  sha256:abc" in printed
    assert printed.count("Published") == 1
