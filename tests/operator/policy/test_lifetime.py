"""The active deadline, and the TTL of a finished job."""

import pytest

from tests.kit.fake_cluster import FakeCluster, ended, pod, running
from tunelet_api.defaults import QUEUE_LABEL
from tunelet_api.report import Artifact, Report

DONE = Report(artifact=Artifact(uri="s3://bucket/out/final", digest="sha256:0"))


def test_time_spent_suspended_or_queued_does_not_count_against_the_deadline():
    cluster = FakeCluster(labels={QUEUE_LABEL: "gpus"}, run={"activeDeadlineSeconds": 100})
    assert running(cluster.step(after=1000)).reason == "Queued"
    cluster.jobs[0]["spec"]["suspend"] = False
    cluster.step(pod(0), pod(1))
    cluster.edit(run={"activeDeadlineSeconds": 100, "suspend": True})
    cluster.step(pod(0), pod(1), after=60)
    cluster.step()
    cluster.edit(run={"activeDeadlineSeconds": 100})
    cluster.step(after=5000)
    cluster.jobs[0]["spec"]["suspend"] = False
    gang = pod(0, attempt=1), pod(1, attempt=1)
    cluster.step(*gang)
    assert cluster.step(*gang, after=39).phase == "Training"
    assert cluster.requeue_at == cluster.second + 1
    status = cluster.step(*gang)
    assert status.phase == "Failed"
    assert running(status).reason == "DeadlineExceeded"
    assert status.active_seconds == 100
    assert cluster.jobs == []


@pytest.mark.parametrize(
    "last", [ended(1, code=0, report=DONE), ended(1, cause="DataInvalid")], ids=["success", "failure"]
)
def test_a_finished_job_is_deleted_after_its_ttl(last):
    cluster = FakeCluster(run={"ttlSecondsAfterFinished": 600})
    cluster.step(pod(0, last, phase="Failed"))
    cluster.step(after=599)
    assert cluster.plan.delete == []
    assert cluster.requeue_at == cluster.second + 1
    cluster.step()
    assert cluster.plan.delete == [cluster.owner]


def test_a_job_starts_when_it_leaves_the_queue_and_completes_anew_after_an_edit():
    cluster = FakeCluster(labels={QUEUE_LABEL: "gpus"})
    assert cluster.step().start_time is None
    cluster.jobs[0]["spec"]["suspend"] = False
    assert cluster.step(pod(0), pod(1)).start_time == "2030-01-01T00:00:03Z"
    assert cluster.step(pod(0, ended(4, cause="DataInvalid"), phase="Failed")).completion_time == "2030-01-01T00:00:04Z"
    cluster.edit(run={"backoffLimit": 2})
    assert cluster.step().completion_time is None
    cluster.step()
    status = cluster.step(pod(0, ended(7, code=0, report=DONE), attempt=1))
    assert status.start_time == "2030-01-01T00:00:03Z"
    assert status.completion_time == "2030-01-01T00:00:07Z"
