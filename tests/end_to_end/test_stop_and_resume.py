"""A job that is stopped or killed resumes, and ends as an undisturbed one does."""

import json
import os
import shutil
import signal
import time
from functools import partial

import psutil
import pytest

from tests.kit import gang, results
from tests.kit.forked import ENDLESS, Run, run_job
from tests.kit.local import tunelet, write_job
from tests.kit.parts import CHECKOUT, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

STEPS = 60
TRAINING = {"maxSteps": STEPS, "globalBatchSize": 7, "learningRate": 1e-4}


@pytest.fixture(scope="module")
def job_in(tiny_model, tiny_data):
    return lambda folder, **sections: write_job(folder, tiny_model, tiny_data, **{"training": TRAINING} | sections)


@pytest.fixture(scope="module")
def undisturbed(job_in, tmp_path_factory):
    job = job_in(tmp_path_factory.mktemp("job"), checkpoint={"everySteps": 25, "keep": 2})
    run_job(job)
    return job.parent / "out"


def assert_undisturbed(final, undisturbed):
    results.assert_same_adapter(results.tensors(final), results.tensors(undisturbed / "final"))
    assert [line["step"] for line in results.metrics(final)] == list(range(1, STEPS + 1))


def test_only_the_newest_checkpoints_and_their_exports_are_kept(undisturbed):
    for folder in ("checkpoints", "exports"):
        assert sorted(path.name for path in (undisturbed / folder).iterdir()) == ["step-00000050", "step-00000060"]


def stop_at(job, text, number, **options):
    """Sends the signal once the log holds the text, and returns the folder of the checkpoint that it caused."""
    with Run(job, **options) as run:
        run.wait_for(text, seconds=600)
        run.send_signal(number)
        assert run.wait() == 128 + number, run.log
    manifest = max(job.parent.glob("out/checkpoints/*/manifest.json"))
    step = json.loads(manifest.read_text())["step"]
    assert f"Step {step} is stored" in run.log
    assert run.last_step == step
    assert "Traceback" not in run.log, run.log
    return manifest.parent


def test_a_signal_loses_no_step_from_zero_3_on_two_nodes_to_fsdp_on_three_to_ddp_on_one(job_in, undisturbed, tmp_path):
    """The first run is cold: its workers import DeepSpeed themselves, and its second pod stages without torch."""
    zero_3 = {"nodes": 2, "strategy": "deepspeed", "deepspeed": {"stage": 3}}
    first = stop_at(job_in(tmp_path, parallel=zero_3), " step 6/", signal.SIGINT, cold=True)  # In the second epoch.
    fsdp = {"nodes": 3, "strategy": "fsdp", "hybridShard": False}
    second = stop_at(job_in(tmp_path, parallel=fsdp), "gradNorm", signal.SIGTERM)
    assert len(list(first.glob("__?_0.distcp"))) == 2
    assert len(list(second.glob("__?_0.distcp"))) == 3

    log = run_job(job_in(tmp_path)).log

    assert log.count("gradNorm") == STEPS - int(second.name.removeprefix("step-"))
    assert_undisturbed(tmp_path / "out/final", undisturbed)


def pause_after_each_of_two_checkpoints(go_on):
    gang.before_step(11, lambda _: until(go_on.exists, "the test", pause=0.02))
    gang.before_step(21, lambda _: time.sleep(600))


def test_a_killed_sidecar_is_restarted_and_a_killed_worker_is_named(job_in, undisturbed, tmp_path):
    job = job_in(tmp_path, checkpoint={"everySteps": 10})
    checkpoints = tmp_path / "out/checkpoints"
    with Run(job, before=partial(pause_after_each_of_two_checkpoints, tmp_path / "go on")) as run:
        run.wait_for("Stored")
        sidecar = run.program("sidecar")
        sidecar.kill()
        until(lambda: not sidecar.is_running(), "the sidecar to end", pause=0.02)
        (tmp_path / "go on").touch()
        until((checkpoints / "step-00000020/manifest.json").exists, "the next sidecar's upload", 120, pause=0.02)
        run.program("worker").kill()
        assert run.wait() == 70, run.log
    assert "Rank 0 was killed by SIGKILL" in run.log.splitlines()[-1]
    assert "Resuming from step 20" in run_job(job).log
    assert_undisturbed(tmp_path / "out/final", undisturbed)


