"""An edit of the length of training, of a job that has finished or is about to."""

import pytest

from tests.kit.fake_cluster import FakeCluster, ended, pod, running
from tunelet_api.report import Artifact, Export, Progress, Report, StoredCheckpoint
from tunelet_operator.resources import names


def finished(digest):
    artifact = Artifact(uri="s3://bucket/out/final", digest=digest)
    checkpoint = StoredCheckpoint(step=9, uri="s3://bucket/out/checkpoints/9")
    return ended(1, code=0, report=Report(artifact=artifact, checkpoint=checkpoint, progress=Progress.at(9, 9, 1.0)))


@pytest.mark.parametrize("is_seen_first", [True, False], ids=["succeeded", "while it ends"])
def test_more_epochs_train_again_whatever_the_earlier_pods_say(is_seen_first):
    cluster = FakeCluster()
    earlier = pod(0, finished("sha256:1"), phase="Succeeded")
    if is_seen_first:
        assert cluster.step(earlier).phase == "Succeeded"
    cluster.image = "trainer:2"
    cluster.edit(training={"epochs": 2})
    assert "The length of training has changed" in running(cluster.step(earlier)).message

    status = cluster.step(earlier)
    assert status.artifact is None
    assert status.completion_time is None
    assert not any(status.holds(condition) for condition in ("Succeeded", "Published", "Finished"))
    assert cluster.attempts == [1]
    assert cluster.jobs[0]["spec"]["template"]["spec"]["containers"][0]["image"] == "trainer:2"

    status = cluster.step(pod(0, finished("sha256:2"), attempt=1, phase="Succeeded"))
    assert status.phase == "Succeeded"
    assert status.artifact.digest == "sha256:2"


def test_more_steps_take_a_job_back_from_its_export_pod():
    cluster = FakeCluster(training={"maxSteps": 9})
    cluster.owner["status"]["export"] = Export(converted_bytes=1, memory_bytes=1, disk_bytes=1).plain()
    cluster.edit(training={"maxSteps": 12})
    cluster.step()
    cluster.step()
    assert cluster.attempts == [1]
    assert not names.is_export(cluster.jobs[0])


def test_a_job_that_an_earlier_operator_has_finished_stays_finished():
    cluster = FakeCluster(training={"epochs": 3})
    cluster.step(pod(0, finished("sha256:1"), phase="Succeeded"))
    del cluster.owner["status"]["observedLength"]
    assert cluster.step().phase == "Succeeded"
    cluster.edit(training={"epochs": 3.0})
    assert cluster.step().phase == "Succeeded"
