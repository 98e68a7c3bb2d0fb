"""Admission and eviction by Kueue."""

from tests.kit.fake_cluster import FakeCluster, pod, running
from tunelet_api.defaults import QUEUE_LABEL


def test_an_eviction_by_kueue_is_noticed_even_after_its_pods_have_gone():
    cluster = FakeCluster(labels={QUEUE_LABEL: "gpus"}, run={"backoffLimit": 0})
    cluster.jobs[0]["spec"]["suspend"] = False
    cluster.step(pod(0), pod(1))
    cluster.jobs[0]["spec"]["suspend"] = True
    status = cluster.step()
    assert running(status).reason == "Interrupted"
    assert status.restarts == 1
    assert status.retries == 0
    assert running(cluster.step()).reason == "Queued"
    assert cluster.attempts == [1]


def test_a_waiting_job_moves_to_another_queue_and_a_running_one_stays():
    cluster = FakeCluster(labels={QUEUE_LABEL: "gpus"})
    cluster.owner["metadata"]["labels"] = {QUEUE_LABEL: "spare"}
    cluster.step()
    cluster.step()
    assert [job["metadata"]["labels"][QUEUE_LABEL] for job in cluster.jobs] == ["spare"]
    cluster.jobs[0]["spec"]["suspend"] = False
    cluster.owner["metadata"]["labels"] = {}
    assert cluster.step(pod(0, attempt=1), pod(1, attempt=1)).restarts == 1


def test_a_default_queue_that_kueue_adds_makes_the_job_wait():
    cluster = FakeCluster()
    cluster.jobs[0]["spec"]["suspend"] = True
    cluster.jobs[0]["metadata"]["labels"][QUEUE_LABEL] = "default"
    status = cluster.step()
    assert running(status).reason == "Queued"
    assert status.restarts == 0
    assert cluster.requeue_at is None
