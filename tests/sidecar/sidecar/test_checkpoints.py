"""Uploading and committing checkpoints, alone and under the sidecar's main loop."""

import json
import threading

import pytest

from tests.kit.parts import until
from tests.kit.servers import Proxy
from tests.kit.work import output_lock, save_shard, work_dir
from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import StepMetrics
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.records import encode
from tunelet_sidecar.sidecar.program import Sidecar
from tunelet_sidecar.sidecar.upload import upload_checkpoint
from tunelet_sidecar.storage import open_store

STEP_5 = "checkpoints/step-00000005"


def locked_output(work, gang="ours"):
    output = Output(open_store(work.job.spec.output.uri, work.job.spec.storage))
    output.store.write("claim.json", encode(output_lock(work.job.spec, gang=gang)))
    return output


@pytest.fixture
def pods(output_sections, tmp_path):
    pods = [work_dir(tmp_path / f"node-{node}", node, parallel={"nodes": 2}, **output_sections) for node in (0, 1)]
    for work in pods:
        save_shard(work, 5)
    return pods


def test_a_checkpoint_is_committed_once_every_pod_of_this_attempt_has_uploaded_its_shards(pods, tmp_path):
    output = locked_output(pods[0])
    output.store.write("receipts/step-00000005/earlier-0.json", b'{"files": {}}')
    upload_checkpoint(pods[1], output, 5)
    assert output.steps("checkpoints") == {5: False}
    upload_checkpoint(pods[0], output, 5)
    assert output.download(STEP_5, tmp_path / "copy").files.keys() == {"__0_0.distcp", "__1_0.distcp"}
    assert pods[0].waiting_checkpoints() == []
    assert pods[1].waiting_checkpoints() == []


def test_a_pod_of_a_replaced_attempt_writes_nothing(pods):
    output = locked_output(pods[0], gang="later")
    with pytest.raises(JobError, match="has taken over"):
        upload_checkpoint(pods[0], output, 5)
    assert output.store.sizes("").keys() == {"claim.json"}


def test_a_pod_that_loses_the_output_lock_in_mid_upload_leaves_its_successors_checkpoint_alone(
    output_sections, tmp_path, monkeypatch
):
    stale = work_dir(tmp_path / "stale", **output_sections)
    successor = work_dir(tmp_path / "successor", **output_sections)
    successor.placement.gang = "later"
    save_shard(stale, 5, b"stale")
    save_shard(successor, 5, b"fresh")
    output = locked_output(stale)
    upload = output.store.upload

    def wake_up_too_late(source, key, hooks):
        upload_checkpoint(successor, locked_output(successor, "later"), 5)
        return upload(source, key, hooks)

    monkeypatch.setattr(output.store, "upload", wake_up_too_late)
    with pytest.raises(JobError, match="has taken over"):
        upload_checkpoint(stale, output, 5)
    output.download(STEP_5, tmp_path / "copy")
    assert (tmp_path / "copy/__0_0.distcp").read_bytes() == b"fresh"


def test_the_files_of_a_replaced_attempt_are_replaced(pods, tmp_path):
    output = locked_output(pods[0])
    stale = tmp_path / "stale"
    stale.mkdir()
    (stale / "__0_0.distcp").write_bytes(b"of another attempt")
    output.upload(stale, STEP_5)
    for work in pods:
        upload_checkpoint(work, output, 5)
    output.download(STEP_5, tmp_path / "copy")
    assert (tmp_path / "copy/__0_0.distcp").read_bytes() == b"shard"


def test_an_export_that_the_store_corrupts_is_not_committed_until_it_is_uploaded_again(pods, tmp_path, monkeypatch):
    output = locked_output(pods[0])
    source = pods[0].waiting_checkpoint(5)
    arguments = source, "final", 5, pods[0].staged.provenance, lambda: None

    def damage_in_transit(source, key, hooks):
        hooks.on_part(source.read_bytes())
        return output.store.swap(key, b"SHARD", None)

    with monkeypatch.context() as patch:
        patch.setattr(output.store, "upload", damage_in_transit)
        with pytest.raises(JobError, match="is not what was sent"):
            output.publish(*arguments)
    assert output.artifact() is None
    output.publish(*arguments)
    assert output.download("final", tmp_path / "copy").files.keys() == {"__0_0.distcp"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"formatVersion": 2}, "OutputTooNew"),
        ({"files": {"../escape": {"size": 0, "sha256": ""}}}, "CheckpointInvalid"),
    ],
)
def test_a_folder_manifest_of_a_newer_release_or_with_a_path_outside_is_refused(pods, tmp_path, change, reason):
    output = locked_output(pods[0])
    for work in pods:
        upload_checkpoint(work, output, 5)
    output.store.write("checkpoints/escape", b"")
    output.store.write(f"{STEP_5}/manifest.json", json.dumps(output.manifest(STEP_5).plain() | change).encode())
    with pytest.raises(JobError) as refusal:
        output.download(STEP_5, tmp_path / "copy")
    assert refusal.value.reason == reason
    assert not (tmp_path / "escape").exists()


