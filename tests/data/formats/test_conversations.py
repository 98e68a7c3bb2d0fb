"""Each dataset format, read as conversations."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.kit.manifests import spec_of
from tunelet_api.reasons import JobError
from tunelet_data.formats.conversations import read_conversations
from tunelet_data.formats.turns import ToolCall, Turn
from tunelet_data.readers.files import DataFile

USER = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
NAN = float("nan")
EXCHANGE = [Turn("user", "Q"), Turn("assistant", "A", has_loss=True)]


@pytest.mark.parametrize(
    ("row", "data"),
    [
        ({"messages": [USER, ANSWER]}, {}),
        ({"Messages": [{"Role": "User", "Content": "Q"}, ANSWER | {"tool_calls": None, "weight": 1.0}]}, {}),
        ({"id": None, "conversations": SHAREGPT, "tools": "[]", "system": ""}, {}),
        ({"conversations": [USER, ANSWER]}, {"format": "sharegpt"}),
        ({"talk": SHAREGPT}, {"columns": {"messages": "talk"}}),
        ({"prompt": "Q", "completion": "A", "text": ""}, {}),
        ({"prompt": [USER], "completion": [ANSWER]}, {}),
        ({"prompt": json.dumps([USER]), "completion": json.dumps([ANSWER])}, {}),
        ({"messages": [json.dumps(USER), ANSWER | {"thinking": False, "weight": NAN}], "tools": NAN}, {}),
        ({"messages": NAN, "prompt": "Q", "completion": "A"}, {}),
        ({"instruction": "Q", "output": "A"}, {}),
        ({"instruction": "Q", "input": "", "output": "A", "text": None}, {}),
        ({"instruction": "Q", "input": None, "output": "A", "history": []}, {}),
        ({"instruction": "Q", "input": NAN, "output": "A"}, {}),
        ({"instruction": "Q", "context": " ", "response": "A"}, {}),
        ({"instruction": "Q", "reply": "A"}, {"columns": {"completion": "reply"}}),
        ({"input": "Q", "output": "A"}, {"columns": {"prompt": "input", "completion": "output"}}),
        ({"input": "Q", "output": "A"}, {"format": "alpaca", "columns": {"prompt": "input"}}),
        ({"messages": None, "prompt": None, "completion": None, "instruction": "Q", "output": "A"}, {}),
    ],
)
def test_every_format_reads_as_the_same_exchange(read, row, data):
    (found,) = read(row, **data)
    assert found.turns == EXCHANGE
    assert found.tools == ()
    assert not found.notices


@pytest.mark.parametrize(
    ("row", "data", "prompt"),
    [
        ({"instruction": "Q", "input": "I", "output": "A"}, {}, "Q\n\nI"),
        ({"instruction": "Q", "context": "I", "response": "A"}, {}, "Q\n\nI"),
        ({"q": "Q", "i": 7, "a": "A"}, {"columns": {"prompt": "q", "input": "i", "completion": "a"}}, "Q\n\n7"),
        ({"instruction": "Q", "input": "I", "output": "A"}, {"chatTemplate": "alpaca"}, "Q\n\n### Input:\nI"),
    ],
)
def test_an_input_follows_its_instruction(read, row, data, prompt):
    assert read(row, **data)[0].turns[0].content == prompt


def test_earlier_turns_are_trained_in_a_history_and_not_in_a_prompt(read):
    with_history, with_prompt = read(
        {"instruction": "Q", "output": "A", "history": [["Q", "A"]]},
        {"prompt": [USER, ANSWER, USER], "completion": "A"},
    )
    assert [turn.has_loss for turn in with_history.turns] == [False, True, False, True]
    assert [turn.has_loss for turn in with_prompt.turns] == [False, False, False, True]


@pytest.mark.parametrize(
    ("row", "data"),
    [
        ({"text": "T", "meta": {"url": "u"}}, {}),
        ({"text": "T", "label": 1}, {"format": "text"}),
        ({"body": "T"}, {"columns": {"text": "body"}}),
        ({"text": "T", "prompt": None, "completion": None}, {}),
    ],
)
def test_plain_text_is_recognised(read, row, data):
    assert read(row, **data)[0].turns == [Turn("text", "T", has_loss=True)]


@pytest.mark.parametrize(
    ("row", "data", "notice"),
    [
        ({"q": "Q", "context": "I", "completion": "A"}, {"columns": {"prompt": "q"}}, "'context' is not trained on"),
        ({"messages": [USER, ANSWER], "reasoning": "R"}, {}, "'reasoning' is not trained on"),
        ({"prompt": "Q", "completion": "A", "tools": "[{}]"}, {}, "'tools' is not trained on"),
        ({"text": "T", "emotion": "joy"}, {}, "Only the column 'text'"),
        ({"text": "T"}, {"systemPrompt": "S"}, "without a chat template or a system prompt"),
    ],
)
def test_content_that_is_unexpectedly_not_trained_on_gets_a_notice(read, row, data, notice):
    assert notice in read(row, **data)[0].notices[0]


FUNCTION = {"name": "getIt", "parameters": {"type": "object", "properties": {"cityName": {"type": "string"}}}}
TOOL = {"type": "function", "function": FUNCTION}
ARGUMENTS = {"cityName": "Köln", "Deep": {"Rate": 1.5, "none": None}}
CALL = {"name": "getIt", "arguments": ARGUMENTS}
AS_TEXT = CALL | {"arguments": json.dumps(ARGUMENTS, separators=(",", ":"))}
RESULT = {"role": "tool", "content": '{"Rain": true}'}


def calling(function, **message):
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}], **message}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, calling(CALL, content=""), RESULT], "tools": [TOOL]},
        {"messages": [USER, calling({"name": "getIt", "args": ARGUMENTS}), RESULT], "tools": [json.dumps(TOOL)]},
        {"messages": [USER, calling(AS_TEXT, content=None), RESULT], "tools": json.dumps([TOOL])},
        {"messages": [USER, calling(CALL, content=[]), RESULT | {"content": {"Rain": True}}], "tools": [FUNCTION]},
        {"messages": [USER, {"role": "assistant", "tool_calls": json.dumps([CALL])}, RESULT], "tools": [TOOL]},
        {
            "messages": [USER, {"role": "assistant", "function_call": AS_TEXT}, RESULT | {"role": "function"}],
            "functions": [FUNCTION],
        },
        {
            "conversations": [
                SHAREGPT[0],
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": RESULT["content"]},
            ],
            "tools": json.dumps([FUNCTION]),
        },
    ],
)
def test_tool_use_reads_the_same_in_every_spelling(read, row):
    (found,) = read(row)
    called = Turn("assistant", "", has_loss=True, tool_calls=(ToolCall("getIt", ARGUMENTS),))
    assert found.turns == [EXCHANGE[0], called, Turn("tool", RESULT["content"])]
    assert found.tools == (TOOL,)


def test_in_parquet_a_call_gains_no_argument_of_another(tmp_path):
    all_arguments = [{"a": 1}, {"b": "x"}]
    rows = [{"messages": [USER, calling({"name": "f", "arguments": arguments})]} for arguments in all_arguments]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = read_conversations([DataFile(tmp_path / "a.parquet", "a.parquet")], spec_of().data)
    assert [row.turns[1].tool_calls[0].arguments for row in found] == all_arguments


@pytest.mark.parametrize(
    ("row", "data", "message"),
    [
        ({"text": "Q", "category": "A"}, {}, r"it has 'text', 'category'.* data.format: text"),
        ({"text": "Q", "label_name": "A"}, {}, "it has 'text', 'label_name'"),
        ({"instruction": "Q"}, {}, "no field 'output'"),
        ({"instruction": "", "input": "Q", "output": "A", "text": "T"}, {}, "field 'instruction' is empty"),
        ({"instruction": "S", "prompt": "Q", "response": "A"}, {}, "both 'instruction' and 'prompt'"),
        ({"messages": [USER, calling({"name": "f", "kwargs": {"a": 1}})]}, {}, "with 'kwargs', and no 'arguments'"),
        ({"instruction": "Q", "output": "A"}, {"columns": {"input": "contxt"}}, "a.jsonl: no field 'contxt'"),
        ({"instruction": "Q", "output": "A", "history": ["Q"]}, {}, r"field 'history' must be a list of \[question"),
        ({"conversations": [{"from": "alice", "value": "Q"}]}, {}, r"conversations\[0\].from is 'alice'"),
        ({"messages": [USER, calling(CALL | {"arguments": "{'a': 1}"})]}, {}, r"tool_calls.arguments: not JSON"),
        ({"messages": [USER, calling(CALL | {"arguments": [1]})]}, {}, "arguments must be an object"),
        ({"messages": [USER | {"reasoning": "R"}, ANSWER]}, {}, "only the assistant can have"),
        ({"messages": [USER, ANSWER], "tools": ["getIt"]}, {}, "field 'tools' must be a list of objects"),
    ],
)
def test_a_row_that_fits_no_format_is_refused_with_its_cause(read, row, data, message):
    with pytest.raises(JobError, match=message):
        read(row, **data)
