"""The training pods end before a large export begins, and its own pod can be killed."""

import pytest

from tests.cluster.job import condition_of
from tests.kit import gang, results

pytestmark = pytest.mark.cluster

# Python imports `sitecustomize` at start-up. This one holds up the first export pod, once merged/ is stored.
_SITECUSTOMIZE = """
import logging, os, time

def wait_to_be_killed(record):
    if record.getMessage().startswith("Published ") and int(os.environ["TUNELET_ATTEMPT"]) == 0:
        time.sleep(600)
    return True

logging.getLogger("tunelet").addFilter(wait_to_be_killed)
"""
CONFIG_MAP = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "slow-export"},
    "data": {"sitecustomize.py": _SITECUSTOMIZE},
}
CONTAINER = {
    "name": "export",
    "env": [{"name": "PYTHONPATH", "value": "/slow-export"}],
    "volumeMounts": [{"name": "slow-export", "mountPath": "/slow-export"}],
    "resources": {"requests": {"cpu": "10m"}},
}
VOLUME = {"name": "slow-export", "configMap": {"name": "slow-export"}}
EXPORT_POD = {"when": "always", "template": {"spec": {"containers": [CONTAINER], "volumes": [VOLUME]}}}


def is_export(pod):
    return "tunelet.dev/export" in pod["metadata"]["labels"]


def has_uploaded_merged(status):
    export = status.get("export", {})
    is_uploading = export.get("task") == "Uploading and verifying merged/"
    return is_uploading and export["doneBytes"] == export["totalBytes"]


@pytest.mark.background
def test_training_pods_end_before_the_export_and_killing_its_pod_loses_nothing(
    cluster, start, tiny_model, tiny_data, tmp_path
):
    client = cluster.client
    client.apply(CONFIG_MAP)
    job = start(
        training=gang.TRAINING,
        parallel={"nodes": 2},
        checkpoint={"export": "final"},
        output={"merged": True},
        exportPod=EXPORT_POD,
        run={"backoffLimit": 0},
    )
    expected = gang.train(tmp_path / "single-process", tiny_model, tiny_data) / "final"

    status = job.await_status(has_uploaded_merged, "the export's progress", 600)
    assert condition_of(status, "Running")["reason"] == "Exporting"
    assert status["restarts"] == 0
    assert "artifact" not in status
    trainers = [pod for pod in job.children() if not is_export(pod)]
    assert [pod["status"]["phase"] for pod in trainers] == ["Succeeded", "Succeeded"]
    (exporter,) = filter(is_export, job.children())
    assert exporter["status"]["phase"] == "Running"
    assert exporter["spec"]["containers"][0]["resources"]["requests"].keys() == {"cpu", "memory", "ephemeral-storage"}
    assert "Converting step 5 to merged/" in job.tunelet("logs").stdout

    client.kubectl("delete", "pod", exporter["metadata"]["name"], "--grace-period=0", "--force")

    status = job.finish()
    assert status["restarts"] == 1
    assert status["retries"] == 0
    uids = [pod["metadata"]["uid"] for pod in job.children() if not is_export(pod)]
    assert uids == [pod["metadata"]["uid"] for pod in trainers], "no training pod was started again"
    results.assert_complete(cluster.pull(f"{job.output}/merged", tmp_path / "merged"))
    final = cluster.pull(f"{job.output}/final", tmp_path / "final")
    results.assert_complete(final)
    results.assert_same_adapter(results.tensors(final), results.tensors(expected))
