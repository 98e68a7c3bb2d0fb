"""Preference jobs through `tunelet run`, killed midway or stopped before step 1."""

import signal
import time

import pytest

from tests.kit import gang, preferences, results
from tests.kit.forked import Run, run_job
from tests.kit.local import write_job
from tests.kit.parts import until

pytestmark = pytest.mark.slow


def hang_before_step_3():
    gang.before_step(3, lambda _: time.sleep(600))


@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_a_killed_job_resumes_from_step_1_with_its_reference_to_the_same_bytes(kind, tiny_model, tmp_path):
    rows = preferences.save(tmp_path / "rows.jsonl", preferences.pairs())
    sections = {"objective": {"type": kind}, "training": preferences.TRAINING, "checkpoint": {"export": "every"}}
    expected = gang.train(tmp_path / "undisturbed", tiny_model, rows, **sections) / "final"
    job = write_job(tmp_path / "killed", tiny_model, rows, **sections)
    with Run(job, before=hang_before_step_3) as run:
        run.wait_for(" step 2/4")
        until((job.parent / "out/checkpoints/step-00000001/manifest.json").exists, "the upload", 120, pause=0.02)
        run.program("worker").send_signal(signal.SIGKILL)
        assert run.wait() != 0
    log = run_job(job).log
    assert "Resuming from step 1" in log
    assert "The reference's log-probabilities" not in log

    assert [path.name for path in job.parent.glob("out/exports/*")] == ["step-00000004"]
    resumed = job.parent / "out/final"
    assert (resumed / "adapter_model.safetensors").read_bytes() == (expected / "adapter_model.safetensors").read_bytes()
    preferences.assert_same_curves(results.metrics(resumed), results.metrics(expected), tolerance=0)


def stop_during_the_reference_pass():
    from tunelet_trainer.metrics import Recorder

    Recorder.record_reference = lambda recorder, _percent: recorder._work.request_stop()


def test_a_stop_during_the_reference_pass_is_orderly_and_saves_nothing(tiny_model, tmp_path):
    sections = {"parallel": gang.layout("fsdp", 2), "before": stop_during_the_reference_pass}
    out = preferences.run(tmp_path, tiny_model, "dpo", **sections)
    assert not (out / "checkpoints").exists()
