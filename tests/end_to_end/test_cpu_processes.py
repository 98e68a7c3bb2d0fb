"""On a CPU, `tunelet run` chooses the number of processes, and `tunelet plan` knows it."""

import json
import os
import re
import signal

import pytest

from tests.kit import gang, results
from tests.kit.forked import Run
from tests.kit.local import write_job
from tunelet_cli.local import run as local_run
from tunelet_cli.local.plan import show
from tunelet_cli.manifest import load_job

# So many steps make even a tiny model's job a long one.
LONG = {"maxSteps": 10**7, "globalBatchSize": 23, "learningRate": 1e-3, "schedule": "constant", "warmupSteps": 0}
GIB = 2**30


@pytest.fixture
def planned(tiny_model, tiny_data, tmp_path, capsys, monkeypatch):
    """Returns the number of processes that `tunelet plan` prints, on a machine of that size."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def planned(cores=4, memory=64 * GIB, data=tiny_data, **sections):
        monkeypatch.setattr(local_run, "usable_cores", lambda: cores)
        monkeypatch.setattr(local_run, "usable_memory", lambda: memory)
        job = write_job(tmp_path, tiny_model, data, **{"training": LONG, "lora": {"rank": 1}} | sections)
        assert show(load_job(job), None) == 0
        return int(re.search(r"x (\d+) processes", capsys.readouterr().out)[1])

    return planned


@pytest.mark.parametrize(
    ("case", "processes"),
    [
        ({}, 4),
        ({"cores": 1}, 1),
        ({"cores": 64}, 5),  # Each has 12 threads, since the step has too few tokens for more.
        ({"memory": 3 * GIB}, 2),
        ({"memory": 1 * GIB}, 1),
        ({"training": LONG | {"maxSteps": 100}}, 1),
        ({"training": LONG | {"globalBatchSize": 2}}, 1),
        ({"method": "full", "lora": None}, 1),
        ({"lora": {"dropout": 0.1}}, 1),
        ({"parallel": {"processesPerNode": 3}}, 3),
        ({"parallel": {"strategy": "fsdp"}}, 1),
        ({"parallel": {"nodes": 2}}, 1),
        ({"resources": {"limits": {"memory": "64Gi"}}}, 1),
    ],
    ids=str,
)
def test_the_number_of_processes_follows_the_machine_and_the_job(case, processes, planned):
    assert planned(**case) == processes


def test_a_thread_count_of_the_users_leaves_one_process(planned, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert planned() == 1


@pytest.mark.parametrize(("lengths", "processes"), [((500, 500), 2), ((900, 100), 1)])
def test_examples_that_split_unevenly_leave_one_process(lengths, processes, planned, tmp_path):
    data = tmp_path / "two.jsonl"
    data.write_text("".join(json.dumps({"prompt": "a", "completion": "b" * length}) + "\n" for length in lengths))
    assert planned(cores=2, data=data) == processes


def _on_two_cores():
    del os.environ["OMP_NUM_THREADS"]
    local_run.usable_cores = lambda: 2


def _train_a_little(job, before):
    """Returns the log of a run that is stopped after its first step."""
    with Run(job, before=before) as run:
        run.wait_for(f"/{LONG['maxSteps']} loss", seconds=600)
        run.send_signal(signal.SIGINT)
        assert run.wait() == 128 + signal.SIGINT, run.log
    return run.log


@pytest.mark.slow
@pytest.mark.usefixtures("plain_matmuls")
def test_run_starts_the_planned_processes_again_at_a_restart_and_learns_what_one_does(
    planned, tiny_model, tiny_data, tmp_path
):
    assert planned(cores=2, lora={}) == 2
    job = write_job(tmp_path / "chosen", tiny_model, tiny_data, training=LONG)
    for _ in range(2):  # The second attempt skips the preflight.
        log = _train_a_little(job, _on_two_cores)
        assert "Starting 2 processes on 2 cores" in log
        assert "world size 2" in log
    assert "world size 1" in _train_a_little(job, None)

    steps = results.metrics(max(job.parent.glob("out/checkpoints/step-*")))
    alone = gang.train(tmp_path / "alone", tiny_model, tiny_data, training=LONG | {"maxSteps": len(steps)})
    results.assert_same_steps(steps, results.metrics(alone / "final"))
