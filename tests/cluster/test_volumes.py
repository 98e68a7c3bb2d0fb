import io
import shlex
import tarfile
import uuid
from base64 import b64decode

import pytest

from tests.kit import gang, results

pytestmark = pytest.mark.cluster


def claim(client, name, source):
    """Bound to a volume on the one node."""
    common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    anywhere = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}]}
    volume = common | source | {"capacity": {"storage": "1Gi"}, "nodeAffinity": {"required": anywhere}}
    request = common | {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", request)):
        client.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec})


@pytest.fixture
def volume(site):
    """A new claim, which belongs to root as a new disk does, and a shell in another view of its directory."""
    client, name = site.client, f"shared-{uuid.uuid4().hex[:8]}"
    claim(client, f"{name}-view", {"hostPath": {"path": f"/var/lib/{name}", "type": "DirectoryOrCreate"}})
    container = {
        "name": "shell",
        "image": client.get("deployment", "tunelet-test-operator")["spec"]["template"]["spec"]["containers"][0][
            "image"
        ],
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
    claim(client, name, {"local": {"path": f"/var/lib/{name}"}})
    yield name, lambda script: client.kubectl("exec", name, "--", "sh", "-ec", script)
    client.kubectl("delete", "pod,pvc,pv", name, f"{name}-view", "--ignore-not-found", "--wait=false")


def test_a_claim_holds_the_cache_and_the_output_and_then_the_next_jobs_inputs(
    site, start, volume, tiny_model, tiny_data, tmp_path
):
    name, shell = volume
    model = {"uri": "s3://tunelet/tiny/model", "cache": f"pvc://{name}/cache"}
    output = {"uri": f"pvc://{name}/out", "merged": True}
    status = start(model=model, output=output, training=gang.TRAINING, parallel={"nodes": 2}).finish()
    assert (status["artifact"]["uri"], status["restarts"]) == (f"pvc://{name}/out/final", 0)
    with tarfile.open(fileobj=io.BytesIO(b64decode(shell("tar -c out cache | base64")))) as archive:
        archive.extractall(tmp_path, filter="data")
    for folder in ("final", "merged", "checkpoints/step-00000005"):
        results.assert_whole(tmp_path / "out" / folder)
    expected = gang.train(tmp_path / "alone", tiny_model, tiny_data) / "final"
    results.assert_same_adapter(results.tensors(tmp_path / "out/final"), results.tensors(expected))
    (cached,) = tmp_path.glob("cache/*/model.safetensors")
    assert cached.read_bytes() == (tiny_model / "model.safetensors").read_bytes()

    shell(f"printf %s {shlex.quote(tiny_data.read_text())} | gzip > train.jsonl.gz")
    inputs = {"model": {"uri": f"pvc://{name}/out/merged"}, "data": {"train": [f"pvc://{name}/train.jsonl.gz"]}}
    job = start(training=gang.TRAINING, **inputs)
    assert job.finish()["data"]["rows"] == 23
    again = results.metrics(site.pull(f"{job.output}/final", tmp_path / "again"))
    assert again[0]["loss"] < results.metrics(expected)[0]["loss"]
