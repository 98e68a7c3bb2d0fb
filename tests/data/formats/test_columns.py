"""Every column of a row is used, refused by name, or named in a notice."""

import json

import pytest

from tests.kit.manifests import spec_of
from tunelet_api.reasons import JobError
from tunelet_data.formats.conversations import read_conversations
from tunelet_data.formats.turns import BadRow, Turn
from tunelet_data.readers.files import DataFile

USER = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
CHAT = {"messages": [USER, ANSWER]}
PAIR = {"prompt": "Q", "completion": "A"}
HUMAN = {"from": "human", "value": "Q"}
PREFERENCE = {"chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "bad"}}
EXCHANGE = [Turn("user", "Q"), Turn("assistant", "A", has_loss=True)]
ARGUMENTS = {"enable_thinking": False, "Effort": "low", "budget": 1.5}


@pytest.mark.parametrize("row", [CHAT, PAIR, {"instruction": "Q", "output": "A"}])
@pytest.mark.parametrize("value", [ARGUMENTS, json.dumps(ARGUMENTS), repr(ARGUMENTS)])
def test_a_rows_template_arguments_are_read(read, row, value):
    (found,) = read(row | {"chat_template_kwargs": value})
    assert found.template_arguments == ARGUMENTS
    assert not found.notices


@pytest.mark.parametrize("row", [CHAT, PAIR, {"instruction": "Q", "output": "A"}])
@pytest.mark.parametrize("system", [{"system_prompt": "S"}, {"system": [{"type": "text", "text": "S"}]}])
def test_a_system_prompt_column_is_used(read, row, system):
    (found,) = read(row | system, systemPrompt="the job's")
    assert found.turns == [Turn("system", "S"), *EXCHANGE]
    assert not found.notices


@pytest.mark.parametrize(
    ("row", "data"),
    [
        ({"messages": [USER], "completion": "A"}, {}),
        ({"messages": [USER], "completion": [ANSWER]}, {"format": "messages"}),
        ({"messages": [USER], "response": ANSWER}, {}),
        ({"conversations": [HUMAN], "completion": "A"}, {}),
        ({"messages": repr(CHAT["messages"])}, {}),
        ({"prompt": repr([USER]), "completion": repr([ANSWER])}, {}),
        (PAIR | {"label": True}, {}),
        (CHAT | {"images": [], "videos": None}, {}),
    ],
)
def test_a_row_reads_as_its_author_meant(read, row, data):
    (found,) = read(row, **data)
    assert found.turns == EXCHANGE
    assert not found.notices


@pytest.mark.parametrize(("value", "text"), [(False, "false"), (0, "0"), (True, "true")])
def test_false_and_zero_are_values(read, value, text):
    (found,) = read({"instruction": "Q", "input": value, "output": value, "history": [[value, value]]})
    assert [turn.content for turn in found.turns] == [text, text, f"Q\n\n{text}", text]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIR | {"label": False}, "'label' is false, which marks an answer to avoid"),
        (CHAT | {"label": "False"}, "'label' is false"),
        (CHAT | {"kto_tag": False}, "'kto_tag' is false"),
        (CHAT | {"images": ["cat.jpg"]}, "it has 'images', and only text is trained on"),
        (CHAT | {"image": "cat.jpg"}, "it has 'image'"),
        (PAIR | {"audios": ["a.wav"]}, "it has 'audios'"),
        (PAIR | {"prompt": "<video>Q", "video": "a.mp4"}, "it has 'video'"),
        ({"conversations": [HUMAN], **PREFERENCE}, "its answer is in 'chosen'"),
        ({"prompt": "Q", "chosen": "A", "rejected": "bad"}, "its answer is in 'chosen'"),
        (CHAT | {"chat_template_kwargs": [1]}, "field 'chat_template_kwargs' must be an object"),
        ({"messages": "[{'role': 'user'}\n {'role': 'assistant'}]"}, "write it with json.dumps"),
        ({"messages": "[{'role': print(1)}]"}, "write it with json.dumps"),
    ],
)
def test_a_column_that_changes_what_a_row_means_is_refused_by_name(read, row, message):
    with pytest.raises(JobError, match=message):
        read(row)


@pytest.mark.parametrize(
    ("row", "columns", "unused"),
    [
        (PAIR | {"label": False}, {"prompt": "prompt", "completion": "completion"}, "'label'"),
        (CHAT | {"images": ["cat.jpg"]}, {"messages": "messages"}, "'images'"),
        ({"conversations": [HUMAN], **PREFERENCE}, {"prompt": "conversations", "completion": "chosen"}, "'rejected'"),
        ({"prompt": "Q", "chosen": CHAT["messages"]}, {"messages": "chosen"}, "'prompt'"),
    ],
)
def test_the_advice_of_each_refusal_works(read, row, columns, unused):
    (found,) = read(row, columns=columns)
    assert found.turns == EXCHANGE
    assert found.notices == (f"Columns that are not used: {unused}",)


@pytest.mark.parametrize(
    ("row", "notice"),
    [
        (PAIR | {"id": 0, "keep": False, "empty": ""}, "Columns that are not used: 'id', 'keep'"),
        (PAIR | {"label": 0, "image": "logo.png"}, "Columns that are not used: 'label', 'image'"),
        (
            CHAT | PREFERENCE,
            "The columns 'chosen' and 'rejected' are not trained on; objective.type: dpo would use them",
        ),
        (CHAT | {"completion": "other"}, "Columns that are not used: 'completion'"),
        (CHAT | {"system": "S", "system_prompt": "other"}, "Columns that are not used: 'system_prompt'"),
        (
            {"messages": [{"role": "system", "content": "S"}, USER, ANSWER], "system": "other"},
            "The field 'system' is not used in rows that have a system message",
        ),
        (
            PAIR | {"prompt": json.dumps([USER])},
            "The field 'prompt' looks like messages, but is text as the completion is",
        ),
    ],
)
def test_any_other_column_gets_a_notice(read, row, notice):
    assert read(row)[0].notices == (notice,)


def test_notices_are_few_and_short_however_many_names_there_are(read):
    wide = PAIR | {f"{number}" * 100: 1 for number in range(500)}
    rows = [{"messages": [USER, ANSWER | {f"key{number}": 1}], f"column{number}": 1} for number in range(1000)]
    found = read(wide, *rows)
    notices = {notice for conversation in found for notice in conversation.notices}
    assert all(conversation.notices for conversation in found)
    assert len(notices) == 10
    assert max(map(len, notices)) < 13 * 62  # Twelve names of at most 60 characters, and the words around them.


@pytest.mark.parametrize(
    "row",
    [
        PAIR | {"label": False},
        CHAT | {"images": ["cat.jpg"]},
        {"messages": [USER, ANSWER | {"train_detail": [{"train": False}]}]},
    ],
)
def test_a_run_that_has_begun_with_a_refused_row_goes_on_with_a_notice(tmp_path, row):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    files = [DataFile(tmp_path / "a.jsonl", "a.jsonl")]
    (found,) = read_conversations(files, spec_of().data, resumes=True)
    assert found.turns == EXCHANGE
    assert found.notices[0].startswith("A new job would refuse a row of this run")
    (skipped,) = read_conversations(files, spec_of(data={"onBadRow": "skip"}).data, resumes=True)
    assert isinstance(skipped, BadRow)
