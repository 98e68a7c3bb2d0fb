"""The change from the training pods to the export pod, and that pod's life."""

import pytest

from tests.kit.fake_cluster import FakeCluster, at, ended, pod, running, unreachable, unscheduled
from tunelet_api.defaults import QUEUE_LABEL
from tunelet_api.report import Artifact, Export, Failure, Outcome, Progress, Report, StoredCheckpoint
from tunelet_operator.resources import names

EXPORT = Export(converted_bytes=140 * 2**30, memory_bytes=10 * 2**30, disk_bytes=150 * 2**30)
CONVERTING = EXPORT.model_copy(update={"task": "Converting step 9 to final/", "done_bytes": 1, "total_bytes": 4})
TRAINED = Report(progress=Progress.at(9, 9, 1.0), checkpoint=StoredCheckpoint(step=9, uri="c"), notices=["of training"])
PUBLISHED = Report(artifact=Artifact(uri="s3://b/final", digest="d"))


def exited(outcome, code=0):
    return ended(5, code, message=outcome.model_dump_json(exclude_none=True))


def handed_over(index, attempt=0, phase="Succeeded", **more):
    return pod(index, exited(Outcome(export=EXPORT, report=TRAINED)), attempt, phase=phase, **more)


GANG = (handed_over(0), handed_over(1))


def as_export(built):
    built["metadata"]["labels"][names.EXPORT_LABEL] = "true"
    built["metadata"]["uid"] += "-export"
    built["status"]["initContainerStatuses"] = []
    for container in built["status"]["containerStatuses"]:
        container["name"] = "export"
    return built


def export_pod(state=None, attempt=0, **more):
    return as_export(pod(0, state, attempt, **more))


def crashed(attempt, reason="Crashed", export=None):
    outcome = Outcome(failure=Failure(reason=reason, message=reason), export=export)
    return export_pod(exited(outcome, 1), attempt, phase="Failed")


def kinds(cluster):
    return [(names.attempt_of(job), "export" if names.is_export(job) else "train") for job in cluster.jobs]


