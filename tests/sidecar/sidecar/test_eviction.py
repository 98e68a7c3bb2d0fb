"""What the sidecar does with an upload that is under way when an eviction's checkpoint arrives."""

import threading
import time
from contextlib import contextmanager

import pytest

from tests.kit.http_proxy import HttpProxy
from tests.kit.parts import until
from tests.kit.work import output_lock, work_dir
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.records import encode
from tunelet_sidecar.sidecar.program import Sidecar
from tunelet_sidecar.sidecar.publish import Publisher
from tunelet_sidecar.storage import open_store
from tunelet_sidecar.storage.transfer import PART_BYTES

LARGE = bytes(PART_BYTES + 1)


class Gate:
    """Holds back the parts of the uploads into one folder, until it is opened."""

    def __init__(self, folder):
        self._folder = folder
        self.reached = threading.Event()
        self.opened = threading.Event()
        self.aborted = threading.Event()
        self.parts = 0

    def __call__(self, request):
        if self._folder in request.path and "partNumber" in request.path:
            self.parts += 1
            self.reached.set()
            self.opened.wait(60)
        if self._folder in request.path and request.method == "DELETE" and "uploadId" in request.path:
            self.aborted.set()


@pytest.fixture
def running(minio, bucket, tmp_path):
    """Runs a sidecar behind a gate, and yields its work directory and its output."""

    @contextmanager
    def run(gate, export="final", **sections):
        with HttpProxy(minio, gate) as proxy:
            sections |= {"output": {"uri": f"s3://{bucket}/out"}, "storage": {"endpoint": proxy.endpoint}}
            work = work_dir(tmp_path / "work", checkpoint={"export": export}, **sections)
            output = Output(open_store(work.job.spec.output.uri, work.job.spec.storage))
            output.store.write("claim.json", encode(output_lock(work.job.spec)))
            stop = threading.Event()
            sidecar = threading.Thread(target=Sidecar(work, stop).run, daemon=True)
            sidecar.start()
            try:
                yield work, output
            finally:
                gate.opened.set()
                stop.set()
                sidecar.join()
            assert work.first_failure() is None

    return run


def save(work, step, content=LARGE):
    """Saves a step through `held/`, so that the running sidecar never sees half of it."""
    work.saving_checkpoint(step).mkdir(parents=True)
    (work.saving_checkpoint(step) / "__0_0.distcp").write_bytes(content)
    work.hold_checkpoint(step)
    work.release_held()


def test_the_last_checkpoint_does_not_wait_for_an_earlier_one(running):
    gate = Gate("step-00000005")
    with running(gate) as (work, output):
        save(work, 5)
        assert gate.reached.wait(30)
        work.request_stop()
        save(work, 6)
        until(lambda: output.complete_steps("checkpoints") == [6], "step 6", 30)
        assert gate.aborted.wait(30)


def test_an_upload_goes_on_while_the_stop_has_saved_nothing_later(running):
    gate = Gate("step-00000005")
    with running(gate) as (work, output):
        save(work, 5)
        assert gate.reached.wait(30)
        work.request_stop()
        time.sleep(0.3)
        gate.opened.set()
        until(lambda: output.complete_steps("checkpoints") == [5], "step 5", 30)
    assert gate.parts == 2


def test_an_upload_goes_on_if_the_last_checkpoint_is_too_slow_for_the_grace_period(running, monkeypatch):
    monkeypatch.setattr(WorkDir, "seconds_since_stop", lambda _: 0)
    gate = Gate("checkpoints/")
    with running(gate, run={"gracePeriodSeconds": 1}) as (work, output):
        save(work, 4)
        assert gate.reached.wait(30)
        time.sleep(1.1)
        gate.opened.set()
        notices = until(lambda: work.report().notices, "a notice", 30)
        assert "run.gracePeriodSeconds is 1" in notices[0]

        gate.reached.clear()
        gate.opened.clear()
        save(work, 5)
        assert gate.reached.wait(30)
        work.request_stop()
        save(work, 6)
        time.sleep(0.3)
        gate.opened.set()
        until(lambda: output.complete_steps("checkpoints") == [4, 5, 6], "all steps", 30)


def test_an_export_is_abandoned_without_a_notice(running, tmp_path, monkeypatch):
    export = tmp_path / "export"
    export.mkdir()
    (export / "model.safetensors").write_bytes(LARGE)
    monkeypatch.setattr(Publisher, "_export", lambda *_: export)
    monkeypatch.setattr(Publisher, "_fetch_metrics", lambda *_: b"")
    monkeypatch.setattr("tunelet_sidecar.sidecar.publish.loss_plot", lambda _: "")
    monkeypatch.setattr("tunelet_sidecar.sidecar.publish.model_card", lambda *_: "")
    gate = Gate("exports/")
    with running(gate, export="every") as (work, output):
        save(work, 5, b"small")
        assert gate.reached.wait(30)
        work.request_stop()
        assert gate.aborted.wait(30)
        assert output.complete_steps("exports") == []
        assert not work.report().notices
