"""A whole job, with a stop and a resume, whose model, data and output are all in one kind of object store."""

import signal

import pytest

from tests.kit import results
from tests.kit.forked import Run, run_job
from tests.kit.local import tunelet, write_job
from tests.kit.stores import OBJECT_STORES, new_output, store_at
from tunelet_api.stored import CHECKPOINTS, step_folder
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.stage.resuming import keeps_checkpoint_on_disk

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

TRAINING = {"maxSteps": 60, "globalBatchSize": 4, "learningRate": 1e-4}


@pytest.fixture(scope="module")
def undisturbed(tiny_model, tiny_data, tmp_path_factory):
    job = write_job(tmp_path_factory.mktemp("job"), tiny_model, tiny_data, training=TRAINING)
    run_job(job)
    return results.tensors(job.parent / "out/final")


@pytest.mark.parametrize("kind", OBJECT_STORES)
def test_a_job_stops_resumes_and_is_pulled(kind, request, tiny_model, tiny_data, undisturbed, tmp_path):
    sections = new_output(request, kind)
    inputs = store_at(sections, "-inputs")
    for path in tiny_model.iterdir():
        inputs.upload(path, f"model/{path.name}")
    inputs.upload(tiny_data, "data/train.jsonl")
    job = write_job(tmp_path, inputs.uri("model"), inputs.uri("data"), training=TRAINING, **sections)

    with Run(job) as run:
        run.wait_for(" step 2/", seconds=600)
        assert not list((tmp_path / "tmp").rglob("*.safetensors"))  # The weights were read by range.
        run.send_signal(signal.SIGTERM)
        assert run.wait() == 128 + signal.SIGTERM, run.log
    checkpoint = Output(store_at(sections)).required_manifest(step_folder(CHECKPOINTS, run.last_step))
    assert not keeps_checkpoint_on_disk(checkpoint)
    assert f"Resuming from step {run.last_step}" in run_job(job).log

    endpoint = sections["storage"]["endpoint"]
    tunelet("pull", sections["output"]["uri"], tmp_path / "pulled", "--endpoint", endpoint)
    results.assert_same_adapter(results.tensors(tmp_path / "pulled"), undisturbed)
    assert not [name for name in store_at(sections).sizes("") if name.startswith((".", "receipts/"))]
