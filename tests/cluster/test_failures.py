"""A job that fails or cannot start names the cause in its status."""

import json
from datetime import datetime

import pytest

from devcluster.installation import ACCESS_KEY, BUCKET, STORAGE
from tests.cluster.job import UNSCHEDULABLE
from tests.cluster.slow_job import slow_job
from tests.kit.manifests import manifest
from tests.kit.parts import until

pytestmark = pytest.mark.cluster


def assert_failed_in_stage(job, reason, *phrases):
    status = job.finish("Failed")
    failed = job.condition("Failed")
    assert failed["status"] == "True"
    assert failed["reason"] == reason
    for phrase in phrases:
        assert phrase in failed["message"]
    assert status["restarts"] == 0
    assert len(job.children("jobs")) == 1
    trainers = [container for pod in job.children() for container in pod["status"]["containerStatuses"]]
    assert trainers
    assert not any(trainer.get("containerID") for trainer in trainers), "only the trainer container loads a model"
    assert [event["type"] for event in job.events() if event["reason"] == reason] == ["Warning"]


def test_a_missing_data_file_is_named(start):
    job = start(data={"train": ["s3://tunelet/tiny/nope.csv"]}, parallel={"nodes": 2})
    assert_failed_in_stage(job, "DataNotFound", "s3://tunelet/tiny/nope.csv", "any field can be edited")


def test_a_malformed_row_is_named_by_file_line_and_field(cluster, start, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a", "completion": "b"}\n\n{"prompt": "c", "completion": null}\n')
    job = start(data={"train": [cluster.put(tmp_path / "bad.jsonl", "tiny/bad.jsonl")]}, parallel={"nodes": 2})
    assert_failed_in_stage(job, "DataInvalid", "s3://tunelet/tiny/bad.jsonl, line 3", "'completion'")


@pytest.mark.background
def test_a_hang_ends_in_a_restart_with_every_ranks_stack(cluster, client, start, tmp_path):
    stall_seconds = 90  # The pods must also import torch and meet within this time, on a busy machine.
    job = start(**slow_job(), run={"stallTimeoutSeconds": stall_seconds})
    job.await_training()
    # Nobody reads this pipe, so rank 1 waits in a write, as on a volume that has stopped, and rank 0 for rank 1.
    block = "cd /tunelet/work; mkfifo pipe; mv pipe metrics.jsonl"
    client.kubectl("exec", job.pod(1), "--", "sh", "-ec", block)
    job.await_reason("Running", "Stalled", stall_seconds + 30)
    status = job.status()
    assert status["restarts"] == 1
    assert status["retries"] == 1

    prefix = f"{job.output.removeprefix(f's3://{BUCKET}/')}/stacks/"
    until(lambda: cluster.s3.list_objects_v2(Bucket=BUCKET, Prefix=prefix)["KeyCount"] == 2, "both pods' stacks", 60)
    stacks = cluster.pull(f"{job.output}/stacks", tmp_path / "stacks")
    assert "distributed_c10d.py" in (stacks / "attempt-0-pod-0.txt").read_text()
    assert "in record" in (stacks / "attempt-0-pod-1.txt").read_text()
    assert "without progress" in job.tunelet("logs", "--previous").stdout


@pytest.mark.background
def test_wrong_credentials_fail_and_can_be_corrected_in_place(client, start):
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": "not-the-secret"}
    client.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "wrong"}, "stringData": keys})
    job = start(storage=STORAGE | {"secretName": "wrong"})
    assert_failed_in_stage(job, "StorageAccessDenied", "credentials", "SignatureDoesNotMatch")
    assert "not-the-secret" not in json.dumps(job.status())

    job.edit(storage=STORAGE)
    job.await_reason("Running", "Staging")
    job.finish()
    assert not job.condition("Failed")


def template(**spec):
    return {"podTemplate": {"spec": spec}}


@pytest.mark.parametrize(
    ("sections", "reason", "phrase"),
    [
        (UNSCHEDULABLE, "Unschedulable", "Insufficient cpu"),
        ({"storage": STORAGE | {"secretName": "absent"}}, "ConfigMissing", '"absent" not found'),
        (
            template(containers=[{"name": "stage", "image": "localhost/absent:1", "imagePullPolicy": "Never"}]),
            "ImageUnavailable",
            "localhost/absent:1",
        ),
        ({"output": {"uri": "pvc://absent/out"}}, "ConfigMissing", 'persistentvolumeclaim "absent" not found'),
        (
            template(
                volumes=[{"name": "ca", "secret": {"secretName": "unmounted"}}],
                containers=[{"name": "stage", "volumeMounts": [{"name": "ca", "mountPath": "/ca"}]}],
            ),
            "ConfigMissing",
            'secret "unmounted" not found',
        ),
        (template(serviceAccountName="nobody"), "ConfigMissing", 'serviceaccount "nobody" not found'),
        (template(serviceAccountName="tunelet-test-operator"), "InvalidSpec", "operator's own service account"),
        (template(hostNetwork=True), "CreationRefused", "violates PodSecurity"),
        (template(nodeSelektor={"a": "b"}), "InvalidSpec", "nodeSelektor"),
    ],
)
def test_a_job_that_cannot_start_says_why(start, sections, reason, phrase):
    job = start(**sections)
    assert phrase in job.await_reason("Running", reason, 30)["message"]


