"""However a job is interrupted, it ends with the same adapter as an undisturbed one."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import devcluster
from devcluster.installation import NAMESPACE
from devcluster.target import KUBECONFIG
from tests.cluster.slow_job import STEPS, slow_job
from tests.kit import results
from tests.kit.manifests import manifest
from tests.kit.parts import CHECKOUT, until

pytestmark = pytest.mark.cluster

FREQUENT_CHECKPOINTS = {"checkpoint": {"everySteps": 10, "export": "final"}}

# From inside a container no signal reaches its pid 1. The kernel's own SIGKILL, for exceeding a CPU limit, does.
KILL_PID_1 = "import resource; resource.prlimit(1, resource.RLIMIT_CPU, (0, 0))"
KILL_WORKER = """
import os, pathlib
for path in pathlib.Path('/proc').glob('[0-9]*/cmdline'):
    if b'tunelet_trainer.worker' in path.read_bytes().split(b'\\0'): os.kill(int(path.parent.name), 9)
"""


def kill(client, pod, container):
    """Kills a container's pid 1, and waits until the kubelet has seen that."""

    def last_exit():
        status = client.get("pod", pod)["status"]
        containers = status.get("initContainerStatuses", []) + status["containerStatuses"]
        (found,) = (other for other in containers if other["name"] == container)
        return found["lastState"].get("terminated", {}).get("exitCode")

    with client.start("kubectl", "exec", pod, "-c", container, "--", "python", "-c", KILL_PID_1) as killer:
        killer.communicate()  # It may go down with its container.
    assert until(last_exit, f"{container} to be killed", 60, pause=0.7) == 137


def assert_same_as_undisturbed(cluster, job, undisturbed, folder):
    final = cluster.pull(f"{job.output}/final", folder / "final")
    results.assert_same_adapter(results.tensors(final), results.tensors(undisturbed.final))
    assert [line["step"] for line in results.metrics(final)] == list(range(1, STEPS + 1))


def test_an_eviction_a_killed_operator_and_a_killed_sidecar_repeat_no_step_and_use_no_retry(
    cluster, client, start, undisturbed, tmp_path
):
    job = start(**slow_job(), run={"backoffLimit": 0})
    with ThreadPoolExecutor() as pool:
        log = pool.submit(job.tunelet, "logs", "--follow", timeout=600)
        job.await_training()
        node = job.children()[0]["spec"]["nodeName"]
        drain = ("drain", node, f"--pod-selector=tunelet.dev/uid={job.uid}", "--dry-run=server")
        with pytest.raises(devcluster.DevclusterError, match="--delete-emptydir-data"):
            client.kubectl(*drain)
        client.kubectl(*drain, "--ignore-daemonsets", "--delete-emptydir-data")
        client.evict(job.pod(1))
        kill(client, client.leader(), "operator")
        job.await_training(attempt=1)
        kill(client, job.pod(0), "sidecar")
        status = job.finish()

    assert 0 < status["resumedFromStep"] < STEPS
    assert status["restarts"] == 1
    assert status["retries"] == 0
    assert re.findall(rf"step (\d+)/{STEPS}", log.result().stdout) == [str(step) for step in range(1, STEPS + 1)]
    assert_same_as_undisturbed(cluster, job, undisturbed, tmp_path)


@pytest.mark.exclusive
@pytest.mark.skipif(KUBECONFIG in os.environ, reason="it stops the kubelet of the throwaway cluster")
def test_the_loss_of_a_node_uses_no_retry_even_if_the_pod_is_never_evicted(cluster, start, undisturbed, tmp_path):
    sections = slow_job(nodes=1, slow_attempts=1, tolerations=[{"operator": "Exists"}]) | FREQUENT_CHECKPOINTS
    stall_seconds = 40  # The trainer must also import torch within this time, on a busy machine.
    job = start(**sections, run={"backoffLimit": 0, "stallTimeoutSeconds": stall_seconds})
    job.await_checkpoint()
    (pod,) = job.children()
    containers = pod["status"]["containerStatuses"] + pod["status"]["initContainerStatuses"]

    with devcluster.node_lost([found["containerID"] for found in containers if found["name"] != "stage"]):
        assert "stopped answering" in job.await_reason("Running", "Interrupted", stall_seconds + 75)["message"]
        until(lambda: len(job.children()) == 2, "the next attempt's pod, beside the lost one", 30, pause=0.7)

    status = job.finish()
    assert status["restarts"] == 1
    assert status["retries"] == 0
    assert 0 < status["resumedFromStep"] < STEPS
    assert_same_as_undisturbed(cluster, job, undisturbed, tmp_path)


