"""A model of several shards is exported and merged without ever being on the disk whole."""

import json

import pytest
import torch

from tests.kit import gang, published, reference, results, tiny
from tests.kit.ranged import Bucket
from tunelet_api.reasons import JobError, Reason
from tunelet_sidecar.export import exporter, shards
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.sidecar.publish import Publisher
from tunelet_sidecar.sidecar.upload import upload_checkpoint

pytestmark = pytest.mark.slow
SHARD_BYTES = 40_000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "qwen3_moe", num_hidden_layers=4)


@pytest.fixture
def trained(model, minio, tiny_data, tmp_path, monkeypatch):
    """Trains a job into a bucket. Returns the bucket, the work directory, and a function that publishes the job."""

    def train(**sections):
        bucket = Bucket(minio, model)
        output = bucket.sections["output"] | sections.pop("output", {})
        sections |= bucket.sections | {"output": output, "training": gang.TRAINING | {"maxSteps": 1}}
        work = gang.staged(tmp_path, model, tiny_data, **sections)
        gang.launch(work)
        stored = Output(type(bucket.store)(output["uri"], work.job.spec.storage))
        upload_checkpoint(work, stored, 1)
        monkeypatch.setattr(shards, "SHARD_BYTES", SHARD_BYTES)

        def publish(publisher=None):
            publisher = publisher or Publisher(work, stored)
            while publisher.advance(stored.steps("checkpoints")):
                pass

        return bucket, work, stored, publish

    return train


def watch_uploads(monkeypatch, action):
    upload = Output.upload

    def watched(self, source, folder, *arguments):
        action(folder)
        return upload(self, source, folder, *arguments)

    monkeypatch.setattr(Output, "upload", watched)


@pytest.mark.parametrize(
    ("sections", "folders"),
    [({"method": "full"}, ["exports/step-00000001", "final"]), ({"output": {"merged": True}}, ["merged"])],
    ids=["full", "merged"],
)
def test_at_most_one_shard_is_on_the_disk(sections, folders, trained, model, tmp_path, monkeypatch):
    bucket, work, _, publish = trained(**sections)
    on_disk = []
    watch_uploads(monkeypatch, lambda _: on_disk.append(len(list(work.scratch.rglob("model*.safetensors")))))
    publish()
    assert max(on_disk) == 1

    if "method" in sections:
        expected = reference.base(model)
        reference.fit(expected, tiny.conversations(), gang.TRAINING | {"maxSteps": 1})
    else:
        expected = results.load_strictly(model, bucket.download("out/final", tmp_path / "adapter"))
    for name in folders:
        folder = bucket.download(f"out/{name}", tmp_path / name)
        results.assert_complete(folder)
        assert len(set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())) > 4
        logits = published.logits(reference.base(folder))
        torch.testing.assert_close(logits, published.logits(expected), atol=2e-3, rtol=0)
        assert (logits - published.logits(reference.base(model))).abs().max() > 0.05
    assert not bucket.store.sizes("out/receipts")


@pytest.mark.parametrize("is_restarted", [False, True])
def test_an_export_that_is_cut_between_two_shards_is_completed(is_restarted, trained, tmp_path, monkeypatch):
    bucket, work, stored, publish = trained(output={"merged": True})
    uploads = []

    def fail_once(folder):
        uploads.append(folder)
        if uploads.count("merged") == 3 and folder == "merged":
            raise JobError(Reason.STORAGE_UNAVAILABLE, "The store is down")

    watch_uploads(monkeypatch, fail_once)
    publisher = Publisher(work, stored)
    with pytest.raises(JobError, match="is down"):
        publish(publisher)
    assert bucket.store.sizes("out/merged").keys() == {"model-00001.safetensors", "model-00002.safetensors"}
    publish(None if is_restarted else publisher)
    results.assert_complete(bucket.download("out/merged", tmp_path / "merged"))


def test_the_stored_shards_are_verified_and_an_invalid_export_leaves_none(trained, monkeypatch):
    bucket, _, _, publish = trained(method="full", checkpoint={"export": "final"})
    convert = exporter.convert
    read = torch.load

    def with_a_nan(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "load", lambda *given, **more: poisoned(read(*given, **more)))
            convert(*arguments, **options)

    def poisoned(tensor):
        return tensor.fill_(torch.nan) if tensor.shape == (262, 32) else tensor

    monkeypatch.setattr(exporter, "convert", with_a_nan)
    with pytest.raises(JobError, match="not finite"):
        publish()
    assert not bucket.store.sizes("out/final")


def test_an_outage_of_the_hub_during_the_checks_costs_only_that_export(trained, monkeypatch):
    bucket, work, stored, _ = trained(method="full")

    def unavailable(*_):
        raise JobError(Reason.HUB_UNAVAILABLE, "The Hub is down")

    monkeypatch.setattr(exporter, "verify", unavailable)
    publisher = Publisher(work, stored)
    assert publisher.advance(stored.steps("checkpoints"))
    assert "HubUnavailable" in publisher.failed_exports[1]
    assert not bucket.store.sizes("out/exports")
