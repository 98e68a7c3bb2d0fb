"""Edits of a job that has been trained to its end."""

import json

import pytest

from tests.kit.fake_cluster import FakeCluster, ended, pod, running
from tunelet_api.report import Artifact, Export, Failure, Outcome, Progress, Published, Report, StoredCheckpoint
from tunelet_api.stored import SMALL_EXPORT
from tunelet_operator.resources import names

ARTIFACT = Artifact(uri="s3://bucket/out/final", digest="d", step=9)
TRAINED = Report(progress=Progress.at(9, 9, 1.0), checkpoint=StoredCheckpoint(step=9, uri="c"))
DONE = pod(0, ended(5, 0, report=TRAINED.model_copy(update={"artifact": ARTIFACT})), phase="Succeeded")
IMAGE = {"uri": "oci://registry.test/model:v1", "secretName": "login"}
PUSHED = Report(artifact=ARTIFACT, published=[Published(uri=IMAGE["uri"], digest="sha256:1")])
VALIDATED = {"data": {"validationFraction": 0.1}}


def output(**fields):
    return {"output": {"uri": "s3://bucket/out"} | fields}


def gate(at_least):
    return {"evaluation": {"gate": [{"metric": "exact", "atLeast": at_least}]}}


def export_pod(attempt, reason=None, report=None, export=None, running=False):
    failure = Failure(reason=reason, message=reason) if reason else None
    message = Outcome(failure=failure, export=export, report=report or Report()).model_dump_json(exclude_none=True)
    if running:
        built = pod(0, attempt=attempt)
    else:
        state = ended(5, int(bool(reason)), message=message)
        built = pod(0, state, attempt, phase="Failed" if reason else "Succeeded")
    built["metadata"]["labels"][names.EXPORT_LABEL] = "true"
    built["metadata"]["uid"] += "-export"
    built["status"]["initContainerStatuses"] = []
    built["status"]["containerStatuses"][0]["name"] = "export"
    return built


def succeeded(last_pod=DONE, **sections):
    cluster = FakeCluster(**VALIDATED, **sections)
    assert cluster.step(last_pod).phase == "Succeeded"
    cluster.step(last_pod)
    return cluster


def started_by(cluster, *pods, **edit):
    """Edits the job, and returns the Jobs that the next reconciles create."""
    cluster.edit(**edit)
    created = []
    for _ in range(3):
        cluster.step(*pods)
        created += [child for child in cluster.plan.create if child["kind"] == "Job"]
    return created


@pytest.mark.parametrize("edit", [output(merged=True), output(publish=[IMAGE]), gate(0.5)])
def test_an_edit_of_the_result_starts_only_the_export_pod_and_success_waits_for_it(edit):
    cluster = succeeded(resources={"limits": {"nvidia.com/gpu": 8}})
    cluster.image = "trainer:2"
    (job,) = started_by(cluster, DONE, **edit)
    assert names.is_export(job)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert "nvidia.com/gpu" not in json.dumps(container["resources"])
    assert container["image"] == "trainer:2"

    status = cluster.step(DONE, export_pod(1, running=True))
    assert status.phase == "Publishing"
    assert not any(status.holds(kind) for kind in ("Succeeded", "Published", "Finished"))
    status = cluster.step(DONE, export_pod(1, report=PUSHED))
    assert status.phase == "Succeeded"
    assert status.published == PUSHED.published
    assert status.progress.step == 9
    assert status.retries == 0


def test_the_last_export_pods_result_does_not_pass_for_the_next_edits():
    cluster = succeeded()
    started_by(cluster, DONE, **output(publish=[IMAGE]))
    first = export_pod(1, report=PUSHED)
    cluster.step(DONE, first)
    (job,) = started_by(cluster, DONE, first, **output(publish=[IMAGE, {"uri": "hf://me/model"}]))
    assert names.attempt_of(job) == 2
    assert cluster.step(DONE, first).phase != "Succeeded"


@pytest.mark.parametrize(
    "edit",
    [
        {"run": {"ttlSecondsAfterFinished": 9999}},
        {"checkpoint": {"keep": 1}},
        output(publish=[IMAGE | {"secretName": "other"}], merged=False),
    ],
)
def test_an_edit_that_changes_nothing_in_the_result_starts_nothing(edit):
    cluster = succeeded(**output(publish=[IMAGE]))
    assert started_by(cluster, DONE, **edit) == []
    assert cluster.step(DONE).phase == "Succeeded"


