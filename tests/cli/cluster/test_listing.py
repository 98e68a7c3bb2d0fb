"""What `tunelet list` prints."""

from datetime import UTC, datetime, timedelta

from tests.kit.api_server import ApiServer
from tests.kit.fake_cluster import FakeCluster, pod, unscheduled
from tests.kit.local import tunelet
from tunelet_api.report import Progress, Report
from tunelet_api.scores import Score


def stored(name, hours, *pods, report=None):
    cluster = FakeCluster()
    cluster.step(*pods, report=report)
    created = datetime.now(UTC) - timedelta(hours=hours)
    cluster.owner["metadata"] |= {"name": name, "creationTimestamp": created.isoformat()}
    return cluster.owner


def test_the_jobs_of_all_pages_are_listed_by_age_with_their_scores_or_what_they_wait_for(tmp_path):
    report = Report(progress=Progress.at(3, 9, 1.25), scores={"exact": Score(base=0.125, tuned=0.85)})
    first = {"items": [stored("a", 1, unscheduled(0), unscheduled(1))], "metadata": {"continue": "next"}}
    second = {"items": [stored("b", 2, pod(0), pod(1), report=report)]}
    with ApiServer(tmp_path) as server:
        server.answers["ml/finetunejobs"] = lambda request: second if "continue=next" in request.path else first
        server.answers["idle/finetunejobs"] = {"items": []}
        table = tunelet("list", "--kubeconfig", server.kubeconfig()).stdout
        empty = tunelet("list", "--kubeconfig", server.kubeconfig(), "-n", "idle")
    assert table.splitlines() == [
        "NAME   PHASE      STEP   LOSS   SCORES              REASON          AGE",
        "b      Training   3/9    1.25   exact=0.125->0.85   -               2h0m",
        "a      Pending    -      -      -                   Unschedulable   1h0m",
    ]
    assert empty.stdout == ""
    assert "No jobs found in the namespace idle" in empty.stderr
