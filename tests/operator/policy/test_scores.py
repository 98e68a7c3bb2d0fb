"""What status says while a job scores its models, and afterwards."""

from tests.kit.fake_cluster import FakeCluster, pod
from tunelet_api.report import Artifact, Progress, Report
from tunelet_api.scores import Score

SECTIONS = {"data": {"validationFraction": 0.1}, "evaluation": {"graders": [{"type": "exact"}]}}


def scoring(step, percent):
    return Report(progress=Progress.at(step, 9, None).model_copy(update={"scoring_percent": percent}))


def test_scoring_is_named_and_counts_as_progress():
    cluster = FakeCluster(**SECTIONS)
    cluster.step(pod(0), pod(1))
    assert "the base's answers" in cluster.step(pod(0), pod(1), report=scoring(0, 0)).condition("Running").message
    first = cluster.step(pod(0), pod(1), report=scoring(9, 10))
    later = cluster.step(pod(0), pod(1), report=scoring(9, 20))
    assert later.condition("Running").reason == "Scoring"
    assert "the result's answers" in later.condition("Running").message
    assert later.last_progress_time > first.last_progress_time


def test_a_job_that_made_the_model_worse_says_so_as_it_succeeds():
    cluster = FakeCluster(**SECTIONS)
    cluster.step(pod(0), pod(1))
    scores = {"exact": Score(base=0.5, tuned=0.5), "evalLoss": Score(base=3.2, tuned=11.5)}
    status = cluster.step(pod(0), pod(1), report=Report(artifact=Artifact(uri="u", digest="d"), scores=scores))
    assert status.scores == scores
    assert status.score == "exact 0.5 -> 0.5"
    assert status.condition("Succeeded").message.endswith("made the model worse: evalLoss went from 3.2 to 11.5.")
