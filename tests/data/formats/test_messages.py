"""Messages as the other trainers and APIs write them: their roles, parts and loss flags."""

import json

import pytest

from tunelet_api.reasons import JobError
from tunelet_data.formats.turns import ToolCall, Turn

USER = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
CALL = {"name": "stock", "arguments": {"part": "chain"}}
OTHER_CALL = {"name": "price", "arguments": {}}
ASKED = Turn("user", "Q")
ANSWERED = Turn("assistant", "A", has_loss=True)


def text(value, **more):
    return {"type": "text", "text": value, **more}


@pytest.mark.parametrize(
    ("key", "excluded", "included"),
    [
        ("weight", 0, 1),
        ("weight", "0", "1"),
        ("train", False, True),
        ("Train", "False", "TRUE"),
        ("training", False, True),
        ("trainable", False, True),
        ("learn", "no", "yes"),
        ("loss", False, True),
        ("loss_weight", 0.0, 1.0),
        ("loss_scale", 0, 1),
        ("loss_mask", 0, 1),
        ("step_loss_mask", 0, 1),
        ("masked", True, False),
    ],
)
def test_a_flag_excludes_a_turn_from_the_loss(read, key, excluded, included):
    messages = [USER | {key: excluded}, ANSWER | {key: excluded}, USER, ANSWER | {key: included}]
    (found,) = read({"messages": [*messages, USER, ANSWER | {key: None}]})
    assert [turn.has_loss for turn in found.turns[1::2]] == [False, True, True]
    assert not found.notices


def test_flags_on_parts_count_if_they_agree(read):
    excluded = {"role": "assistant", "content": [text("A", train=False), text("B", weight=0)]}
    (found,) = read({"messages": [USER, excluded, USER, ANSWER]})
    assert found.turns[1] == Turn("assistant", "AB", has_loss=False)


@pytest.mark.parametrize(
    "answer",
    [
        [{"role": "assistant", "content": [text("A", train=False), text("B")]}],
        [ANSWER | {"train_detail": [{"begin_offset": 0, "end_offset": 0, "train": False}]}],
        [ANSWER | {"loss": False}, {"role": "tool_call", "content": CALL, "loss": True}],
    ],
)
def test_a_turn_that_is_excluded_only_in_part_is_refused(read, answer):
    with pytest.raises(JobError, match="excludes a piece of a turn"):
        read({"messages": [USER, *answer]})


@pytest.mark.parametrize(
    ("messages", "data", "notice"),
    [
        ([USER | {"name": "Kim"}, ANSWER | {"use": False}], {}, "Keys of messages that are not used: 'name', 'use'"),
        ([USER, ANSWER | {"loss": 0.73}], {}, "not used: 'loss'"),
        ([USER, ANSWER | {"reasoning": "R", "thinking": "other"}], {}, "not used: 'thinking'"),
        ([USER, {"role": "assistant", "content": [text("A", cite=[1])]}], {}, "not used: 'cite'"),
        ([USER, ANSWER | {"tool_calls": [{"function": CALL, "signature": "s"}]}], {}, "not used: 'signature'"),
        ([USER | {"train": True}, ANSWER], {}, "Only the assistant's turns follow their loss flags"),
        ([USER, ANSWER | {"train": False}], {"lossOn": "all"}, "also trains the turns that the rows exclude"),
    ],
)
def test_a_key_that_has_no_effect_gets_a_notice(read, messages, data, notice):
    (found,) = read({"messages": messages}, **data)
    assert len(found.notices) == 1
    assert notice in found.notices[0]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ([{"type": "input_text", "text": "Q"}], [{"type": "output_text", "text": "A", "annotations": []}]),
        ([{"type": "text", "content": "Q"}], [{"type": "text", "value": "A", "text": None}]),
        ([{"text": "Q"}], [{"text": "A"}]),
    ],
)
def test_text_parts_read_the_same_in_every_spelling(read, question, answer):
    (found,) = read({"messages": [USER | {"content": question}, ANSWER | {"content": answer}]})
    assert found.turns == [ASKED, ANSWERED]
    assert not found.notices