def test_a_sidecar_without_its_restart_policy_fails_the_job_and_frees_its_node(client, inputs):
    """The null does what an old webhook does. `kubectl apply` would drop it."""
    job = manifest("stripped", **inputs, **template(initContainers=[{"name": "sidecar", "restartPolicy": None}]))
    client.run("kubectl", "create", "--filename=-", stdin=json.dumps(job))
    try:
        client.kubectl("wait", "--for=condition=Failed", "ftj/stripped", "--timeout=30s")
        assert "SidecarInvalid" in json.dumps(client.get("ftj", "stripped")["status"])
        until(
            lambda: not client.get("pods", "--selector=tunelet.dev/job=stripped")["items"], "the pod to be deleted", 60
        )
    finally:
        client.kubectl("delete", "ftj", "stripped")


@pytest.mark.exclusive
def test_an_exhausted_quota_is_named(client, start):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpus"}}
    client.apply(quota | {"spec": {"hard": {"requests.nvidia.com/gpu": 1}}})
    try:
        until(lambda: client.get("resourcequota", "gpus").get("status"), "the quota's status")
        job = start(resources={"limits": {"nvidia.com/gpu": 2}})
        # Not 4: `stage` has the same GPUs, before the trainer does.
        assert "requested: requests.nvidia.com/gpu=2" in job.await_reason("Running", "QuotaExceeded", 30)["message"]
    finally:
        client.kubectl("delete", "resourcequota", "gpus")


def test_a_partly_scheduled_gang_is_named_and_releases_its_node(start):
    apart = {"topologyKey": "kubernetes.io/os", "labelSelector": {"matchLabels": {"tunelet.dev/job": "half"}}}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    run = {"stallTimeoutSeconds": 6, "backoffLimit": 0}
    job = start(name="half", parallel={"nodes": 2}, run=run, **template(affinity=affinity))
    assert "1 of 2 pods have a node" in job.await_reason("Scheduled", "GangIncomplete", 30)["message"]

    def pod_uids():
        return {pod["metadata"]["uid"] for pod in job.children()}

    first_pods = pod_uids()
    until(lambda: first_pods.isdisjoint(pod_uids()), "the pods to be deleted", 6 + 30, pause=1)
    status = job.status()
    assert status["restarts"] > 0
    assert status["retries"] == 0


def seconds_between(earlier, later):
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()


@pytest.mark.background
def test_a_nan_loss_fails_the_job_at_once(cluster, start, model_with_infinite_weight):
    job = start(model={"uri": cluster.put(model_with_infinite_weight, "tiny/broken")})
    status = job.finish("Failed")
    failed = job.condition("Failed")
    assert failed["reason"] == "NonFiniteLoss"
    assert status["restarts"] == 0
    ended = job.children()[0]["status"]["containerStatuses"][0]["state"]["terminated"]["finishedAt"]
    assert seconds_between(ended, failed["lastTransitionTime"]) < 30
    assert "NonFiniteLoss" in job.tunelet("status", "--watch", code=1).stdout


@pytest.mark.background
def test_a_pod_that_is_evicted_for_disk_says_so(start):
    """The volume is not `work`, whose limit `stage` would refuse before the kubelet has measured it."""
    sections = slow_job(nodes=1, volumes=[{"name": "small", "emptyDir": {"sizeLimit": "8Ki"}}])
    sections["training"]["maxSteps"] = 10_000
    (trainer,) = sections["podTemplate"]["spec"]["containers"]
    trainer["volumeMounts"].append({"name": "small", "mountPath": "/small"})
    trainer["lifecycle"] = {"postStart": {"exec": {"command": ["sh", "-c", "head -c 1M /dev/zero > /small/filler"]}}}
    job = start(**sections)
    out_of_disk = job.await_reason("Running", "OutOfDisk")
    assert "EmptyDir" in out_of_disk["message"]
    evicted = job.client.get("events", "--field-selector=reason=Evicted")["items"]
    (since,) = (event["firstTimestamp"] for event in evicted if event["involvedObject"]["name"].startswith(job.name))
    assert seconds_between(since, out_of_disk["lastTransitionTime"]) < 30
