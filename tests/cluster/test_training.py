import hashlib
import json
from types import SimpleNamespace

import pytest

from devcluster.installation import ACCESS_KEY, SECRET_KEY
from tests.kit import gang, results, tiny
from tests.kit.parts import until

pytestmark = pytest.mark.cluster

STEPS = 900
# At a high rate the random model is chaotic, and over so many steps turns a rounding into any difference.
LONG = {
    "training": {"maxSteps": STEPS, "globalBatchSize": 8, "learningRate": 5e-5},
    "checkpoint": {"everySteps": 250},
    "parallel": {"nodes": 2},
}


@pytest.fixture(scope="module")
def undisturbed(site, start, tmp_path_factory):
    # An awkward name, and a user id that the image does not know.
    job = start(
        name="2-nodes.v1." + "long-" * 14 + "name",
        podTemplate={"spec": {"securityContext": {"runAsUser": 12345}}},
        **LONG,
    )
    with site.client.start("kubectl", "get", "ftj", job.name, "--watch") as watch:
        try:
            job.finish()
        finally:
            watch.terminate()
        table = watch.communicate()[0]
    final = site.pull(f"{job.output}/final", tmp_path_factory.mktemp("undisturbed") / "final")
    return SimpleNamespace(job=job, table=table, final=final)


def test_watching_shows_step_and_loss_moving(undisturbed):
    header, *rows = (line.split() for line in undisturbed.table.splitlines())
    assert header == ["NAME", "PHASE", "STEP", "OF", "LOSS", "ETA", "AGE"]
    moving = {(int(row[2]), float(row[4])) for row in rows if row[1:2] == ["Training"] and len(row) == 7}
    assert len(moving) >= 2, undisturbed.table
    losses = {line["step"]: line["loss"] for line in results.metrics(undisturbed.final)}
    assert all(loss == pytest.approx(losses[step], rel=1e-3) for step, loss in moving)


def test_succeeded_means_that_plain_peft_loads_the_result(site, undisturbed, tiny_model):
    job, final = undisturbed.job, undisturbed.final
    site.client.kubectl("wait", "--for=condition=Succeeded", f"ftj/{job.name}", "--timeout=10s")
    results.assert_whole(final)
    results.load_strictly(tiny_model, final)
    assert (
        json.loads((final / "adapter_config.json").read_text())["base_model_name_or_path"] == "s3://tunelet/tiny/model"
    )

    status = job.status()
    digest = hashlib.sha256((final / "manifest.json").read_bytes()).hexdigest()
    assert status["artifact"] == {"uri": f"{job.output}/final", "digest": f"sha256:{digest}"}
    assert status["trainableParameters"] == sum(tensor.numel() for tensor in results.tensors(final).values())
    assert (status["progress"]["step"], status["checkpoint"]["step"], status["restarts"]) == (STEPS, STEPS, 0)
    true = {condition["type"] for condition in status["conditions"] if condition["status"] == "True"}
    assert true == {"Scheduled", "Checkpointed", "Published", "Succeeded", "Finished"}
    assert {"Staging", "Training", "CheckpointStored", "Completed"} <= {event["reason"] for event in job.events()}


def test_credentials_reach_neither_logs_nor_status_nor_artifacts(site, undisturbed):
    job = undisturbed.job
    logs = site.client.kubectl("logs", job.selector, "--all-containers", "--tail=-1")
    assert f"step {STEPS}/{STEPS}" in logs
    logs += site.client.kubectl("logs", "deployment/tunelet-test-operator")
    files = "".join(path.read_text(errors="replace") for path in undisturbed.final.iterdir())
    everything = logs + json.dumps(job.status()) + files
    assert ACCESS_KEY not in everything
    assert SECRET_KEY not in everything


