import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from tests.kit.parts import until
from tests.kit.work import output_lock, save_shard, work_dir
from tunelet_api.placement import PROGRAMS
from tunelet_api.reasons import Reason
from tunelet_api.report import Artifact, Failure, Report
from tunelet_api.scores import Score
from tunelet_api.stored import CLAIM, StepMetrics
from tunelet_pod.workdir import write
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.records import encode
from tunelet_sidecar.sidecar.program import Sidecar
from tunelet_sidecar.storage import open_store
from tunelet_sidecar.tracking import follower
from tunelet_sidecar.tracking.session import Tracking

KEYS = {"loss", "gradNorm", "learningRate", "tokens", "supervisedTokens", "seconds"}


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    """Whatever trackers the user has set up, no test reaches them."""
    others = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "WANDB_"))}
    ours = {
        "HOME": str(tmp_path / "home"),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
    }
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setattr(follower, "POLL_SECONDS", 0.02)
    with mock.patch.dict(os.environ, others | ours, clear=True):
        yield
    assert not list((tmp_path / "cwd").iterdir())


@pytest.fixture
def attempt(tmp_path):
    """Stages an attempt of a job, and locks the output for it."""

    def stage(gang, *trackers, resume_step=0, seed=0, **sections):
        sections = {"output": {"uri": str(tmp_path / "out")}} | sections
        work = work_dir(tmp_path / gang, training={"reportTo": list(trackers), "seed": seed}, **sections)
        work.placement.gang = gang
        work.staged.resume_step = resume_step
        output = Output(open_store(work.job.spec.output.uri, work.job.spec.storage))
        output.store.write(CLAIM, encode(output_lock(work.job.spec, gang=gang)))
        return work, output

    return stage


