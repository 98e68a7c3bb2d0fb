"""A run of release 0.1.0 resumes, although this release takes other files from its folder or refuses its rows."""

import json
from functools import partial

import pyarrow as pa
import pytest

from tests.kit import gang
from tests.kit.work import save_shard
from tunelet_api.reasons import JobError
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.sidecar.upload import upload_checkpoint
from tunelet_sidecar.stage import inputs
from tunelet_sidecar.stage.data_files import Fetcher
from tunelet_sidecar.storage import open_store

ROWS = [{"prompt": f"Say {number}", "completion": f"{number}"} for number in range(3)]
JSONL = "\n".join(map(json.dumps, ROWS))
METRICS = {"step": 1, "loss": 1, "gradNorm": 1, "learningRate": 1, "tokens": 1, "supervisedTokens": 1, "seconds": 1}


def store_a_step(work):
    save_shard(work, 1)
    (work.waiting_checkpoint(1) / "metrics.jsonl").write_text(json.dumps(METRICS) + "\n")
    upload_checkpoint(work, Output(open_store(work.job.spec.output.uri, work.job.spec.storage)), 1)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def staged(tiny_model, data, tmp_path):
    return partial(gang.staged, tmp_path, tiny_model, data, training=gang.TRAINING)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_run_goes_on_with_the_files_that_it_began_with(staged, data, overwrite, monkeypatch):
    (data / "a.json").write_text(json.dumps(ROWS))
    (data / "a.jsonl").write_text(JSONL)
    (data / "b.jsonl.zst").write_bytes(pa.compress(json.dumps(ROWS[0]).encode(), "zstd", asbytes=True))
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "Fetcher", partial(Fetcher, as_first_release=True))
        store_a_step(staged())

    with monkeypatch.context() as patch:
        placement = gang.placement
        patch.setattr(gang, "placement", lambda *args: placement(*args).model_copy(update={"owner": "a new job"}))
        resumed = staged(output={"overwrite": overwrite})
    assert resumed.report().resumed_from_step == 1
    assert resumed.staged.data.rows == 6
    assert any("goes on with the data files" in notice for notice in resumed.report().notices)

    (data / "a.jsonl").write_text(JSONL + "\n")
    with pytest.raises(JobError, match="not the data that step 1"):
        staged()


def test_a_run_goes_on_with_rows_that_a_new_job_refuses(staged, data, monkeypatch):
    (data / "a.jsonl").write_text(JSONL.replace("}", ', "label": false}'))
    with pytest.raises(JobError, match="'label' is false"):
        staged()
    with monkeypatch.context() as patch:
        patch.setattr("tunelet_data.formats.dialogue.refuse_unsupported", lambda *_: None)
        patch.setattr("tunelet_sidecar.stage.stored_dataset._code_version", lambda: "earlier")
        store_a_step(staged())

    report = staged().report()
    assert report.resumed_from_step == 1
    assert any("A new job would refuse a row" in notice for notice in report.notices)