def test_deleting_a_pod_in_mid_run_ends_in_the_same_adapter(site, start, undisturbed, tmp_path):
    job = start(**LONG, run={"backoffLimit": 0})
    job.await_training()
    site.client.kubectl("delete", "pod", job.children()[1]["metadata"]["name"], "--wait=false")
    status = job.finish()

    assert 0 < status["resumedFromStep"] < STEPS
    assert (status["restarts"], status["retries"]) == (1, 0)
    final = site.pull(f"{job.output}/final", tmp_path / "final")
    results.assert_same_adapter(results.tensors(final), results.tensors(undisturbed.final))
    assert [line["step"] for line in results.metrics(final)] == list(range(1, STEPS + 1))
    assert any("was deleted" in event["message"] for event in job.events())


def test_a_killed_worker_costs_a_retry_and_an_edit_none(site, start, undisturbed, tmp_path):
    job = start(**LONG | {"checkpoint": {"everySteps": 20}})
    until(lambda: job.status().get("checkpoint"), "a checkpoint", pause=1)
    kill_the_worker = (
        "import os, pathlib\n"
        "for path in pathlib.Path('/proc').glob('[0-9]*/cmdline'):\n"
        "    if path.read_bytes().endswith(b'tunelet_trainer.worker\\0'): os.kill(int(path.parent.name), 9)"
    )
    site.client.kubectl("exec", job.children()[1]["metadata"]["name"], "--", "python", "-c", kill_the_worker)
    assert "Rank 1 was killed by SIGKILL" in job.await_reason("Running", "Crashed")["message"]
    job.await_reason("Running", "Staging")
    site.client.kubectl("patch", "ftj", job.name, "--type=merge", '--patch={"spec": {"parallel": {"nodes": 1}}}')
    status = job.finish()

    assert (status["restarts"], status["retries"], len(job.children())) == (2, 1, 1)
    assert status["resumedFromStep"] > 0
    final = site.pull(f"{job.output}/final", tmp_path / "final")
    results.assert_same_adapter(results.tensors(final), results.tensors(undisturbed.final))


def test_deleting_a_job_removes_its_children_and_applying_it_again_returns_the_result(site, start, undisturbed):
    first = undisturbed.job
    artifact = first.status()["artifact"]
    first.delete()
    until(lambda: not first.children("pods,jobs,services"), "the children to go", pause=1)
    again = start(**LONG, output={"uri": first.output})
    assert again.finish()["artifact"] == artifact

    # These sidecars are told to stop while they still start up. One that missed it would be killed, with 137.
    def exit_codes():
        states = [pod["status"]["initContainerStatuses"][1]["state"] for pod in again.children()]
        return all("terminated" in state for state in states) and {state["terminated"]["exitCode"] for state in states}

    assert until(exit_codes, "the sidecars to end", pause=1) == {0}


@pytest.mark.parametrize(
    "sections",
    [
        {"method": "full", "parallel": {"nodes": 2, "strategy": "deepspeed", "deepspeed": {"stage": 3}}},
        {"lora": {"experts": True}, "parallel": {"nodes": 2, "expertParallel": 2}},
    ],
    ids=["ZeRO-3", "expert parallel"],
)
def test_a_model_divided_between_two_pods_learns_what_one_process_learns(site, start, tiny_data, sections, tmp_path):
    model = tiny.save_model(tmp_path / "model", "mixtral")
    data = {"train": ["s3://tunelet/tiny/train.jsonl"], "validationFraction": 0.2}
    training = gang.TRAINING | {"reportTo": ["tensorboard"]}
    job = start(model={"uri": site.put(model, "tiny/mixtral")}, data=data, training=training, **sections)
    status = job.finish()
    final = site.pull(f"{job.output}/final", tmp_path / "final")
    results.assert_whole(final)

    alone = sections | {"parallel": {}, "data": {"validationFraction": 0.2}}
    expected = gang.train(tmp_path / "alone", model, tiny_data, **alone) / "final"
    results.assert_same_steps(results.metrics(final), results.metrics(expected))
    results.assert_same_adapter(results.all_tensors(final), results.all_tensors(expected))
    assert status["progress"]["evalLoss"] == pytest.approx(results.metrics(final)[-1]["evalLoss"], rel=1e-3)
    assert (status["restarts"], status["data"]["validationExamples"]) == (0, 5)
    assert any(site.pull(f"{job.output}/tensorboard", tmp_path / "tensorboard").rglob("events.out.tfevents.*"))
