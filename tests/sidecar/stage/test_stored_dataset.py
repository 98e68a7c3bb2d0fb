"""The tokenized dataset in the output: who stores it, who reuses it, and when it is deleted."""

import json
import os
import subprocess
import sys
from datetime import date
from functools import partial

import pytest

from tests.kit import gang, tiny
from tunelet_api.reasons import JobError, Reason
from tunelet_pod.workdir import write
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.stage import dataset, stored_dataset
from tunelet_sidecar.stage.prepare import restore_run
from tunelet_sidecar.stage.program import stage
from tunelet_sidecar.storage import open_store

SHORT = {"maxLength": 40, "validationFraction": 0.2}
WEIGHTS = "final/adapter_model.safetensors"


@pytest.fixture
def tokenized(monkeypatch):
    """Gets an item each time that a pod tokenizes."""
    calls = []
    original = dataset.DatasetPipeline.write
    monkeypatch.setattr(dataset.DatasetPipeline, "write", lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.fixture
def staged(tiny_model, tiny_data, tmp_path):
    return lambda **sections: gang.staged(tmp_path, tiny_model, tiny_data, **sections)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored_in(tmp_path):
    return sorted((tmp_path / "out/prepared").glob("*/dataset.json"))


def test_other_pods_and_later_attempts_get_pod_0s_tokens_counts_and_notices(
    tiny_model, tiny_data, output_sections, tokenized, tmp_path
):
    rows = [json.loads(line) | {"rating": 5} for line in tiny_data.read_text().splitlines()]
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows * 2))
    sections = {"parallel": {"nodes": 2}, "data": SHORT, **output_sections}
    pods = [work for _ in range(2) for work in gang.work_dirs(tmp_path, tiny_model, data, sections)]
    for work in pods:
        write(work.storage_file, stage(work))

    assert len(tokenized) == 1
    assert all(files_in(work.prepared) == files_in(pods[0].prepared) for work in pods)
    assert pods[0].report().data.truncated > 0
    assert all(work.report().data == pods[0].report().data for work in pods)
    assert pods[0].report().notices
    assert pods[2].report().notices == pods[0].report().notices


def test_a_notice_about_a_file_is_given_once_beside_one_about_skipped_rows(tiny_model, tiny_data, tmp_path):
    folder = tmp_path / "rows"
    folder.mkdir()
    (folder / "test.jsonl").write_text(tiny_data.read_text() + "not JSON\n")
    (work,) = gang.work_dirs(tmp_path, tiny_model, folder, {"data": {"onBadRow": "skip"}})

    notices = stage(work).notices

    assert any(notice.startswith("Skipped 1 of") for notice in notices)
    assert sum("suggests held-out data" in notice for notice in notices) == 1


@pytest.mark.parametrize("changed", ["data", "settings", "template", "date", "code"])
def test_whatever_decides_the_tokens_makes_a_new_dataset(changed, tiny_data, tokenized, tmp_path, monkeypatch):
    model = tiny.save_model(tmp_path / "model")
    data = tmp_path / "rows.jsonl"
    data.write_bytes(tiny_data.read_bytes())
    gang.staged(tmp_path, model, data)
    first = stored_in(tmp_path)

    sections = {"output": {"overwrite": True}}
    if changed == "data":
        data.write_bytes(tiny_data.read_bytes().replace(b"red", b"tan"))
    elif changed == "settings":
        sections["data"] = {"lossOn": "all"}
    elif changed == "template":
        (model / "chat_template.jinja").write_text("Hello" + tiny.TEMPLATE)
    elif changed == "date":
        monkeypatch.setattr(dataset, "date", type("Tomorrow", (), {"today": lambda: date(2100, 1, 1)}))
    else:
        monkeypatch.setattr(stored_dataset, "_code_version", lambda: "another")
    gang.staged(tmp_path, model, data, **sections)

    assert len(tokenized) == 2
    assert len(stored_in(tmp_path)) == 1
    assert stored_in(tmp_path) != first


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_a_damaged_dataset_is_tokenized_and_stored_again(damage, staged, tokenized, tmp_path):
    expected = files_in(staged().prepared)
    damage(stored_in(tmp_path)[0].parent / "examples/ids")
    assert files_in(staged().prepared) == expected
    assert files_in(staged().prepared) == expected
    assert len(tokenized) == 2


def test_a_job_whose_output_refuses_the_dataset_says_so_and_leaves_none_of_it(staged, tmp_path, monkeypatch):
    def refuse(*_):
        raise JobError(Reason.STORAGE_FULL, "The bucket is full")

    monkeypatch.setattr(Output, "commit", refuse)
    assert "cannot be stored: The bucket is full" in staged().report().notices[0]
    assert files_in(tmp_path / "out").keys() == {"claim.json"}


def test_a_users_file_named_like_the_folder_does_not_stop_the_job(staged, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/prepared").write_text("mine")
    assert staged().is_staged()
    assert (tmp_path / "out/prepared").read_text() == "mine"


def test_an_export_needs_neither_the_data_nor_the_tokens(tiny_model, tiny_data, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_bytes(tiny_data.read_bytes())
    trained = gang.staged(tmp_path, tiny_model, data)
    data.unlink()
    work = gang.work_dirs(tmp_path, tiny_model, data, {})[0]
    output = Output(open_store(work.job.spec.output.uri, work.job.spec.storage))
    restored = restore_run(work, output, trained.staged.provenance)
    assert restored == trained.staged.model_copy(update={"preflight": None})
    assert files_in(work.tokenizer) == files_in(trained.tokenizer)
    assert not work.examples.exists()


@pytest.mark.slow
def test_a_restart_imports_no_model_library_and_success_leaves_no_copy_of_the_data(tiny_model, tiny_data, tmp_path):
    start = gang.train(tmp_path / "start", tiny_model, tiny_data) / "final"
    sections = {"lora": {"initFrom": str(start)}, "training": gang.TRAINING, "checkpoint": {"export": "final"}}
    uninterrupted = gang.train(tmp_path / "whole", tiny_model, tiny_data, **sections)
    gang.run(tmp_path, tiny_model, tiny_data, partial(gang.stop_after, 2), **sections)
    mine = stored_in(tmp_path)[0].with_name("notes.txt")
    mine.write_text("mine")

    work = gang.work_dirs(tmp_path, tiny_model, tiny_data, sections)[0]
    command = [sys.executable, "-X", "importtime", "-m", "tunelet_sidecar", "stage"]
    done = subprocess.run(command, env=os.environ | work.placement.environment(), capture_output=True, text=True)
    assert work.staged.resume_step == 2
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert imported.isdisjoint({"torch", "transformers", "peft", "pyarrow"})

    resumed = gang.train(tmp_path, tiny_model, tiny_data, **sections)
    assert (resumed / WEIGHTS).read_bytes() == (uninterrupted / WEIGHTS).read_bytes()
    assert files_in(resumed / "prepared") == {str(mine.relative_to(resumed / "prepared")): b"mine"}