def test_the_sidecar_retries_and_reports_a_store_that_is_down(tmp_path):
    work = work_dir(tmp_path / "work", output={"uri": str(tmp_path / "out")}, checkpoint={"export": "final"})
    output = locked_output(work)
    stop = threading.Event()
    (tmp_path / "out/checkpoints/step-00000005/__0_0.distcp").mkdir(parents=True)  # No file can be written there.
    save_shard(work, 5)
    sidecar = threading.Thread(target=Sidecar(work, stop).run, daemon=True)
    sidecar.start()
    assert until(lambda: work.report().storage_trouble, "trouble", 30).reason == Reason.STORAGE_UNAVAILABLE

    (tmp_path / "out/checkpoints/step-00000005/__0_0.distcp").rmdir()
    until(lambda: work.report().checkpoint and not work.report().storage_trouble, "the checkpoint", 30)
    stop.set()
    sidecar.join()
    assert output.complete_steps("checkpoints") == [5]
    assert work.first_failure() is None


def test_a_store_that_stalls_is_reported_and_caught_up_with(minio, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("tunelet_sidecar.sidecar.program._LAG_SECONDS", 0)
    with Proxy(minio) as line:
        sections = {"output": {"uri": f"s3://{bucket}/out"}, "storage": {"endpoint": line.endpoint}}
        work = work_dir(tmp_path / "work", checkpoint={"export": "final"}, **sections)
        output = locked_output(work)
        stop = threading.Event()
        line.is_stalled = True
        for step in (5, 6):
            save_shard(work, step)
        sidecar = threading.Thread(target=Sidecar(work, stop).run, daemon=True)
        sidecar.start()
        assert until(lambda: work.report().storage_trouble, "trouble", 30).reason == Reason.STORAGE_SLOW
        line.is_stalled = False
        until(lambda: not (work.waiting_checkpoints() or work.report().storage_trouble), "the uploads", 30)
        stop.set()
        sidecar.join()
        assert output.complete_steps("checkpoints") == [5, 6]


def test_at_eviction_only_the_newest_checkpoint_is_stored(tmp_path):
    work = work_dir(tmp_path / "work", output={"uri": str(tmp_path / "out")})
    output = locked_output(work)
    stop = threading.Event()
    for step in (5, 6):
        save_shard(work, step)
    stop.set()
    Sidecar(work, stop).run()
    assert output.steps("checkpoints") == {6: True}
    assert output.steps("exports") == {}


def history(*eval_losses):
    metrics = {"loss": 1, "grad_norm": 1, "learning_rate": 1, "tokens": 1, "supervised_tokens": 1, "seconds": 1}
    return [StepMetrics(step=step, eval_loss=loss, **metrics) for step, loss in enumerate(eval_losses, 1)]


def test_at_eviction_the_best_checkpoint_is_stored_too(tmp_path):
    best = {"data": {"validationFraction": 0.1}, "evaluation": {"keepBest": True}}
    work = work_dir(tmp_path / "work", output={"uri": str(tmp_path / "out")}, **best)
    output = locked_output(work)
    stop = threading.Event()
    work.metrics.write_text("".join(line.model_dump_json() + "\n" for line in history(3, 2, None, 4)))
    for step in (1, 2, 3, 4):
        save_shard(work, step)
    stop.set()
    Sidecar(work, stop).run()
    assert output.steps("checkpoints") == {2: True, 4: True}


def test_saves_are_skipped_only_when_several_large_checkpoints_wait(tmp_path):
    work = work_dir(tmp_path / "work")
    save_shard(work, 1)
    save_shard(work, 2)
    assert not work.outbox_is_full()
    with (work.waiting_checkpoint(2) / "large").open("wb") as file:
        file.truncate(2**30)
    assert work.outbox_is_full()
