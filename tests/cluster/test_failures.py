import json

import pytest

from devcluster.installation import ACCESS_KEY, STORAGE

pytestmark = pytest.mark.cluster


def assert_failed_in_stage(job, reason, *phrases):
    status, failed = job.finish("Failed"), job.condition("Failed")
    assert (failed["status"], failed["reason"]) == ("True", reason)
    assert all(phrase in failed["message"] for phrase in phrases), failed["message"]
    assert (status["restarts"], len(job.children("jobs"))) == (0, 1)
    trainers = [container for pod in job.children() for container in pod["status"]["containerStatuses"]]
    assert trainers
    assert not any(trainer.get("containerID") for trainer in trainers), "only the trainer container loads a model"
    assert [event["type"] for event in job.events() if event["reason"] == reason] == ["Warning"]


def test_a_missing_data_file_is_named(start):
    job = start(data={"train": ["s3://tunelet/tiny/nope.csv"]}, parallel={"nodes": 2})
    assert_failed_in_stage(job, "DataNotFound", "s3://tunelet/tiny/nope.csv", "delete the job and apply it again")


def test_a_malformed_row_is_named_by_file_line_and_field(site, start, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a", "completion": "b"}\n\n{"prompt": "c", "completion": null}\n')
    job = start(data={"train": [site.put(tmp_path / "bad.jsonl", "tiny/bad.jsonl")]}, parallel={"nodes": 2})
    assert_failed_in_stage(job, "DataInvalid", "s3://tunelet/tiny/bad.jsonl, line 3", "'completion'")


def test_wrong_credentials_fail_and_can_be_corrected_in_place(site, start):
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": "not-the-secret"}
    site.client.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "wrong"}, "stringData": keys})
    job = start(storage=STORAGE | {"secretName": "wrong"})
    assert_failed_in_stage(job, "StorageAccessDenied", "credentials", "SignatureDoesNotMatch")
    assert "not-the-secret" not in json.dumps(job.status())

    site.client.kubectl(
        "patch", "ftj", job.name, "--type=merge", f"--patch={json.dumps({'spec': {'storage': STORAGE}})}"
    )
    job.await_reason("Running", "Staging")
    job.finish()
    assert not job.condition("Failed")


def template(**spec):
    return {"podTemplate": {"spec": spec}}


@pytest.mark.parametrize(
    ("sections", "reason", "phrase"),
    [
        ({"resources": {"requests": {"cpu": 4000}}}, "Unschedulable", "Insufficient cpu"),
        ({"storage": STORAGE | {"secretName": "absent"}}, "ConfigMissing", '"absent" not found'),
        (
            template(containers=[{"name": "stage", "image": "localhost/absent:1", "imagePullPolicy": "Never"}]),
            "ImageUnavailable",
            "localhost/absent:1",
        ),
        ({"output": {"uri": "pvc://absent/out"}}, "ConfigMissing", 'persistentvolumeclaim "absent" not found'),
        (template(hostNetwork=True), "CreationRefused", "violates PodSecurity"),
        (template(nodeSelektor={"a": "b"}), "InvalidSpec", "nodeSelektor"),
    ],
)
def test_a_job_that_cannot_start_says_why(start, sections, reason, phrase):
    job = start(**sections)
    assert phrase in job.await_reason("Running", reason)["message"]
    job.delete()
