"""Jobs that train to the end: what users see of them, and what they store."""

import hashlib
import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from devcluster.installation import ACCESS_KEY, SECRET_KEY
from tests.cluster.slow_job import STEPS, slow_job
from tests.kit import gang, local, results
from tests.kit.parts import until

pytestmark = pytest.mark.cluster


def test_watching_shows_step_and_loss_moving(undisturbed):
    header, *rows = (line.split() for line in undisturbed.kubectl_watch.splitlines())
    assert header == ["NAME", "PHASE", "STEP", "OF", "LOSS", "SCORE", "ETA", "AGE"]
    moving = {(int(row[2]), float(row[4])) for row in rows if row[1:2] == ["Training"] and len(row) == 7}
    assert len(moving) >= 2, undisturbed.kubectl_watch
    losses = {line["step"]: line["loss"] for line in results.metrics(undisturbed.final)}
    assert all(loss == pytest.approx(losses[step], rel=1e-3) for step, loss in moving)


def test_succeeded_means_that_plain_peft_loads_the_result(client, undisturbed, tiny_model):
    job = undisturbed.job
    final = undisturbed.final
    client.kubectl("wait", "--for=condition=Succeeded", f"ftj/{job.name}", "--timeout=10s")
    results.assert_complete(final)
    results.load_strictly(tiny_model, final)
    adapter_config = json.loads((final / "adapter_config.json").read_text())
    assert adapter_config["base_model_name_or_path"] == "s3://tunelet/tiny/model"

    status = job.status()
    digest = hashlib.sha256((final / "manifest.json").read_bytes()).hexdigest()
    assert status["artifact"] == {"uri": f"{job.output}/final", "digest": f"sha256:{digest}", "step": STEPS}
    assert status["trainableParameters"] == sum(tensor.numel() for tensor in results.tensors(final).values())
    assert status["progress"]["step"] == STEPS
    assert status["checkpoint"]["step"] == STEPS
    assert status["restarts"] == 0
    true = {condition["type"] for condition in status["conditions"] if condition["status"] == "True"}
    assert true == {"Scheduled", "Checkpointed", "Published", "Succeeded", "Finished"}
    assert {"Staging", "Training", "CheckpointStored", "Completed"} <= {event["reason"] for event in job.events()}


def test_credentials_reach_neither_logs_nor_status_nor_artifacts(client, undisturbed):
    job = undisturbed.job
    logs = client.kubectl("logs", job.selector, "--all-containers", "--tail=-1")
    assert f"step {STEPS}/{STEPS}" in logs
    logs += undisturbed.operator_log
    files = "".join(path.read_text(errors="replace") for path in undisturbed.final.iterdir())
    everything = logs + json.dumps(job.status()) + files
    assert ACCESS_KEY not in everything
    assert SECRET_KEY not in everything


def test_prometheus_can_scrape_the_training(undisturbed):
    families = text_string_to_metric_families(undisturbed.metrics_page)
    samples = {sample.name: sample for family in families for sample in family.samples}
    step = samples["tunelet_training_step"]
    loss = samples["tunelet_training_loss"]
    assert loss.value == pytest.approx(results.metrics(undisturbed.final)[int(step.value) - 1]["loss"], rel=1e-3)
    assert step.labels == {"finetunejob": undisturbed.job.name}


def test_the_commands_follow_a_job_and_fetch_its_result(cluster, client, undisturbed, tmp_path):
    job = undisturbed.job
    watched = undisturbed.tunelet_watch
    assert re.search(rf"^Training: step \d+ of {STEPS} .*, loss \d", watched, re.MULTILINE), watched
    for part in ("Succeeded", "(100%)", "█", "tunelet pull"):
        assert part in watched
    log = job.tunelet("logs").stdout
    assert log.index("23 rows") < log.index(f"step 1/{STEPS}") < log.index("Published") < log.index(f"step {STEPS}/")

    job.tunelet("pull", tmp_path / "pulled", f"--endpoint={cluster.endpoint}")  # With the keys of the job's Secret.
    results.assert_complete(tmp_path / "pulled")
    assert (tmp_path / "pulled/manifest.json").read_bytes() == (undisturbed.final / "manifest.json").read_bytes()
    assert "not found" in local.tunelet("status", "absent", env=client.environment, code=1).stderr


def test_deleting_a_job_removes_its_children_and_applying_it_again_returns_the_result(start, undisturbed):
    first = undisturbed.job
    artifact = first.status()["artifact"]
    first.delete()
    until(lambda: not first.children("pods,jobs,services,networkpolicies"), "the children to be deleted", pause=1)
    again = start(**slow_job(), output={"uri": first.output})
    assert again.finish()["artifact"] == artifact

    # These sidecars are told to stop while they still start up. One that missed it would be killed, with 137.
    def sidecar_states():
        return [pod["status"]["initContainerStatuses"][1]["state"] for pod in again.children()]

    until(lambda: all("terminated" in state for state in sidecar_states()), "the sidecars to exit", pause=1)
    assert {state["terminated"]["exitCode"] for state in sidecar_states()} == {0}


@pytest.mark.background
@pytest.mark.parametrize(
    "sections",
    [
        {"method": "full", "parallel": {"nodes": 2, "strategy": "deepspeed", "deepspeed": {"stage": 3}}},
        {"lora": {"experts": True}, "parallel": {"nodes": 2, "expertParallel": 2}},
    ],
    ids=["ZeRO-3", "expert parallel"],
)
def test_a_model_sharded_over_two_pods_learns_what_one_process_learns(
    cluster, start, mixtral, tiny_data, sections, tmp_path
):
    data = {"train": ["s3://tunelet/tiny/train.jsonl"], "validationFraction": 0.2}
    training = gang.TRAINING | {"reportTo": ["tensorboard"]}
    model = {"uri": cluster.put(mixtral, f"tiny/{tmp_path.name}")}
    job = start(model=model, data=data, training=training, **sections)
    single_process = sections | {"parallel": {}, "data": {"validationFraction": 0.2}}
    expected = gang.train(tmp_path / "single-process", mixtral, tiny_data, **single_process) / "final"

    status = job.finish()
    final = cluster.pull(f"{job.output}/final", tmp_path / "final")
    results.assert_complete(final)
    results.assert_same_steps(results.metrics(final), results.metrics(expected))
    results.assert_same_adapter(results.all_tensors(final), results.all_tensors(expected))
    assert status["progress"]["evalLoss"] == pytest.approx(results.metrics(final)[-1]["evalLoss"], rel=1e-3)
    assert status["restarts"] == 0
    assert status["data"]["validationExamples"] == 5
    assert any(cluster.pull(f"{job.output}/tensorboard", tmp_path / "tensorboard").rglob("events.out.tfevents.*"))
