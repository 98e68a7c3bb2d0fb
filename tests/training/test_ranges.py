"""Each pod fetches only its share of the model and of the checkpoint, as counted at a real S3 server."""

import json
from functools import partial

import pytest

from tests.kit import families, gang, results, tiny
from tests.kit.forked import run_job
from tests.kit.local import write_job
from tests.kit.ranged import Bucket

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

LIMIT = 1.2
TRAINING = gang.TRAINING | {"globalBatchSize": 4}


def stop_without_a_model_on_disk(step, model_bytes):
    """In a worker: stops during the step, having checked that the work directory holds neither model nor shards."""

    def check(trainer):
        files = [path for path in trainer.work.placement.work_dir.rglob("*") if path.is_file()]
        assert not [path for path in files if path.suffix in (".safetensors", ".distcp")]
        assert sum(path.stat().st_size for path in files) < model_bytes / 10
        trainer.work.request_stop()

    gang.before_step(step, check)


def test_four_pods_each_fetch_their_share_whatever_layout_saved_the_checkpoint(minio, tiny_data, tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 192, "initializer_range": 0.05}
    model = tiny.save_model(tmp_path / "model", "qwen3_moe", **sizes)
    job = {"method": "full", "training": TRAINING | {"maxSteps": 5}}
    expected = gang.train(tmp_path / "in place", model, tiny_data, **job) / "final"
    bucket = Bucket(minio, model)
    model_bytes = bucket.bytes_in("model")
    layouts = [
        gang.layout("zero2", 3),
        gang.layout("fsdp", 1, nodes=4),
        gang.layout("fsdp", 2, nodes=2, hybridShard=True),
        gang.layout("zero3", 1, nodes=4),
        gang.layout("fsdp+ep2", 1, nodes=4),
    ]
    for step, parallel in enumerate(layouts, 1):
        checkpoint_bytes = bucket.bytes_in(f"out/checkpoints/step-{step - 1:08d}")
        before = partial(stop_without_a_model_on_disk, step, model_bytes)
        pods = bucket.run(tmp_path, tiny_data, before, parallel=parallel, **job)
        stored = {"model": model_bytes, "checkpoints": checkpoint_bytes} if step > 1 else {"model": model_bytes}
        for part, size in stored.items():
            shares = [fetched[part] / (size / len(pods)) for fetched in pods]
            print(parallel["strategy"], part, *(f"{share:.3f}" for share in shares))
            assert min(shares) > 0.8
            assert max(shares) <= LIMIT

    final = bucket.download("out/final", tmp_path / "final")
    results.assert_same_steps(results.metrics(final), results.metrics(expected))
    results.assert_same_changes(results.all_tensors(final), results.all_tensors(expected), results.all_tensors(model))


@pytest.mark.parametrize(
    ("family", "layout", "sections"),
    [
        ("llama-bnb4", "ddp", {}),
        ("gpt-oss", "ddp+ep2", {"lora": {"experts": True}}),
        ("qwen3-fp8", "fsdp", {"model": {"quantization": {}}, "lora": {"dora": True}}),
        ("gemma3-4b", "ddp", {}),
    ],
)
def test_two_ranks_fetch_a_quantized_or_multimodal_release_once_and_learn_the_same(
    family, layout, sections, minio, tiny_data, tmp_path
):
    model = families.build(family, tmp_path / "model")
    job = sections | {"training": TRAINING | {"maxSteps": 2}, "parallel": gang.layout(layout, 2)}
    expected = gang.train(tmp_path / "in place", model, tiny_data, **job) / "final"
    bucket = Bucket(minio, model)
    (fetched,) = bucket.run(tmp_path, tiny_data, **job)
    assert fetched["model"] < 1.5 * bucket.bytes_in("model")  # The headers weigh much in so small a model.
    final = bucket.download("out/final", tmp_path / "final")
    assert (final / "adapter_model.safetensors").read_bytes() == (expected / "adapter_model.safetensors").read_bytes()


def test_damage_that_shows_while_loading_leads_to_the_checkpoint_before(minio, tiny_model, tiny_data, tmp_path):
    bucket = Bucket(minio, tiny_model)
    job = {"training": TRAINING, "checkpoint": {"everySteps": 1, "export": "final"}}
    expected = gang.train(tmp_path / "undisturbed", tiny_model, tiny_data, **job) / "final"
    bucket.run(tmp_path, tiny_data, partial(gang.stop_after, 3), **job)
    key = "out/checkpoints/step-00000003/__0_adam_0.distcp"
    content = bytearray(bucket.store.read(key).content)
    content[len(content) // 2] ^= 1
    bucket.store.write(key, bytes(content))

    job |= bucket.sections | {"parallel": {"nodes": 2}}
    job["output"] |= {"merged": True}
    log = run_job(write_job(tmp_path / "again", bucket.model, tiny_data, **job)).log
    assert log.index("Resuming from step 3") < log.index("Resuming from step 2")
    assert f"Skipping step 3: {bucket.store.uri(key)} is missing or does not match its checksum" in log
    assert log.count("the export changes the output of") == 2  # The adapter, and the merged model.
    assert "foundDamage" not in json.loads(bucket.store.read("out/claim.json").content)
    final = bucket.download("out/final", tmp_path / "final")
    results.assert_same_adapter(results.tensors(final), results.tensors(expected))
    results.assert_complete(bucket.download("out/merged", tmp_path / "merged"))