@pytest.fixture
def mlflow(tmp_path):
    from mlflow import MlflowClient

    os.environ |= {"MLFLOW_TRACKING_URI": (tmp_path / "mlflow").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    return MlflowClient()


def line(step, loss=1.0, **more):
    usual = {"grad_norm": 0.5, "learning_rate": 0.25, "tokens": 8, "supervised_tokens": 4, "seconds": 2}
    return StepMetrics(step=step, loss=loss, **usual, **more).model_dump_json() + "\n"


def append(work, *texts):
    with work.metrics.open("a") as file:
        file.write("".join(texts))


def publish(work, scores=None):
    write(work.storage_file, Report(artifact=Artifact(uri="final", digest="sha256:0"), scores=scores))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def board(folder, reader=None):
    reader = (reader or EventAccumulator(str(folder), size_guidance={"tensors": 0})).Reload()
    tags = reader.Tags()["tensors"]
    return {tag: [(event.step, event.tensor_proto.float_val[0]) for event in reader.Tensors(tag)] for tag in tags}


def written_steps(folder):
    events = (event for path in sorted(folder.iterdir()) for event in LegacyEventFileLoader(str(path)).Load())
    return [event.step for event in events if event.HasField("summary")]


def runs(mlflow, experiment="tunelet"):
    return mlflow.search_runs([mlflow.get_experiment_by_name(experiment).experiment_id])


def history(mlflow, run, key="loss"):
    return [(metric.step, metric.value) for metric in mlflow.get_metric_history(run.info.run_id, key)]


def wandb_records(path):
    """The log is in LevelDB's format, whose first block of 32 KiB holds whole records only."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    assert len(content) < 2**15
    header_bytes = 7
    start = header_bytes  # After the file's header, which is as long as a record's.
    records = []
    while start < len(content):
        _, size, _ = struct.unpack_from("<IHB", content, start)
        start += header_bytes
        records.append(Record.FromString(content[start : start + size]))
        start += size
    return records


def plain(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_tensorboard_shows_whole_lines_while_the_job_runs_and_each_is_uploaded_once(attempt, tmp_path, caplog):
    work, output = attempt("first", "tensorboard", "tensorboard")
    folder = tmp_path / "out/tensorboard"
    second = line(2, 2.0, eval_loss=3.0, exact_match=0.5)
    running = Tracking(work, output)
    append(work, line(1), second[:20])
    until(lambda: list(folder.glob("events*")), "a file", 10, 0.02)
    reader = EventAccumulator(str(folder))
    assert board(folder, reader).keys() == KEYS

    append(work, second[20:])
    assert until(lambda: board(folder, reader).get("evalLoss"), "the second step", 10, 0.02) == [(2, 3.0)]
    append(work, line(3, 4.0))
    running.close()
    assert board(folder, reader)["loss"] == [(1, 1.0), (2, 2.0), (3, 4.0)]
    assert board(folder)["exactMatch"] == [(2, 0.5)]
    assert written_steps(folder) == [1, 2, 3]
    assert warnings(caplog) == []


def test_tensorboard_has_each_step_once_after_a_restart_and_a_crash(attempt, output_sections, tmp_path):
    work, output = attempt("first", "tensorboard", **output_sections)
    for steps in ([1, 2], [3, 4, 5]):
        append(work, *map(line, steps))
        Tracking(work, output).close()
    work, output = attempt("second", "tensorboard", resume_step=2, **output_sections)
    append(work, line(1), line(2), line(3, 2.0), line(4, 2.0))
    Tracking(work, output).close()

    for name in output.store.sizes("tensorboard"):
        output.store.download(f"tensorboard/{name}", tmp_path / "copy" / name)
    assert board(tmp_path / "copy")["loss"] == [(1, 1.0), (2, 1.0), (3, 2.0), (4, 2.0)]
    assert written_steps(tmp_path / "copy") == [1, 2, 3, 4, 5, 3, 4]


def test_the_events_of_an_overwritten_run_are_deleted_and_other_files_stay(attempt, tmp_path):
    work, output = attempt("first", "tensorboard")
    append(work, line(1), line(2))
    Tracking(work, output).close()
    output.store.write("tensorboard/mine/events.out.tfevents.1.host", b"")
    work, output = attempt("second", "tensorboard", seed=1)
    append(work, line(1, 2.0))
    Tracking(work, output).close()

    assert output.store.read("tensorboard/mine/events.out.tfevents.1.host")
    shutil.rmtree(tmp_path / "out/tensorboard/mine")
    assert board(tmp_path / "out/tensorboard")["loss"] == [(1, 2.0)]
    assert written_steps(tmp_path / "out/tensorboard") == [1]


@pytest.mark.parametrize("seed", [0, 1])
def test_a_replaced_gang_neither_writes_nor_deletes_events(attempt, seed, caplog, monkeypatch):
    monkeypatch.setattr(follower, "CLOSE_TRIES", 1)
    replaced, _ = attempt("first", "tensorboard", seed=seed)
    work, output = attempt("second", "tensorboard")
    append(work, line(1))
    Tracking(work, output).close()
    files = output.store.sizes("tensorboard")
    append(replaced, line(1), line(2))
    Tracking(replaced, output).close()
    assert output.store.sizes("tensorboard") == files
    assert "taken over" in warnings(caplog)[0]


def test_only_pod_0_reports(attempt):
    work, output = attempt("first", "tensorboard")
    work.placement.node = 1
    append(work, line(1))
    Tracking(work, output).close()
    assert not output.store.sizes("tensorboard")


def test_mlflow_has_one_run_with_each_step_once_over_all_attempts(attempt, mlflow):
    work, output = attempt("first", "mlflow")
    append(work, line(1), line(2))
    Tracking(work, output).close()
    assert runs(mlflow)[0].info.status == "KILLED"

    append(work, line(3))
    work.record_failure(Failure.because(Reason.CRASHED, "on purpose"))
    Tracking(work, output).close()
    assert runs(mlflow)[0].info.status == "FAILED"

    work, output = attempt("second", "mlflow", resume_step=1)
    running = Tracking(work, output)
    until(lambda: runs(mlflow)[0].info.status == "RUNNING", "the run to resume", 10, 0.1)
    append(work, *map(line, range(1, 200)), line(200, eval_loss=3.0))  # More than one request holds.
    publish(work)
    running.close()
    [run] = runs(mlflow)
    assert run.info.status == "FINISHED"
    assert run.info.run_name == "test"
    assert run.data.metrics.keys() == KEYS | {"evalLoss"}
    assert history(mlflow, run) == [(step, 1.0) for step in range(1, 201)]
    assert history(mlflow, run, "evalLoss") == [(200, 3.0)]


def test_the_scores_follow_the_last_step_and_erase_none_of_it(attempt, mlflow, tmp_path, caplog):
    work, output = attempt("first", "tensorboard", "mlflow", "wandb")
    append(work, line(99), line(100))
    publish(work, {"exact": Score(base=0.25, tuned=0.75, low=0.125, high=1), "evalLoss": Score(tuned=2)})
    for _ in range(2):  # The sidecar restarts.
        Tracking(work, output).close()

    expected = {"scores/exact/base": 0.25, "scores/exact/tuned": 0.75, "scores/exact/low": 0.125}
    expected |= {"scores/exact/high": 1, "scores/evalLoss/tuned": 2}
    shown = board(tmp_path / "out/tensorboard")
    assert shown["loss"] == [(99, 1.0), (100, 1.0)]
    for name, value in expected.items():
        assert shown[name][-1] == (100, value)
        assert history(mlflow, runs(mlflow)[0], name) == [(100, value)]
    summary = {}
    for record in wandb_records(min(work.placement.work_dir.rglob("*.wandb"))):
        summary |= plain(record.summary.update)
    assert expected.items() <= summary.items()
    assert warnings(caplog) == []


def test_other_settings_make_another_mlflow_run_and_are_its_params(attempt, mlflow):
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "mine"
    private = {"podTemplate": {"metadata": {"labels": {"a": "private"}}}, "storage": {"secretName": "private"}}
    for seed in (0, 1):
        Tracking(*attempt(f"gang{seed}", "mlflow", seed=seed, data={"systemPrompt": "x" * 9000}, **private)).close()
    found = runs(mlflow, "mine")
    assert sorted(run.data.params["training.seed"] for run in found) == ["0", "1"]
    assert found[0].data.params["training.learningRate"] == "0.0002"
    assert "private" not in str(found[0].to_dictionary())


def test_an_attempt_that_only_publishes_sends_the_steps_of_its_checkpoint(attempt, mlflow):
    work, output = attempt("first", "mlflow", resume_step=100)
    work.resume.mkdir()
    (work.resume / "metrics.jsonl").write_text(line(1) + line(2))
    publish(work)
    Tracking(work, output).close()
    [run] = runs(mlflow)
    assert run.info.status == "FINISHED"
    assert history(mlflow, run) == [(1, 1.0), (2, 1.0)]


def test_a_replaced_gang_does_not_end_the_run(attempt, mlflow):
    work, output = attempt("first", "mlflow")
    running = Tracking(work, output)
    until(lambda: list((work.placement.work_dir.parent / "mlflow").glob("*/*/params/method")), "the run", 10, 0.02)
    work.record_failure(Failure.because(Reason.OUTPUT_TAKEN_OVER, "on purpose"))
    running.close()
    assert runs(mlflow)[0].info.status == "RUNNING"


def test_a_tracker_that_was_down_catches_up_after_one_warning(attempt, mlflow, tmp_path, caplog):
    work, output = attempt("first", "mlflow")
    append(work, line(1))
    running = Tracking(work, output)
    until(lambda: list((tmp_path / "mlflow").glob("*/*/metrics/seconds")), "the first step", 10, 0.02)
    (tmp_path / "mlflow").rename(tmp_path / "away")
    append(work, line(2))
    until(lambda: warnings(caplog), "a warning", 10, 0.02)
    time.sleep(0.3)  # Several retries.
    (tmp_path / "away").rename(tmp_path / "mlflow")
    append(work, line(3))
    running.close()
    assert [step for step, _ in history(mlflow, runs(mlflow)[0])] == [1, 2, 3]
    assert len(warnings(caplog)) == 1


def test_an_unconfigured_tracker_is_named_and_hinders_no_other(attempt, tmp_path, caplog):
    work, output = attempt("first", "mlflow", "tensorboard")
    append(work, line(1))
    Tracking(work, output).close()
    [warning] = warnings(caplog)
    assert "MLFLOW_TRACKING_URI is not set" in warning
    assert board(tmp_path / "out/tensorboard")["loss"] == [(1, 1.0)]


def test_a_refusal_is_logged_without_secrets(attempt, caplog, capfd):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.end_headers()
            self.wfile.write(f"{os.environ['MLFLOW_TRACKING_URI']} refuses my-token".encode())

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        uri = f"http://me:my-password@127.0.0.1:{server.server_port}"
        os.environ |= {"MLFLOW_TRACKING_URI": uri, "MLFLOW_TRACKING_TOKEN": "my-token"}
        Tracking(*attempt("first", "mlflow")).close()
        server.shutdown()
    [warning] = warnings(caplog)
    assert "403" in warning
    assert "my-" not in caplog.text + "".join(capfd.readouterr())


def test_a_tracker_that_hangs_delays_no_checkpoint_and_the_end_only_briefly(attempt, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        work, output = attempt("first", "mlflow", run={"gracePeriodSeconds": 2}, checkpoint={"export": "final"})
        stop = threading.Event()
        sidecar = threading.Thread(target=Sidecar(work, stop).run, daemon=True)
        sidecar.start()
        silent.settimeout(30)
        with silent.accept()[0]:
            save_shard(work, 5)
            stop.set()
            sidecar.join(5)
            assert not sidecar.is_alive()
            assert output.complete_steps("checkpoints") == [5]
            assert work.first_failure() is None
            assert "within 1 s" in warnings(caplog)[0]
            # So that the abandoned thread ends with this test.
            work.record_failure(Failure.because(Reason.OUTPUT_TAKEN_OVER, "on purpose"))


def test_the_sidecar_program_finishes_all_three_runs_without_torch(attempt, mlflow, tmp_path):
    os.environ["SOME_SECRET"] = "my-secret"
    work, _ = attempt("first", "tensorboard", "mlflow", "wandb")
    append(work, line(1), line(2, 2.0, eval_loss=3.0))
    work.outbox.mkdir()  # Otherwise the first stop would release the output lock.
    logs = []
    for start in range(2):
        command = [sys.executable, "-X", "importtime", *PROGRAMS["sidecar"]]
        with (tmp_path / "log").open("w") as log:
            sidecar = subprocess.Popen(command, env=os.environ | work.placement.environment(), stderr=log)
        try:
            until(lambda n=start: len(list(work.placement.work_dir.rglob("*.wandb"))) > n, "W&B's log", 60)
            if start:
                append(work, line(3))
            sidecar.send_signal(signal.SIGTERM)
            assert sidecar.wait(30) == 0
        finally:
            sidecar.kill()
        logs.append((tmp_path / "log").read_text())
        publish(work)

    assert "WARNING" not in "".join(logs)
    assert " torch\n" not in "".join(logs)
    losses = [(1, 1.0), (2, 2.0), (3, 1.0)]
    [run] = runs(mlflow)
    assert run.info.status == "FINISHED"
    assert history(mlflow, run) == losses
    assert board(tmp_path / "out/tensorboard")["loss"] == losses

    stopped, finished = sorted(work.placement.work_dir.rglob("*.wandb"))
    assert stopped.name == finished.name
    assert [record.exit.exit_code for record in wandb_records(stopped) if record.HasField("exit")] == [1]
    records = wandb_records(finished)
    steps = [plain(record.history.item) for record in records if record.HasField("history")]
    assert [(step["_step"], step["loss"]) for step in steps] == losses
    assert {key for key in steps[1] if not key.startswith("_")} == KEYS | {"evalLoss"}
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]
    opened = next(record.run for record in records if record.HasField("run"))
    assert opened.project == "tunelet"
    assert opened.display_name == "test"
    assert plain(opened.config.update)["model.uri"] == "s3://bucket/model"
    assert not {record.WhichOneof("record_type") for record in records} & {"stats", "output", "output_raw", "files"}
    assert b"my-secret" not in finished.read_bytes()