def test_an_upgrade_starts_no_finished_job_and_a_later_edit_does():
    cluster = succeeded(**output(merged=True))
    del cluster.owner["status"]["resultDigest"]
    del cluster.jobs[0]["metadata"]["annotations"][names.RESULT_ANNOTATION]
    cluster.image = "trainer:2"
    assert cluster.step(DONE).phase == "Succeeded"
    assert started_by(cluster, DONE, run={"backoffLimit": 1}) == []
    assert len(started_by(cluster, DONE, **output(merged=True, publish=[IMAGE]))) == 1


def test_an_edit_that_comes_as_the_pods_finish_is_not_lost():
    assert len(started_by(FakeCluster(), DONE, **output(merged=True))) == 1


def test_a_failed_gate_is_judged_again_by_the_export_pod_and_only_after_its_edit():
    cluster = FakeCluster(**VALIDATED, **gate(0.9))
    rejected = pod(0, ended(5, cause="GateFailed", report=TRAINED), phase="Failed")
    assert running(cluster.step(rejected)).reason == "GateFailed"
    assert started_by(cluster, rejected, run={"backoffLimit": 1}) == []
    (job,) = started_by(cluster, rejected, **gate(0.5))
    assert names.is_export(job)


def test_a_denied_push_fails_the_job_and_any_edit_starts_the_export_pod_again():
    cluster = succeeded()
    started_by(cluster, DONE, **output(publish=[IMAGE]))
    denied = export_pod(1, "PublishDenied")
    assert cluster.step(DONE, denied).phase == "Failed"
    (job,) = started_by(cluster, DONE, denied, **output(publish=[IMAGE | {"secretName": "other"}]))
    assert names.is_export(job)


def test_an_outage_of_the_registry_shows_in_published_and_is_retried_without_training():
    cluster = succeeded()
    started_by(cluster, DONE, **output(publish=[IMAGE]))
    trouble = Report(storage_trouble=Failure(reason="PublishUnavailable", message="503"))
    status = cluster.step(DONE, export_pod(1, running=True), report=trouble)
    assert status.condition("Published").reason == "PublishUnavailable"
    assert status.holds("Checkpointed")
    failed = export_pod(1, "PublishUnavailable")
    assert cluster.step(DONE, failed).retries == 1
    cluster.step(DONE, failed, after=10)
    assert [names.is_export(job) for job in cluster.plan.create] == [True]


def test_an_export_pod_that_is_too_small_is_replaced_at_once_by_one_that_fits():
    def memory(job):
        return job["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]["memory"]

    cluster = succeeded()
    (small,) = started_by(cluster, DONE, **output(merged=True))
    assert memory(small) == f"{SMALL_EXPORT.memory_bytes // 2**20}Mi"
    needed = Export(converted_bytes=140 * 2**30, memory_bytes=10 * 2**30, disk_bytes=9 * 2**30)
    too_small = export_pod(1, "ExportPodTooSmall", export=needed)
    assert cluster.step(DONE, too_small).retries == 0
    cluster.step(DONE, too_small)
    assert [memory(job) for job in cluster.plan.create] == ["10240Mi"]


@pytest.mark.parametrize("case", ["never", "found its result"])
def test_the_training_pods_start_where_the_export_pod_cannot(case):
    if case == "never":
        last_pod = DONE
        cluster = succeeded(exportPod={"when": "never"})
    else:
        last_pod = pod(0, ended(5, 0, report=Report(artifact=ARTIFACT)), phase="Succeeded")
        cluster = succeeded(last_pod)
    (job,) = started_by(cluster, last_pod, **output(merged=True))
    assert not names.is_export(job)


def test_only_stage_and_the_export_pod_get_a_destinations_secret():
    def readers(job):
        spec = job["spec"]["template"]["spec"]
        (volume,) = (volume["name"] for volume in spec["volumes"] if volume.get("secret") == {"secretName": "login"})
        containers = (*spec["initContainers"], *spec["containers"])
        return [c["name"] for c in containers if any(mount["name"] == volume for mount in c["volumeMounts"])]

    assert readers(FakeCluster(**output(publish=[IMAGE])).jobs[0]) == ["stage"]
    assert readers(started_by(succeeded(), DONE, **output(publish=[IMAGE]))[0]) == ["export"]


@pytest.mark.parametrize(("edit", "image"), [(gate(0.5), "trainer:2"), (output(merged=True), "trainer:1")])
def test_a_running_job_leaves_its_image_only_for_fields_that_it_may_not_know(edit, image):
    cluster = FakeCluster(**VALIDATED)
    cluster.step(pod(0), pod(1))
    cluster.image = "trainer:2"
    cluster.edit(**edit)
    cluster.step(pod(0), pod(1))
    cluster.step()
    cluster.step()
    assert cluster.jobs[-1]["spec"]["template"]["spec"]["containers"][0]["image"] == image
