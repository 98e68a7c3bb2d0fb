"""Preference tuning on a GPU, against the same job on the CPU."""

import math
from functools import partial

import pytest

from tests.kit import gang, gpus, preferences, reference, results

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "strategy"), [("dpo", "fsdp"), ("kto", "ddp")])
def test_a_resumed_job_on_two_gpus_learns_what_one_on_the_cpu_does(kind, strategy, tiny_model, tmp_path, monkeypatch):
    reference.adapted(reference.base(tiny_model), tmp_path / "adapter")
    sections = {"model": {"dtype": "float32"}, "lora": {"initFrom": str(tmp_path / "adapter")}}
    run = partial(preferences.run, base=tiny_model, kind=kind, **sections)
    run(tmp_path / "gpu", before=partial(gang.stop_after, 2), parallel=gpus.layout(strategy, 2))
    on_gpu = run(tmp_path / "gpu", parallel=gpus.layout(strategy, 2)) / "final"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    on_cpu = run(tmp_path / "cpu", before=assert_on_cpu) / "final"
    preferences.assert_same_curves(results.metrics(on_gpu), results.metrics(on_cpu))
    results.assert_same_adapter(results.tensors(on_gpu), results.tensors(on_cpu))


def assert_on_cpu():
    import torch

    assert not torch.cuda.is_available()


def test_in_bfloat16_dpo_begins_at_ln_2_and_learns(tiny_model, tmp_path, capability):
    capability(90)
    out = preferences.run(tmp_path, tiny_model, "dpo", model={"dtype": "bfloat16"}, parallel=gpus.layout("ddp", 1))
    first, *_, last = results.metrics(out / "final")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-3)
    assert last["evalRewardAccuracy"] > 0.8