def log_to_a_terminal(pipe):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    os.dup2(os.open(pipe, os.O_WRONLY), 2)


def test_a_closed_terminal_stores_the_step_and_leaves_no_temporary_folder(job_in, tmp_path):
    pipe = tmp_path / "terminal"
    os.mkfifo(pipe)
    with Run(job_in(tmp_path, training=ENDLESS), before=partial(log_to_a_terminal, pipe)) as run:
        with pipe.open() as terminal:
            assert any(" step 3/" in line for line in terminal)
            run.send_signal(signal.SIGHUP)
        assert run.wait() == 128 + signal.SIGHUP
    assert list(tmp_path.glob("out/checkpoints/*/manifest.json"))
    assert not list(tmp_path.glob("tmp/tunelet-*"))
    assert not list(tmp_path.glob("tmp/torchelastic_*"))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_killing_the_command_leaves_no_process_behind(job_in, tmp_path):
    with Run(job_in(tmp_path, training=ENDLESS)) as run:
        run.wait_for(" step 1/")
        children = run.children()
        run.send_signal(signal.SIGKILL)
        run.wait()
    assert len(children) >= 4, "sidecar, launcher, torchrun and worker"
    until(lambda: not any(map(is_alive, children)), "the processes to end", seconds=45)


def test_a_finished_job_returns_at_once(job_in, undisturbed, tmp_path):
    shutil.copytree(undisturbed, tmp_path / "out")
    run = run_job(job_in(tmp_path, parallel={"nodes": 2}))
    assert run.stdout == f"{tmp_path / 'out/final'}\n"
    (line,) = run.log.splitlines()
    assert "Nothing to train" in line


def test_a_half_written_export_is_made_again_without_training(job_in, undisturbed, tmp_path):
    shutil.copytree(undisturbed, tmp_path / "out")
    (tmp_path / "out/final/manifest.json").unlink()
    (tmp_path / "out/final/adapter_model.safetensors").write_bytes(b"half")
    assert "gradNorm" not in run_job(job_in(tmp_path)).log
    results.assert_complete(tmp_path / "out/final")
    assert_undisturbed(tmp_path / "out/final", undisturbed)


def test_a_damaged_checkpoint_is_skipped_for_the_one_before(tiny_model, tiny_data, undisturbed, tmp_path):
    shutil.copytree(undisturbed, tmp_path / "out", ignore=shutil.ignore_patterns("final"))
    shard = tmp_path / "out/checkpoints/step-00000060/__0_0.distcp"
    shard.write_bytes(shard.read_bytes()[::-1])
    report = gang.run(tmp_path, tiny_model, tiny_data, training=TRAINING)
    assert "Skipping step 60" in report.notices[0]
    assert report.resumed_from_step == 50
    assert_undisturbed(tmp_path / "out/final", undisturbed)


def test_an_output_of_format_1_resumes_to_the_adapter_that_it_led_to(tmp_path):
    """The run is cold, since `stage` resumes a job with the default settings without importing torch."""
    stored = shutil.copytree(CHECKOUT / "tests/end_to_end/format-1", tmp_path / "stored")
    assert "Resuming from step 2" in tunelet("run", stored / "job.yaml").stderr
    results.assert_same_adapter(results.tensors(stored / "out/final"), results.tensors(stored / "expected"))


def test_a_result_that_the_user_has_edited_is_left_alone(job_in, undisturbed, tmp_path):
    shutil.copytree(undisturbed, tmp_path / "out")
    (tmp_path / "out/final/README.md").write_text("My own words.")
    assert "final/README.md has been changed" in run_job(job_in(tmp_path), code=1).log
    assert (tmp_path / "out/final/README.md").read_text() == "My own words."
