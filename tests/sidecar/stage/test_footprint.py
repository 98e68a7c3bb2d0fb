"""The plan for a pod's disk and transfers, against what a job really writes, and what `stage` says of it."""

import pytest

from tests.kit import gang
from tests.kit.manifests import spec_of
from tests.kit.work import placement
from tunelet_api.reasons import JobError
from tunelet_api.stored import ModelSize
from tunelet_pod.space import Space, folder_bytes
from tunelet_sidecar.stage import footprint
from tunelet_sidecar.stage.footprint import Footprint
from tunelet_sidecar.stage.program import stage

GIB = 2**30
FULL_8B = ModelSize(trained_parameters=8 * 10**9, stored_bytes=16 * 10**9, exported_bytes=16 * 10**9)


def full_8b(**sections):
    return Footprint(spec_of(method="full", **sections), FULL_8B, GIB, "auto")


def test_the_notice_names_what_an_eviction_loses_and_both_cures_work():
    risk, cure = full_8b(checkpoint={"everySteps": 50}).eviction_notices()
    assert "one every 50 steps" in risk
    assert "288 s" in risk
    assert "above 288" in cure
    assert "3 pods" in cure
    assert max(len(risk), len(cure)) <= 200
    assert full_8b(run={"gracePeriodSeconds": 289}).eviction_notices() == []
    assert full_8b(parallel={"nodes": 3}).eviction_notices() == []
    assert full_8b(parallel={"nodes": 2}).eviction_notices()


@pytest.mark.parametrize(
    ("requested", "capacity", "notice"),
    [(0, 1000, "more than it requests"), (100, 100, "while uploads lag"), (300, 300, None), (None, 1000, None)],
)
def test_a_pod_that_may_run_out_of_disk_is_told_what_to_set(requested, capacity, notice, tmp_path):
    pod = placement(tmp_path).model_copy(update={"disk_request": requested and requested * GIB})
    space = Space(GIB, capacity * GIB, "its limit is", "resources.limits.ephemeral-storage")
    notices = full_8b().check_disk(pod, space)
    assert len(notices) == bool(notice)
    assert all(notice in text and text.endswith("ephemeral-storage to 300Gi") for text in notices)


def test_stage_refuses_a_limit_that_one_checkpoint_exceeds_before_it_writes_to_the_output(
    tiny_model, tiny_data, tmp_path
):
    work = gang.work_dirs(tmp_path, tiny_model, tiny_data, {"method": "full"})[0]
    work.placement.disk_request = work.placement.disk_limit = 200_000
    with pytest.raises(JobError, match=r"Set resources\.limits\.ephemeral-storage to 2Gi") as refusal:
        stage(work)
    assert refusal.value.reason == "OutOfDisk"
    assert not (tmp_path / "out/claim.json").exists()


def test_stage_says_beforehand_that_a_checkpoint_will_miss_the_grace_period(
    tiny_model, tiny_data, tmp_path, monkeypatch
):
    monkeypatch.setattr(footprint, "TRANSFER_RATE", 100)
    assert gang.staged(tmp_path, tiny_model, tiny_data).report().notices[0].startswith("An eviction may lose")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_planned_sizes_are_those_of_the_stored_files(strategy, saved, tiny_data, tmp_path):
    model = saved("llama", hidden_size=256, intermediate_size=1024)
    sections = {"method": "full", "parallel": {"nodes": 2, "strategy": strategy}}
    sections["training"] = gang.TRAINING | {"maxSteps": 1}
    work = gang.staged(tmp_path / "planned", model, tiny_data, **sections)
    planned = Footprint(work.job.spec, work.staged.preflight.size, 0, "never")
    out = gang.train(tmp_path, model, tiny_data, **sections)

    for rank in (0, 1):
        shards = sum(path.stat().st_size for path in out.glob(f"checkpoints/*/__{rank}_*.distcp"))
        assert shards == pytest.approx(planned.checkpoint_share, rel=0.05)
    assert folder_bytes(out / "final") == pytest.approx(planned.exports_on_disk, rel=0.05)
    assert folder_bytes(model) == pytest.approx(planned.model.stored_bytes, rel=0.05)
