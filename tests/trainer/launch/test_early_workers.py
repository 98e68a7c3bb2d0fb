import json
import sys

import pytest
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from tests.kit import programs
from tests.kit.work import work_dir
from tunelet_model.compat.torch import starting_workers_with
from tunelet_trainer.launch import early_workers

# Stands in for the worker's imports and training, around the real hand-over.
SCRIPT = """
import json, os, pathlib, sys
from tunelet_trainer.launch.early_workers import Waiting
if "--early" in sys.argv:
    Waiting().for_torchrun()
seen = dict(os.environ, early="--early" in sys.argv)
pathlib.Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
"""


def launch(work, processes, folder):
    """Returns what each rank saw, when torchrun starts that many."""
    worker = early_workers.WORKER
    early_workers.WORKER = (sys.executable, "-c", SCRIPT, str(folder))
    config = LaunchConfig(1, 1, processes, run_id="test", rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0")
    try:
        with early_workers.EarlyWorkers(work) as workers, starting_workers_with(workers.start):
            elastic_launch(config, "unused")()
    finally:
        early_workers.WORKER = worker
    return [json.loads(path.read_text()) for path in sorted(folder.glob("?.json"))]


@pytest.mark.slow
@pytest.mark.parametrize(("found", "are_early"), [(2, True), (1, False), (3, False)])
def test_early_workers_train_only_if_torchrun_starts_as_many(found, are_early, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    work = work_dir(tmp_path / "work", parallel={"processesPerNode": 2})
    ranks = programs.call("trainer", False, launch, work, found, tmp_path)
    assert [rank["LOCAL_RANK"] for rank in ranks] == [str(number) for number in range(found)]
    assert {rank["WORLD_SIZE"] for rank in ranks} == {str(found)}
    assert {rank["early"] for rank in ranks} == {are_early}
    assert all(rank["MASTER_PORT"] for rank in ranks)
