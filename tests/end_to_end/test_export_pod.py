"""A job whose result an export pod publishes ends as one whose sidecar does, whatever happens to that pod."""

import json
import os
import shutil
import signal

import pytest

from tests.kit import results
from tests.kit.forked import run_job
from tests.kit.local import write_job
from tunelet_cli.local.pod import LocalExportPod
from tunelet_cli.local.run import placements
from tunelet_cli.manifest import load_job

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

MERGED = {"uri": "out", "merged": True}
ALWAYS = {"when": "always"}


@pytest.fixture(scope="module")
def job_in(tiny_model, tiny_data):
    common = {
        "training": {"maxSteps": 4, "globalBatchSize": 4, "learningRate": 1e-4},
        "checkpoint": {"everySteps": 2, "keep": 2, "export": "final"},
        "output": MERGED,
    }
    return lambda folder, **sections: write_job(folder, tiny_model, tiny_data, **common | sections)


@pytest.fixture(scope="module")
def by_the_sidecar(job_in, tmp_path_factory):
    job = job_in(tmp_path_factory.mktemp("job"))
    assert "left to a pod" not in run_job(job).log
    return job.parent / "out"


def assert_same_result(output, expected):
    for folder in ("final", "merged"):
        results.assert_complete(output / folder)
        names = {path.name for path in (output / folder).iterdir()}
        assert names == {path.name for path in (expected / folder).iterdir()}
    results.assert_same_adapter(results.tensors(output / "final"), results.tensors(expected / "final"))


def die_before_final_is_complete():
    from tunelet_sidecar.storage.directory import DirectoryStore

    upload = DirectoryStore.upload

    def upload_or_die(store, source, key, *rest):
        if key.startswith("final/tokenizer"):
            os.kill(os.getpid(), signal.SIGKILL)
        return upload(store, source, key, *rest)

    DirectoryStore.upload = upload_or_die


def test_two_pods_hand_over_and_a_killed_export_loses_nothing(job_in, by_the_sidecar, tmp_path):
    job = job_in(tmp_path, parallel={"nodes": 2}, exportPod=ALWAYS)
    killed = run_job(job, code=70, before=die_before_final_is_complete)
    assert "export" in killed.log.splitlines()[-1]
    assert not (tmp_path / "out/final/manifest.json").exists()
    assert list(tmp_path.glob("out/prepared/*/manifest.json")), "a replacement would have to read the data again"

    log = run_job(job).log

    assert "gradNorm" not in log
    assert "left to a pod without GPUs" in log
    assert not list(tmp_path.glob("out/prepared/*/*"))
    assert_same_result(tmp_path / "out", by_the_sidecar)


def test_the_export_pod_adds_a_format_to_a_finished_job(job_in, by_the_sidecar, tmp_path):
    shutil.copytree(by_the_sidecar, tmp_path / "out", ignore=shutil.ignore_patterns("merged"))
    final = (tmp_path / "out/final/manifest.json").read_bytes()

    run = run_job(job_in(tmp_path, exportPod=ALWAYS))

    assert "left to a pod without GPUs" in run.log
    assert run.stdout == f"{tmp_path / 'out/final'}\n"
    assert (tmp_path / "out/final/manifest.json").read_bytes() == final
    assert_same_result(tmp_path / "out", by_the_sidecar)


def export_pod_alone(job, **sizes):
    """Runs the export pod that the operator starts after an edit of the job that last wrote to the output."""
    owner = json.loads((job.parent / "out/claim.json").read_text())["owner"]
    (placement,) = placements(load_job(job), job.parent, cpu=True)
    with (job.parent / "export.log").open("w") as log:
        edited = placement.model_copy(update={"owner": owner, "attempt": 1} | sizes)
        pod = LocalExportPod(edited, job.parent, log.fileno())
        pod.thread.run()
    return pod


def test_an_export_pod_that_is_too_small_for_an_added_format_says_what_it_needs(job_in, by_the_sidecar, tmp_path):
    shutil.copytree(by_the_sidecar, tmp_path / "out", ignore=shutil.ignore_patterns("merged"))

    pod = export_pod_alone(job_in(tmp_path), export_memory=2**30, export_disk=2**40)

    assert pod.failure.reason == "ExportPodTooSmall"
    assert pod.work.report().export.memory_bytes > 2**30
    assert not (tmp_path / "out/merged").exists()


def test_the_export_pod_alone_releases_what_the_sidecar_has_rejected_once_the_gate_is_lowered(job_in, tmp_path):
    def gated(at_most):
        gate = [{"metric": "evalLoss", "atMost": at_most}]
        return job_in(tmp_path, data={"validationFraction": 0.2}, evaluation={"gate": gate}, output={"uri": "out"})

    assert "error: GateFailed" in run_job(gated(0.001), code=1).log

    pod = export_pod_alone(gated(100))

    assert pod.failure is None
    assert pod.work.report().artifact.step == 4
    results.assert_complete(tmp_path / "out/final")
