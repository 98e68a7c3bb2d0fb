"""Answers as every chat template that TRL ships writes them, parsed back into what they were made from."""

from contextlib import suppress
from datetime import date
from functools import cache

import pytest

from tests.kit import tiny
from tests.kit.manifests import spec_of
from tests.kit.tokenizers import TRL_TEMPLATES, with_template
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.chat.rendering import QUESTION, TOOL, RenderError
from tunelet_data.chat.templates import TEMPLATES
from tunelet_data.formats.turns import Conversation, ToolCall, Turn
from tunelet_data.scoring.answers import decode_answer, learn_answer_syntax

PUBLISHED = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
ARGUMENTS = {
    "city": "São Paulo, SP",
    "code": '  if a["b"] == {1}:\n    print(c, d=2)\n',
    "zip": "10115",
    "empty": "",
    "days": 3,
    "ratio": -0.5,
    "exact": True,
    "tags": ["a, b", 2, False],
    "where": {"lat": 1.5, "name": "x", "inner": {"k": [1]}},
}
CALLS = (
    ToolCall("weather.get_forecast", ARGUMENTS, "call00001"),
    ToolCall("clock", {}, "call00002"),
    ToolCall("add-up", {"n": 1}, "call00003"),
)
TOOLS = [{"function": {"name": CALLS[0].name, "parameters": {"properties": {"zip": {"type": "string"}}}}}]


@cache
def template(name):
    tokenizer = tiny.tokenizer(TEMPLATES[name]) if name in TEMPLATES else with_template(name)
    answers = ChatEncoder(tokenizer, spec_of().data, date.today()).answers(Conversation([QUESTION], ""))
    return tokenizer, answers, learn_answer_syntax(answers)


def written(name, turn):
    """Returns what a model that has learned the turn generates, or None if the template refuses the turn."""
    _, answers, _ = template(name)
    with suppress(RenderError):
        return answers.without_stop(answers.after([QUESTION], turn, [TOOL] if turn.tool_calls else []).text, turn)
    return None


def plain(calls):
    return [call.plain() for call in calls]


@pytest.mark.parametrize("name", [*PUBLISHED, "chatml", "zephyr", "alpaca", "plain"])
def test_each_part_of_an_answer_comes_back(name):
    _, _, syntax = template(name)
    for reasoning in ("", "Two and two, so 4."):
        text = written(name, Turn("assistant", "It is {four}.", reasoning=reasoning))
        parsed = syntax.parse(text)
        assert parsed.content == "It is {four}."
        assert parsed.reasoning == (reasoning if reasoning in text else "")
        assert parsed.tool_calls == []

    for calls in (CALLS, CALLS[:1], CALLS[1:2], CALLS[2:]):
        for content, reasoning in (("", ""), ("One moment.", ""), ("", "A tool knows."), ("Wait.", "A tool knows.")):
            text = written(name, Turn("assistant", content, reasoning=reasoning, tool_calls=calls))
            if text is None or not all(call.name in text for call in calls):
                continue
            parsed = syntax.parse(text, TOOLS)
            assert plain(parsed.tool_calls) == plain(calls), text
            assert content in (parsed.content, parsed.reasoning) or content not in text, text
            assert parsed.content in (content, ""), text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", '<tool_call>{"name":"f","arguments":{"a":"b","n":2}}</tool_call>'),
        (
            "qwen2_5",
            '<tool_call>\n{\n  "name": "f",\n  "arguments": {\n    "a": "b",\n    "n": 2\n  }\n}\n</tool_call>',
        ),
        ("qwen2_5", '<tool_call>\n{"name": "f", "arguments": {"a": "\\u0062", "n": 2}}\n</tool_call>'),
        (
            "qwen3_5_nothink",
            "<tool_call><function=f><parameter=a>b</parameter><parameter=n>2</parameter></function></tool_call>",
        ),
        ("lfm2_v2", '<|tool_call_start|>[f(a="b",n=2)]<|tool_call_end|>'),
        ("gptoss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":"b","n":2}'),
    ],
)
def test_a_call_may_be_spaced_and_quoted_otherwise_than_the_template_does(name, text):
    parsed = template(name)[2].parse(text)
    assert plain(parsed.tool_calls) == [{"name": "f", "arguments": {"a": "b", "n": 2}}]
    assert parsed.content == ""


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink", "gemma4", "olmo3_instruct", "mistral_large_4"])
def test_a_call_that_is_cut_off_anywhere_is_no_call(name):
    text = written(name, Turn("assistant", "", tool_calls=CALLS[:1])).strip()
    for end in range(len(text)):
        assert template(name)[2].parse(text[:end]).tool_calls == [], text[:end]


@pytest.mark.parametrize(
    ("name", "text"),
    [("qwen3", "<think>\nIt is 4"), ("qwen3_5_think", "It is 4"), ("chatml", "<think>It is 4")],
)
def test_reasoning_that_never_ends_leaves_no_content(name, text):
    parsed = template(name)[2].parse(text)
    assert parsed.reasoning == "It is 4"
    assert parsed.content == ""


def test_decoding_keeps_special_tokens_and_spaces():
    tokenizer, _, _ = template("qwen3")
    text = "<think>a</think> b , c .<tool_call>"
    assert decode_answer(tokenizer, tokenizer.encode(text, add_special_tokens=False)) == text
