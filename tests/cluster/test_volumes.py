"""A PersistentVolumeClaim as a job's model cache, output and input."""

import io
import shlex
import tarfile
import uuid
from base64 import b64decode
from contextlib import contextmanager
from functools import partial

import pytest

from devcluster.installation import NAMESPACE
from tests.kit import gang, local, results

pytestmark = pytest.mark.cluster


def create_claim(client, name, source):
    """Creates a claim that is bound to a volume on the one node."""
    common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    anywhere = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}]}
    volume = common | source | {"capacity": {"storage": "1Gi"}, "nodeAffinity": {"required": anywhere}}
    request = common | {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", request)):
        client.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec})


@contextmanager
def new_claim(client):
    """Yields the name of a claim that belongs to root, as a new disk does, and a shell in its directory."""
    name = f"shared-{uuid.uuid4().hex[:8]}"
    operator_pod = client.get("deployment", "tunelet-test-operator")["spec"]["template"]["spec"]
    create_claim(client, f"{name}-view", {"hostPath": {"path": f"/var/lib/{name}", "type": "DirectoryOrCreate"}})
    container = {
        "name": "shell",
        "image": operator_pod["containers"][0]["image"],
        "command": ["sleep", "3600"],
        "workingDir": "/volume",
        "volumeMounts": [{"name": "volume", "mountPath": "/volume"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "containers": [container],
        "terminationGracePeriodSeconds": 0,
        "securityContext": {
            "runAsNonRoot": True,
            "supplementalGroups": [65532],
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": f"{name}-view"}}],
    }
    client.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": pod})
    client.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=3m")
    create_claim(client, name, {"local": {"path": f"/var/lib/{name}"}})
    try:
        yield name, lambda script: client.kubectl("exec", name, "--", "sh", "-ec", script)
    finally:
        client.kubectl("delete", "pod,pvc,pv", name, f"{name}-view", "--ignore-not-found", "--wait=false")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.background
def test_a_claim_stores_the_cache_and_the_output_and_then_the_next_jobs_inputs(
    cluster, start, tiny_model, tiny_data, tmp_path
):
    with new_claim(cluster.client) as (name, shell):
        model = {"uri": "s3://tunelet/tiny/model", "cache": f"pvc://{name}/cache"}
        output = {"uri": f"pvc://{name}/out", "merged": True}
        small = {"name": "export", "resources": {"requests": {"cpu": "10m"}}}
        export_pod = {"when": "always", "template": {"spec": {"containers": [small]}}}
        first = start(model=model, output=output, training=gang.TRAINING, parallel={"nodes": 2}, exportPod=export_pod)
        expected = gang.train(tmp_path / "single-process", tiny_model, tiny_data) / "final"
        status = first.finish()
        assert status["artifact"]["uri"] == f"pvc://{name}/out/final"
        assert status["restarts"] == 0
        with tarfile.open(fileobj=io.BytesIO(b64decode(shell("tar -c out cache | base64")))) as archive:
            archive.extractall(tmp_path, filter="data")
        for folder in ("final", "merged", "checkpoints/step-00000005"):
            results.assert_complete(tmp_path / "out" / folder)
        results.assert_same_adapter(results.tensors(tmp_path / "out/final"), results.tensors(expected))
        first.tunelet("pull", tmp_path / "by-name")
        pull = partial(local.tunelet, "pull", "-n", NAMESPACE, env=cluster.client.environment)
        pull(f"pvc://{name}/out/merged", tmp_path / "by-uri")
        for pulled, folder in (("by-name", "final"), ("by-uri", "merged")):
            assert contents(tmp_path / pulled) == contents(tmp_path / "out" / folder)
        assert "the steps beside it are: 5" in first.tunelet("pull", tmp_path / "none", "--step=2", code=1).stderr
        assert '"absent" not found' in pull("pvc://absent/out", tmp_path / "none", code=1).stderr
        readers = cluster.client.get("pods", "--selector=app.kubernetes.io/name=tunelet-pull")["items"]
        assert all("deletionTimestamp" in pod["metadata"] for pod in readers)
        (cached,) = tmp_path.glob("cache/*/model.safetensors")
        assert cached.read_bytes() == (tiny_model / "model.safetensors").read_bytes()

        shell(f"printf %s {shlex.quote(tiny_data.read_text())} | gzip > train.jsonl.gz")
        inputs = {"model": {"uri": f"pvc://{name}/out/merged"}, "data": {"train": [f"pvc://{name}/train.jsonl.gz"]}}
        second = start(training=gang.TRAINING, **inputs)
        assert second.finish()["data"]["rows"] == 23
        metrics = results.metrics(cluster.pull(f"{second.output}/final", tmp_path / "second"))
        assert metrics[0]["loss"] < results.metrics(expected)[0]["loss"]
