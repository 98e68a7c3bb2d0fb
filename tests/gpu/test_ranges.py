"""On a GPU, NCCL passes a model's blocks between the ranks."""

from functools import partial

import pytest

from tests.kit import gang, gpus, results, tiny
from tests.kit.ranged import Bucket

pytestmark = pytest.mark.slow


def test_reading_by_range_gives_the_bits_of_reading_in_place(minio, tiny_data, tmp_path):
    """The model is stored in float32, so ZeRO's master weights hold more than the bfloat16 that it is given."""
    model = tiny.save_model(tmp_path / "model", hidden_size=128, intermediate_size=250)
    bucket = Bucket(minio, model)
    job = {"method": "full", "model": {"dtype": "bfloat16"}, "training": gang.TRAINING | {"maxSteps": 2}}
    for layout, before in (("zero3", partial(gang.stop_after, 1)), ("fsdp", None)):
        job["parallel"] = gpus.layout(layout, 2, nodes=2)
        gang.train(tmp_path / "in place", model, tiny_data, before, **job)
        for fetched in bucket.run(tmp_path, tiny_data, before, **job):
            assert fetched["model"] <= 1.2 * bucket.bytes_in("model") / 2

    last = "out/checkpoints/step-00000002"
    actual = bucket.download(last, tmp_path / "checkpoint")
    for name, tensor in results.all_tensors(model).items():
        expected = results.master(tmp_path / "in place" / last, name, tensor.shape)
        assert results.master(actual, name, tensor.shape).equal(expected), name
