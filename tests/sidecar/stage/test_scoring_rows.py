"""The rows that `stage` leaves for the graders."""

import json

import pytest

from tests.kit import gang, tiny
from tests.kit.manifests import mixed
from tunelet_api.reasons import JobError, Reason
from tunelet_data.scoring.rows import read_rows
from tunelet_data.token_store import open_examples
from tunelet_pod.workdir import write
from tunelet_sidecar.stage import dataset
from tunelet_sidecar.stage.program import stage

EXACT = {"graders": [{"type": "exact"}]}
QUESTION = {"prompt": "Which way?", "completion": "north"}


def jsonl(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def staged(tiny_model, tiny_data, tmp_path):
    return lambda **sections: gang.staged(tmp_path, tiny_model, tiny_data, **sections)


def test_a_test_row_has_the_ids_that_the_exported_tokenizer_gives_a_server(staged, tmp_path):
    from transformers import AutoTokenizer

    chats = [[{"role": "user", "content": "Hello"}, *chat] for chat in tiny.conversations()]
    chats = [[first, {"role": "assistant", "content": "Hi"}, *rest] for first, *rest in chats]
    chats[0][-1]["content"] = "long " * 1000
    test = jsonl(tmp_path / "test.jsonl", *({"messages": chat} for chat in chats))
    work = staged(data={"test": [test], "systemPrompt": "Be brief.", "maxLength": 300})

    served = AutoTokenizer.from_pretrained(work.tokenizer)
    for row, chat in zip(read_rows(work.scoring_rows), chats, strict=True):
        assert row.prompt_ids == served.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        assert row.prompt == [{"role": "system", "content": "Be brief."}, *chat[:-1]]
        assert row.reference == chat[-1]["content"]
        assert row.example is None


@pytest.mark.parametrize("split", ["validation", "validationFraction", "sources"])
def test_each_validation_row_names_its_example_though_rows_were_dropped_and_skipped(split, staged, tmp_path):
    rows = [{"prompt": f"q{number}" + "x" * 99 * (number % 7 == 0), "completion": f"a{number}"} for number in range(60)]
    rows[3] = {"prompt": "no answer"}
    file = jsonl(tmp_path / "rows.jsonl", *rows)
    data = {
        "validation": {"validation": [file]},
        "validationFraction": {"train": [file], "validationFraction": 0.3},
        "sources": mixed({"uri": file, "repeat": 2}, {"uri": file, "systemPrompt": "B"}, validationFraction=0.3),
    }[split]
    work = staged(data=data | {"maxLength": 60, "onBadRow": "skip"}, evaluation=EXACT)

    _, validation = open_examples(work)
    scored = read_rows(work.scoring_rows)
    assert [row.example for row in scored] == list(range(len(validation)))
    for row in scored:
        example = validation[row.example]
        assert example.ids[: len(row.prompt_ids)].tolist() == row.prompt_ids
        assert tiny.tokenizer().decode(example.ids[example.loss_mask]) == f"{row.reference}<|end|>"


def test_the_rows_follow_edits_and_are_made_once_for_all_pods(tiny_model, tiny_data, tmp_path, monkeypatch):
    calls = []
    original = dataset.DatasetPipeline.write
    monkeypatch.setattr(dataset.DatasetPipeline, "write", lambda *args: calls.append(args) or original(*args))

    def references(data=None, **sections):
        sections |= {"parallel": {"nodes": 2}, "data": {"validationFraction": 0.1} | (data or {})}
        found = []
        for work in gang.work_dirs(tmp_path, tiny_model, tiny_data, sections):
            write(work.storage_file, stage(work))
            found.append(
                [row.reference for row in read_rows(work.scoring_rows)] if work.scoring_rows.exists() else None
            )
        assert found[0] == found[1]
        return found[0]

    assert references() is None
    assert len(references(evaluation=EXACT)) == 2
    assert len(references(evaluation={"graders": [{"type": "regex", "pattern": "a"}]})) == 2
    assert len(calls) == 2
    test = tmp_path / "test.jsonl"
    assert references({"test": [jsonl(test, QUESTION)]}) == ["north"]
    assert references({"test": [jsonl(test, QUESTION | {"completion": "south"})]}) == ["south"]
    assert references() is None
    assert len(calls) == 4


def test_rows_that_cannot_be_scored_or_were_trained_on_are_named(staged, tiny_data, tmp_path):
    trained = json.loads(tiny_data.read_text().splitlines()[0])
    test = jsonl(tmp_path / "test.jsonl", QUESTION, {"text": "A text."}, QUESTION | {"prompt": "x" * 300}, trained)
    work = staged(data={"test": [test], "maxLength": 300})

    assert len(read_rows(work.scoring_rows)) == 2
    overlap, plain_text, too_long = work.report().notices[-3:]
    assert overlap.startswith("1 of 2 test rows are in the training data too")
    assert overlap.endswith("line 4")
    assert plain_text.startswith("Not scored: 1 of 4 rows of data.test are plain text")
    assert "have a prompt that fills data.maxLength (300)" in too_long
    assert too_long.endswith("line 3")


@pytest.mark.parametrize(
    ("objective", "rows"),
    [
        ("dpo", [{"prompt": "Which way?", "chosen": "north", "rejected": "south"}]),
        ("kto", [QUESTION | {"label": True}, {"prompt": "Which way?", "completion": "south", "label": False}]),
    ],
)
def test_the_reference_of_preference_data_is_the_good_answer(objective, rows, staged, tmp_path):
    file = jsonl(tmp_path / "rows.jsonl", *rows)
    work = staged(objective={"type": objective}, data={"train": [file], "test": [file]})
    assert [row.reference for row in read_rows(work.scoring_rows)] == ["north"]


def test_the_test_data_of_a_preference_job_needs_no_rejected_answer(staged, tmp_path):
    train = jsonl(tmp_path / "rows.jsonl", {"prompt": "Which way?", "chosen": "west", "rejected": "east"})
    test = jsonl(tmp_path / "test.jsonl", QUESTION)
    work = staged(objective={"type": "dpo"}, data={"train": [train], "test": [test]})
    assert [row.reference for row in read_rows(work.scoring_rows)] == ["north"]


@pytest.mark.parametrize(
    ("row", "grader", "reason", "message"),
    [
        ({"text": "A text."}, {"type": "exact"}, Reason.DATA_INVALID, "no row to score: 1 of 1 rows of data.test are"),
        ({"prompt": "Alone"}, {"type": "exact"}, Reason.DATA_INVALID, "test.jsonl.*line 1"),
        (QUESTION, {"type": "number"}, Reason.GRADER_FAILED, "line 1: its reference has no number"),
        (QUESTION, {"type": "json", "schema": {"type": "text"}}, Reason.INVALID_SPEC, r"not valid at \$.type"),
    ],
)
def test_what_cannot_be_graded_fails_before_training(row, grader, reason, message, staged, tmp_path):
    test = jsonl(tmp_path / "test.jsonl", row)
    with pytest.raises(JobError, match=message) as raised:
        staged(data={"test": [test], "validationFraction": 0.1}, evaluation={"graders": [grader]})
    assert raised.value.reason == reason
