"""`tunelet.run`, from a script as a user writes it."""

import os
import signal
import subprocess
import sys

import pytest

from tests.kit import results
from tests.kit.forked import ENDLESS
from tests.kit.local import write_job
from tests.kit.parts import until
from tunelet import FineTuneJob, JobFailedError, run

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, tunelet
try:
    tunelet.run(sys.argv[1])
except KeyboardInterrupt:
    print("interrupted")
"""


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return handlers, dict(os.environ), os.getcwd()  # noqa: PTH109


def test_a_job_trains_and_leaves_the_callers_process_as_it_was(tiny_model, tiny_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "json.py").write_text("raise SystemExit('a file in the working directory was imported')")
    inputs = {"model": {"uri": str(tiny_model)}, "data": {"train": [str(tiny_data)]}}
    before = process_state()
    report = run(FineTuneJob("local", **inputs, training={"maxSteps": 2}, output={"uri": "out"}), cpu=True)
    assert process_state() == before
    assert report.artifact.uri == str(tmp_path / "out/final")
    assert report.progress.step == 2
    assert "step 2" in capsys.readouterr().err
    results.load_strictly(tiny_model, tmp_path / "out/final")


def test_a_failure_is_raised_with_its_reason(tiny_model, tmp_path, capsys):
    with pytest.raises(JobFailedError, match=r"absent\.jsonl") as raised:
        run(write_job(tmp_path, tiny_model, "absent.jsonl"), quiet=True)
    assert raised.value.reason == "DataNotFound"
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_the_job_stores_a_checkpoint_and_stops_with_its_caller(number, tiny_model, tiny_data, tmp_path):
    job = write_job(tmp_path, tiny_model, tiny_data, training=ENDLESS)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, job], **pipes, start_new_session=True) as script:
        next(line for line in script.stderr if "step 1" in line)
        os.killpg(script.pid, number)  # As a terminal and Jupyter do.
        printed, _ = script.communicate()

    def checkpoints():
        return list(tmp_path.glob("out/checkpoints/*/manifest.json"))

    if number == signal.SIGINT:
        assert printed == "interrupted\n"
        assert checkpoints()
    until(checkpoints, "the checkpoint of a stop", 60)
