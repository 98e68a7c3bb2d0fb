"""A format and a destination that are added to a finished job are done by the export pod alone."""

import json
import secrets
import shutil

import pytest

from tests.kit import installs, registry, results

pytestmark = pytest.mark.cluster

_SERVE = "until [ -e /data/ready ]; do sleep 0.2; done; exec /data/files/docker-registry serve /data/files/registry.yml"


def start_registry(client, name, image, password, folder):
    """Runs Debian's registry in a pod of any image with a shell, and returns its host."""
    container = {
        "name": "registry",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", _SERVE],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "data", "emptyDir": {}}],
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 0,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    client.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    folder.mkdir()
    shutil.copy(installs.registry_tools() / "docker-registry", folder)
    (folder / "htpasswd").write_text(registry.htpasswd(password))
    (folder / "registry.yml").write_text(json.dumps(registry.settings("/data/files", ":5000")))
    client.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=5m")
    client.kubectl("cp", str(folder), f"{name}:/data/files")
    client.kubectl("exec", name, "--", "touch", "/data/ready")
    return f"{client.get('pod', name)['status']['podIP']}:5000"


@pytest.mark.background
def test_an_edit_of_a_finished_job_is_converted_and_pushed_without_a_training_pod(cluster, start, tmp_path):
    client = cluster.client
    job = start(training={"maxSteps": 2, "globalBatchSize": 4}, checkpoint={"export": "final"})
    name = f"registry-{job.name}"
    password = secrets.token_hex(8)
    first = job.finish()
    (trainer,) = job.children()
    try:
        host = start_registry(client, name, first["trainerImage"], password, tmp_path / "files")
        login = {".dockerconfigjson": registry.docker_config(host, registry.WRITER, password)}
        client.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": login})
        publish = {"uri": f"oci://{host}/model:v1", "from": "merged", "secretName": name, "plainHttp": True}
        small = {"spec": {"containers": [{"name": "export", "resources": {"requests": {"cpu": "10m"}}}]}}

        job.edit(output={"merged": True, "publish": [publish]}, exportPod={"template": small})

        job.await_status(lambda status: status["restarts"] == 1, "the edit")
        status = job.finish()
        tag = "/data/files/data/docker/registry/v2/repositories/model/_manifests/tags/v1/current/link"
        tagged = client.kubectl("exec", name, "--", "cat", tag)
    finally:
        client.kubectl("delete", f"pod/{name}", f"secret/{name}", "--ignore-not-found", "--wait=false")
    assert status["published"] == [{"uri": publish["uri"], "digest": tagged.strip()}]
    assert tagged.strip()[:20] in job.tunelet("status").stdout
    assert status["artifact"] == first["artifact"]
    assert status["artifact"]["step"] == 2
    assert status["restarts"] == 1
    (exporter,) = (pod for pod in job.children() if pod["metadata"]["uid"] != trainer["metadata"]["uid"])
    assert "tunelet.dev/export" in exporter["metadata"]["labels"]
    assert password not in json.dumps(status) + job.tunelet("logs").stdout
    results.assert_complete(cluster.pull(f"{job.output}/merged", tmp_path / "merged"))