def last_step_is_stored(status):
    return status["checkpoint"]["step"] == status["progress"]["step"]


def upgraded_chart(folder):
    chart = shutil.copytree(CHECKOUT / "charts/tunelet", folder / "chart")
    crd = chart / "files/finetunejobs.tunelet.dev.yaml"
    crd.write_text(crd.read_text().replace("Stopping and restarting.", "Stopping and restarting, upgraded."))
    return chart


@pytest.mark.exclusive
def test_a_killed_worker_an_upgrade_and_a_suspension_with_a_resize_leave_no_retry_in_use(
    cluster, client, sdk, start, undisturbed, tmp_path
):
    job = start(**slow_job(slow_attempts=2) | FREQUENT_CHECKPOINTS)
    followed = ThreadPoolExecutor().submit(job.tunelet, "logs", "--follow", timeout=600)
    job.await_checkpoint()
    client.kubectl("exec", job.pod(1), "--", "python", "-c", KILL_WORKER)
    assert "Rank 1 was killed by SIGKILL" in job.await_reason("Running", "Crashed", 30)["message"]

    job.await_reason("Running", "Staging")
    assert "killed by SIGKILL" in job.tunelet("logs", "--previous").stdout
    pods = [job.pod(0), job.pod(1)]
    client.upgrade(f"namespaces={{{NAMESPACE}}}", "trainer.image=localhost/newer:2", chart=upgraded_chart(tmp_path))
    try:
        job.await_training(attempt=1)
        assert [job.pod(0), job.pod(1)] == pods
        sdk.suspend(job.name, timeout=120)
        assert job.condition("Suspended")["status"] == "True"
        assert not [pod for pod in job.children() if pod["status"]["phase"] not in ("Failed", "Succeeded")]
        step = job.await_status(last_step_is_stored, "a checkpoint of the last step", 30)["checkpoint"]["step"]
        saved_log = job.tunelet("logs").stdout
        assert "Resuming from step" in saved_log, "the log is that of the suspended attempt, not of the crash"
        assert "killed by SIGKILL" not in saved_log
        assert "upgraded" in client.kubectl("explain", "ftj.spec.run")
        client.run("kubectl", "create", "--namespace=default", "--filename=-", stdin=json.dumps(manifest("unserved")))

        sdk.edit(job.name, parallel={"nodes": 1})
        sdk.resume(job.name)
        status = job.finish()
        assert "status" not in client.get("ftj", "unserved", "--namespace=default")
    finally:
        client.kubectl("delete", "ftj", "unserved", "--namespace=default", "--ignore-not-found")
        client.run("helm", "rollback", "tunelet-test", "--wait")

    assert status["restarts"] == 2
    assert status["resumedFromStep"] == step
    assert status["retries"] == 0, "the checkpoint has advanced since the crash"
    assert step < STEPS
    lines = followed.result().stdout.splitlines()
    assert set(saved_log.splitlines()) | set(job.tunelet("logs").stdout.splitlines()) <= set(lines)
    assert sum("Published" in line and "/final" in line for line in lines) == 1
    assert job.condition("Suspended")["status"] == "False"
    completions = [batch_job["spec"]["completions"] for batch_job in job.children("jobs")]
    assert completions == [2, 1], "the crashed Job is kept, for its log"
    assert_same_as_undisturbed(cluster, job, undisturbed, tmp_path)