def requests(cluster):
    return cluster.jobs[-1]["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]


def exporting(**sections):
    cluster = FakeCluster(**sections)
    cluster.step(pod(0), pod(1))
    cluster.step(*GANG)
    cluster.step(*GANG, export_pod())
    return cluster


def test_the_export_pod_starts_once_every_training_pod_has_ended_and_is_no_restart():
    cluster = FakeCluster()
    cluster.step(pod(0), pod(1))
    status = cluster.step(handed_over(0), pod(1))
    assert status.export == EXPORT
    assert kinds(cluster) == [(0, "train")]

    status = cluster.step(*GANG)
    assert kinds(cluster) == [(0, "train"), (0, "export")]
    assert status.phase == "Publishing"

    status = cluster.step(*GANG, export_pod(), report=Report(export=CONVERTING, notices=["of the export"]))
    assert status.export == CONVERTING
    assert status.notices == ["of the export", "of training"]
    assert status.progress.step == 9

    status = cluster.step(*GANG, export_pod(exited(Outcome(export=CONVERTING, report=PUBLISHED)), phase="Succeeded"))
    assert status.phase == "Succeeded"
    assert status.export == EXPORT
    assert status.restarts == 0
    assert kinds(cluster) == [(0, "train"), (0, "export")]


def test_an_operator_that_died_before_it_wrote_the_handover_starts_no_second_pod():
    cluster = FakeCluster()
    before = cluster.step(pod(0), pod(1)).plain()
    cluster.step(*GANG)
    cluster.owner["status"] = before
    status = cluster.step(*GANG, export_pod())
    assert kinds(cluster) == [(0, "train"), (0, "export")]
    assert status.restarts == 0


def test_a_deleted_export_pod_is_replaced_alone_and_uses_no_retry():
    cluster = exporting()
    cluster.step(*GANG, export_pod(deleted=5))
    status = cluster.step(*GANG)
    assert kinds(cluster) == [(0, "train"), (1, "export")]
    assert status.retries == 0


def test_the_export_has_all_retries_whatever_training_used_and_an_edit_repeats_only_the_export():
    cluster = FakeCluster(run={"backoffLimit": 1})
    cluster.step(pod(0, ended(2, cause="Crashed"), phase="Failed"))
    cluster.step(after=60)
    gang = (handed_over(0, 1), handed_over(1, 1))
    cluster.step(*gang)
    assert cluster.step(*gang, crashed(1)).phase == "Restarting"
    cluster.step(*gang, crashed(1), after=60)
    assert kinds(cluster) == [(1, "train"), (1, "export"), (2, "export")]
    assert cluster.step(*gang, crashed(2)).phase == "Failed"

    cluster.edit(exportPod={"template": {"spec": {"priorityClassName": "high"}}})
    cluster.step(*gang, crashed(2))
    cluster.step(*gang, crashed(2))
    assert kinds(cluster)[-1] == (3, "export")


def test_a_damaged_checkpoint_sends_the_job_back_to_training_and_uses_a_retry():
    cluster = exporting()
    status = cluster.step(*GANG, crashed(0, "CheckpointDamaged", EXPORT))
    assert status.retries == 1
    status = cluster.step(*GANG, crashed(0, "CheckpointDamaged", EXPORT), after=60)
    assert status.export is None
    assert kinds(cluster) == [(0, "export"), (1, "train")]


def test_a_suspended_export_resumes_without_gpus():
    cluster = exporting()
    cluster.edit(run={"suspend": True})
    cluster.step(*GANG, export_pod())
    assert cluster.step(*GANG).holds("Suspended")
    assert kinds(cluster) == [(0, "train")]
    cluster.edit(run={})
    cluster.step(*GANG)
    assert kinds(cluster) == [(0, "train"), (1, "export")]


def test_the_active_deadline_ends_the_export_too():
    cluster = exporting(run={"activeDeadlineSeconds": 100})
    status = cluster.step(*GANG, export_pod(), after=100)
    assert running(status).reason == "DeadlineExceeded"
    assert not cluster.jobs


def test_an_export_times_out_only_when_it_makes_no_progress():
    cluster = exporting(run={"progressDeadlineSeconds": 100})
    cluster.step(*GANG, export_pod(), after=90, report=Report(export=CONVERTING))
    assert cluster.step(*GANG, export_pod(), after=90, report=Report(export=CONVERTING)).phase == "Publishing"
    status = cluster.step(*GANG, export_pod(), after=10, report=Report(export=CONVERTING))
    assert running(status).reason == "ProgressDeadlineExceeded"


def test_an_export_pod_that_fits_no_node_says_so_and_can_be_turned_off():
    cluster = exporting()
    status = cluster.step(*GANG, as_export(unscheduled(0)))
    assert running(status).reason == "Unschedulable"
    assert "exportPod.template" in running(status).message
    cluster.edit(exportPod={"when": "never"})
    cluster.step(*GANG, as_export(unscheduled(0)))
    cluster.step(*GANG)
    assert kinds(cluster) == [(1, "train")]


@pytest.mark.parametrize(("when", "restarts"), [(None, 0), ("auto", 0), ("always", 1)])
def test_of_the_export_pods_settings_only_when_replaces_training_pods(when, restarts):
    cluster = FakeCluster()
    cluster.edit(exportPod={"when": when, "queue": "cpu", "template": {"spec": {"nodeSelector": {"pool": "cpu"}}}})
    assert cluster.step(pod(0), pod(1)).restarts == restarts


def test_after_another_job_took_the_output_an_edit_starts_from_stage():
    cluster = exporting()
    taken_over = crashed(0, "OutputTakenOver", EXPORT)
    assert cluster.step(*GANG, taken_over).phase == "Failed"
    cluster.edit(run={"backoffLimit": 5})
    cluster.step(*GANG, taken_over)
    cluster.step(*GANG, taken_over)
    assert kinds(cluster)[-1] == (1, "train")


def test_a_training_pod_that_an_injected_container_keeps_running_is_deleted():
    cluster = FakeCluster()
    lingering = (handed_over(0, phase="Running"), handed_over(1))
    cluster.step(*lingering)
    cluster.step(*lingering, after=119)
    assert kinds(cluster) == [(0, "train")]
    cluster.step(*lingering)
    assert kinds(cluster) == []
    cluster.step()
    assert kinds(cluster) == [(0, "export")]


def test_a_training_job_with_a_lost_pod_is_deleted_to_release_its_quota():
    cluster = FakeCluster()
    cluster.step(handed_over(0), pod(1, deleted=1, more_conditions=unreachable(1)))
    assert kinds(cluster) == [(0, "export")]


@pytest.mark.parametrize(("section", "queue"), [({}, "gpu"), ({"queue": "cpu"}, "cpu")])
def test_the_export_pod_waits_in_the_jobs_queue_or_in_its_own(section, queue):
    cluster = FakeCluster(labels={QUEUE_LABEL: "gpu"}, exportPod=section)
    cluster.jobs[0]["spec"]["suspend"] = False
    cluster.step(*GANG)
    status = cluster.step(*GANG)
    assert running(status).reason == "Queued"
    assert cluster.jobs[-1]["metadata"]["labels"][QUEUE_LABEL] == queue
    assert "ephemeral-storage" not in requests(cluster), "Kueue admits no resource that its queue lacks"
    assert status.restarts == 0


def test_the_handover_survives_a_truncated_termination_message():
    message = Outcome(export=EXPORT, report=TRAINED).model_dump_json(exclude_none=True)
    cut = {"terminated": {"exitCode": 0, "finishedAt": at(5), "message": message[:-60]}}
    assert FakeCluster().step(pod(0, cut)).export == EXPORT
