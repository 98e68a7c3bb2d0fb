import pytest
import torch

from tests.kit.work import work_dir
from tunelet_api.reasons import JobError
from tunelet_trainer import torchrun
from tunelet_trainer.torchrun import own_gpus


def test_local_nodes_never_share_a_gpu():
    assert [own_gpus(["4", "5", "6", "7", "9"], node, 2) for node in (0, 1)] == [["4", "5"], ["6", "7"]]
    with pytest.raises(JobError, match="this machine has 1 GPUs"):
        own_gpus(["0"], 0, 2)


def test_a_pod_that_was_given_a_gpu_does_not_train_on_its_cpu(tmp_path, monkeypatch):
    work = work_dir(tmp_path / "work", resources={"limits": {"nvidia.com/gpu": "1"}})
    for name, value in work.placement.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert torchrun.main() == 1
    assert work.first_failure().reason == "GpuUnusable"