@pytest.mark.parametrize(
    "answer",
    [
        [ANSWER | {"reasoning_content": "R"}],
        [ANSWER | {"reasoning": "R", "reasoning_content": "R", "thinking": None}],
        [ANSWER | {"content": [{"type": "thinking", "thinking": "R"}, text("A")]}],
        [ANSWER | {"content": [{"type": "thinking", "thinking": [text("R")]}, text("A")]}],
        [ANSWER | {"content": [{"type": "reasoning", "value": "R"}, text("A")]}],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]}, ANSWER | {"type": "message"}],
    ],
)
def test_reasoning_reads_the_same_in_every_spelling(read, answer):
    (found,) = read({"messages": [USER, *answer]})
    assert found.turns == [ASKED, Turn("assistant", "A", has_loss=True, reasoning="R")]
    assert not found.notices


def test_a_think_block_in_an_answer_stays_in_its_content(read):
    (found,) = read({"messages": [USER, ANSWER | {"content": "<think>\nR\n</think>\n\nA"}]})
    assert found.turns[1] == Turn("assistant", "<think>\nR\n</think>\n\nA", has_loss=True)


def test_ms_swifts_calls_join_the_text_before_them(read):
    calls = [{"role": "tool_call", "content": json.dumps(call)} for call in (CALL, OTHER_CALL)]
    results = [{"role": "tool_response", "content": result} for result in ("4 left", "7")]
    (found,) = read({"messages": [USER, ANSWER, *calls, *results, calls[0]]})
    assert found.turns == [
        ASKED,
        Turn("assistant", "A", has_loss=True, tool_calls=(ToolCall(**CALL), ToolCall(**OTHER_CALL))),
        Turn("tool", "4 left"),
        Turn("tool", "7"),
        Turn("assistant", "", has_loss=True, tool_calls=(ToolCall(**CALL),)),
    ]


@pytest.mark.parametrize(
    "calls",
    [
        json.dumps([CALL, OTHER_CALL]),
        f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>\n<tool_call>{json.dumps(OTHER_CALL)}</tool_call>",
    ],
)
def test_reasoning_may_come_before_a_sharegpt_call(read, calls):
    value = f"<think>\nLook it up.\n</think>\n\n{calls}"
    (found,) = read({"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": value}]})
    assert found.turns[1] == Turn("assistant", "", True, "Look it up.", (ToolCall(**CALL), ToolCall(**OTHER_CALL)))


ANTHROPIC = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "stock", "input": CALL["arguments"]}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [text("4 left")]}]},
]
RESPONSES = [
    {"type": "function_call", "call_id": "c1", "name": "stock", "arguments": json.dumps(CALL["arguments"])},
    {"type": "function_call_output", "call_id": "c1", "output": "4 left"},
]


@pytest.mark.parametrize(("messages", "schema_key"), [(ANTHROPIC, "input_schema"), (RESPONSES, "parameters")])
def test_tool_use_of_the_other_apis_reads_as_openais(read, messages, schema_key):
    (found,) = read({"messages": [USER, *messages, ANSWER], "tools": [{"name": "stock", schema_key: {}}]})
    called = Turn("assistant", "", has_loss=True, tool_calls=(ToolCall(**CALL, id="c1"),))
    assert found.turns == [ASKED, called, Turn("tool", "4 left", tool_call_id="c1"), ANSWERED]
    assert found.tools == ({"type": "function", "function": {"name": "stock", "parameters": {}}},)
    assert not found.notices


def test_a_tools_result_that_only_resembles_parts_stays_json(read):
    result = [{"text": "found", "score": 1}]
    (found,) = read({"messages": [USER, {"role": "tool", "content": result}, ANSWER]})
    assert found.turns[1].content == json.dumps(result)
