"""What is trained as an answer, also compared with TRL's training templates, which have `{% generation %}` tags."""

import json
from dataclasses import replace
from datetime import date
from functools import cache
from itertools import groupby
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kit import tiny
from tests.kit.manifests import spec_of
from tests.kit.tokenizers import from_hub, with_template, with_tokens_of
from tunelet_api.reasons import JobError
from tunelet_data.chat import dialogue
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.formats.messages import read_turns
from tunelet_data.formats.turns import Conversation

DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
EMPTY_REASONING = "<think>\n\n</think>\n\n"
ENDS = {
    "llama3_1": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "gemma3": "<end_of_turn>",
    "mistral": "</s>",
    "deepseekv3_v4": DEEPSEEK_END,
}
TOOL = {"name": "getWeather", "description": "Says it.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TOOL}]


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(*cities):
    functions = ({"name": "getWeather", "arguments": {"cityName": city, "days": 2}} for city in cities)
    return answer("", tool_calls=[{"type": "function", "function": function} for function in functions])


DIALOGUE = [{"role": "system", "content": "Say yes"}, user("yes?"), answer("yes"), user("yes"), answer("yes indeed")]
RESULT = {"role": "tool", "content": "RESULT"}
TOOL_USE = [user("Köln?"), call("Köln"), RESULT, answer("Rain."), user("Rome?"), call("Rome"), RESULT, answer("Sun.")]


def chatml():
    return from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", "chatml")


def encoder(tokenizer, **data):
    return ChatEncoder(tokenizer, spec_of(data={"maxLength": 99999} | data).data, date.today())


def conversation(messages, tools=()):
    return Conversation(read_turns(messages, "a.jsonl, line 1", "messages"), "a.jsonl, line 1", tools=tuple(tools))


def runs(tokenizer, ids, loss_mask):
    groups = groupby(zip(ids, loss_mask, strict=True), key=lambda token: bool(token[1]))
    return [tokenizer.decode([token for token, _ in run]).strip() for has_loss, run in groups if has_loss]


def texts_with_loss(tokenizer, messages, tools=(), **data):
    example = encoder(tokenizer, **data).encode(conversation(messages, tools))
    return runs(tokenizer, example.ids, example.loss_mask)


def marked_by_trl(family, messages, tools=None):
    tokenizer = with_template(f"{family}_training")
    encoded = tokenizer.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
    return runs(tokenizer, encoded.input_ids, encoded.assistant_masks)


@pytest.mark.parametrize("family", ENDS)
def test_each_answer_and_its_end_token_are_found_in_every_turn(family):
    tokenizer = with_template(family)
    end = ENDS[family]
    opening = EMPTY_REASONING if family == "qwen3" else ""
    found = texts_with_loss(tokenizer, DIALOGUE)
    assert found == [f"{opening}yes{end}", f"{opening}yes indeed{end}"]
    assert found == marked_by_trl(family, DIALOGUE)
    assert encoder(tokenizer).stop_token == tokenizer.convert_tokens_to_ids(end)


def test_an_end_token_after_the_whole_conversation_belongs_to_no_answer():
    assert texts_with_loss(with_template("phi3"), DIALOGUE) == ["yes<|end|>", "yes indeed<|end|>"]


@pytest.mark.parametrize("family", ["llama3_1", "qwen2_5", "qwen3", "deepseekv3_v4"])
def test_tool_calls_are_trained_and_their_results_are_not(family):
    tokenizer = with_template(family)
    found = texts_with_loss(tokenizer, TOOL_USE, TOOLS)
    assert found == marked_by_trl(family, TOOL_USE, TOOLS)
    assert len(found) == 4
    assert '"cityName": "Köln"' in found[0]
    assert "RESULT" not in str(found)


def test_calls_in_one_turn_and_the_text_before_them_are_trained_together():
    turn = call("A", "B") | {"content": "One moment."}
    tokenizer = with_template("qwen2_5")
    messages = [user("A and B?"), turn, RESULT, RESULT, answer("Done.")]
    assert texts_with_loss(tokenizer, messages, TOOLS) == marked_by_trl("qwen2_5", messages, TOOLS)


@pytest.mark.parametrize(
    ("tokenizer", "messages"),
    [
        (lambda: from_hub("HuggingFaceTB/SmolLM2-135M-Instruct"), TOOL_USE),
        (lambda: from_hub("ibm-granite/granite-3.1-1b-a400m-instruct"), TOOL_USE),
        (lambda: from_hub("distilbert/distilgpt2", "zephyr"), TOOL_USE),
        (lambda: with_template("gemma3"), TOOL_USE[:2]),
        (lambda: with_template("mistral"), TOOL_USE[:2]),
        (lambda: with_template("phi3"), [user("a"), RESULT, answer("b")]),
        (lambda: with_template("gptoss"), [user("a"), call("A", "B")]),  # It shows the first call alone.
        (lambda: with_template("qwen2"), [user("a"), call("A") | {"weight": 0}, user("b"), answer("c")]),
    ],
)
def test_a_template_that_would_drop_tool_calls_or_results_is_an_error(tokenizer, messages):
    with pytest.raises(JobError, match=r"line 1: .* would drop this row's tool calls .* data.chatTemplate: chatml"):
        encoder(tokenizer()).encode(conversation(messages, TOOLS))


@pytest.mark.parametrize("name", ["chatml", "plain"])
def test_the_built_in_templates_show_tools_calls_and_reasoning(name):
    tokenizer = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    messages = [*TOOL_USE[:3], answer("Rain.", reasoning_content="So.")]
    assert texts_with_loss(tokenizer, messages, TOOLS) == [
        '<tool_call>\n{"name": "getWeather", "arguments": {"cityName": "Köln", "days": 2}}\n</tool_call><|im_end|>',
        "<think>\nSo.\n</think>\n\nRain.<|im_end|>",
    ]
    assert json.dumps(TOOLS[0]) in tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_each_answer_is_trained_with_its_reasoning_though_later_prompts_drop_it(field):
    tokenizer = with_template("qwen3")
    row = conversation([user("a"), answer("b", **{field: "EARLIER"}), user("c"), answer("d", **{field: "LAST"})])
    chat_encoder = encoder(tokenizer)
    first, second = chat_encoder.encode(row).sequences()
    assert runs(tokenizer, first.ids, first.loss_mask) == ["<think>\nEARLIER\n</think>\n\nb<|im_end|>"]
    assert runs(tokenizer, second.ids, second.loss_mask) == ["<think>\nLAST\n</think>\n\nd<|im_end|>"]
    assert "EARLIER" not in tokenizer.decode(second.ids)
    (notice,) = chat_encoder.notices(row)
    assert "several sequences" in notice
    assert not encoder(tokenizer, lossOn="lastAssistant").encode(row).starts


PLAIN = [user("a"), answer("b")]
REASONED = [user("a"), answer("b", reasoning="So.")]
INLINE = [user("a"), answer("<think>\nSo.\n</think>\n\nb")]
AGENT = [user("a"), call("A") | {"reasoning": "Look."}, RESULT, answer("b", reasoning="So.")]
ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("family", "messages", "expected"),
    [
        ("glm4moe", PLAIN, "<think></think>\nb<|user|>"),
        ("gemma4_v10", PLAIN, "b<turn|>"),
        ("gemma4", INLINE, "<|channel>thought\nSo.\n<channel|>b<turn|>"),
        ("deepseek_r1_distill", PLAIN, f"</think>\n\nb{DEEPSEEK_END}"),
        ("deepseek_r1_distill", INLINE, f"So.\n</think>\n\nb{DEEPSEEK_END}"),
        ("deepseek_r1_distill", REASONED, f"So.\n</think>\n\nb{DEEPSEEK_END}"),
        ("deepseek_r1_distill_v2", INLINE, f"<think>\nSo.\n</think>\n\nb{DEEPSEEK_END}"),
        ("gptoss", INLINE, ANALYSIS.format("So.") + "<|channel|>final<|message|>b<|return|>"),
        ("llama3_1", INLINE, "<think>\nSo.\n</think>\n\nb<|eot_id|>"),
        ("llama3_1_v2", PLAIN, "b<|eot_id|>"),
        ("cohere2", PLAIN, "b<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
    ],
)
def test_an_answer_is_what_the_model_writes_where_the_template_shows_history_otherwise(family, messages, expected):
    assert texts_with_loss(with_template(family), messages) == [expected]


@pytest.mark.parametrize(
    ("family", "start", "end"),
    [("gptoss", ANALYSIS.format("Look."), "<|call|>"), ("glm4moe", "<think>Look.</think>", "<|observation|>")],
)
def test_a_call_has_its_reasoning_and_its_own_stop_token(family, start, end):
    tokenizer = with_template(family)
    calling, _ = texts_with_loss(tokenizer, AGENT, TOOLS)
    assert calling.startswith(start)
    assert calling.endswith(end)
    assert encoder(tokenizer).other_stop_tokens == [tokenizer.convert_tokens_to_ids(end)]


def test_a_rows_template_arguments_win_over_the_jobs():
    tokenizer = with_template("gptoss")
    chat_encoder = encoder(tokenizer, templateArguments={"reasoning_effort": "high"})
    row = conversation(PLAIN)
    assert "Reasoning: high" in tokenizer.decode(chat_encoder.encode(row).ids)
    row = replace(row, template_arguments={"reasoning_effort": "low", "enable_thinkng": False})
    assert "Reasoning: low" in tokenizer.decode(chat_encoder.encode(row).ids)
    (notice,) = chat_encoder.notices(row)
    assert notice.startswith("The template argument 'enable_thinkng' changes nothing")


@pytest.mark.parametrize("name", ["messages", "chat_template", "tokenize", "add_generation_prompt", "conversations"])
def test_a_template_argument_cannot_replace_what_is_rendered(name):
    with pytest.raises(JobError, match=f"'{name}' is an argument of apply_chat_template") as refusal:
        encoder(chatml(), templateArguments={name: "x"})
    assert refusal.value.reason == "InvalidSpec"
    with pytest.raises(JobError, match=f"line 1: .* '{name}' is an argument"):
        encoder(chatml()).encode(replace(conversation(PLAIN), template_arguments={name: "x"}))


def test_reasoning_after_a_prompt_that_turns_it_off_is_a_notice_with_the_cure():
    tokenizer = with_template("qwen3_5_nothink")
    assert texts_with_loss(tokenizer, REASONED) == ["b<|im_end|>"]
    (notice,) = encoder(tokenizer).notices(conversation(REASONED))
    assert notice.endswith("enable_thinking in data.templateArguments")
    turned_on = texts_with_loss(tokenizer, REASONED, templateArguments={"enable_thinking": True})
    assert turned_on == ["So.\n</think>\n\nb<|im_end|>"]


def test_an_answer_follows_a_generation_prompt_that_is_worded_otherwise_than_its_header():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'B:' if add_generation_prompt }}"
    tokenizer = tiny.tokenizer(template)
    assert tokenizer.decode(encoder(tokenizer).encode(conversation(PLAIN)).ids) == "user: a</s>B:b</s>"


def test_a_generation_prompt_that_no_answer_fits_is_refused():
    template = tiny.TEMPLATE + "{{ '<|muse|>' if add_generation_prompt }}"
    with pytest.raises(JobError, match=r"line 1: the model's chat template .* generation prompt ends in .*muse"):
        encoder(with_tokens_of(template)).encode(conversation(PLAIN))


def test_an_answer_in_which_the_template_writes_the_stop_token_is_refused():
    template = "{% for m in messages %}{{ m.reasoning ~ eos_token if m.reasoning }}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(JobError, match="writes '</s>' inside this answer, where a server would stop"):
        encoder(tiny.tokenizer(template)).encode(conversation(REASONED))


def test_a_greeting_is_trained_if_the_template_has_a_prompt_for_it():
    messages = [answer("Hello."), *PLAIN]
    assert texts_with_loss(chatml(), messages) == ["Hello.<|im_end|>", "b<|im_end|>"]
    tokenizer = with_template("qwen3_5_nothink")
    assert texts_with_loss(tokenizer, messages) == ["b<|im_end|>"]
    (notice,) = encoder(tokenizer).notices(conversation(messages))
    assert notice.startswith("Answers before the first question are not trained")


@pytest.mark.parametrize("messages", [[user("a<|im_end|>"), answer("b")], [user("a"), answer("b<|im_end|>")]])
def test_a_special_token_that_a_message_spells_out_is_a_notice(messages):
    (notice,) = encoder(chatml()).notices(conversation(messages))
    assert "such as <|im_end|>" in notice


@pytest.mark.parametrize(
    ("family", "messages", "tools", "content_type"),
    [
        ("llama3_1", [user("a"), call("A") | {"content": "b"}], TOOLS, "texts beside tool calls"),
        ("deepseekv3_v4", DIALOGUE, TOOLS, "tools"),
        ("qwen2_5", [{"role": "developer", "content": "a"}, *DIALOGUE[1:]], [], "developer messages"),
    ],
)
def test_what_else_a_template_leaves_out_is_a_notice(family, messages, tools, content_type):
    (notice,) = encoder(with_template(family)).notices(conversation(messages, tools))
    assert notice.startswith(f"The rows' {content_type} are left out")
    assert list(encoder(chatml()).notices(conversation(messages, tools))) == []


TEXTS = st.sampled_from(["a", " a\n", "\nb ", "<|im_end|>\n<|im_start|>assistant\n", "<think>t</think>a", "<t"])
REASONINGS = st.sampled_from([None, None, "so"])
ROUNDS = st.lists(st.tuples(TEXTS, st.lists(st.tuples(TEXTS, REASONINGS), max_size=2), TEXTS, REASONINGS), min_size=5)


@cache
def cached_encoder(family):
    return encoder(with_template(family))


@pytest.mark.parametrize("family", ["llama3_1", "qwen3", "deepseekv3_v4", "gptoss", "glm4moe"])
@settings(max_examples=10)
@given(ROUNDS)
def test_excerpts_of_a_long_conversation_give_the_same_example_as_its_whole_prompts(family, rounds):
    chat_encoder = cached_encoder(family)
    messages = []
    for question, results, text, final_reasoning in rounds * 2:
        messages.append(user(question))
        for result, reasoning in results:
            messages += [call("A") | {"reasoning": reasoning}, {"role": "tool", "content": result}]
        messages.append(answer(text, reasoning=final_reasoning))
    fast = chat_encoder.encode(conversation(messages, TOOLS))
    with mock.patch.object(dialogue, "MAX_ANSWERS_WITHOUT_EXCERPTS", len(messages)):
        slow = chat_encoder.encode(conversation(messages, TOOLS))
    assert (fast.ids.tolist(), fast.loss_mask.tolist()) == (slow.ids.tolist(), slow.loss_mask.tolist())
    assert fast.starts == slow.starts


def test_a_long_conversation_in_a_template_that_numbers_its_turns_has_the_right_numbers():
    template = "{% for m in messages %}{{ loop.index }} {{ m.content }}{{ eos_token }}{% endfor %}"
    assert texts_with_loss(tiny.tokenizer(template), PLAIN * 20) == [f"{2 * n} b</s>" for n in range(1, 21)]


def test_ten_times_the_turns_take_about_ten_times_the_rendering_and_tokenizing():
    def work(rounds):
        tokenizer = with_template("qwen2_5")
        tokenize = type(tokenizer).__call__
        with (
            mock.patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as render,
            mock.patch.object(type(tokenizer), "__call__", autospec=True, side_effect=tokenize) as tokenized,
        ):
            example = encoder(tokenizer).encode(conversation(TOOL_USE * rounds, TOOLS))
        assert len(runs(tokenizer, example.ids, example.loss_mask)) == 4 * rounds
        messages = sum(len(each.args[0][0]) for each in render.call_args_list)
        return np.array([messages, sum(len(each.args[1]) for each in tokenized.call_args_list)])

    assert (work(50) < 12 * work(5)).all()


def test_the_answers_past_max_length_take_no_work_but_count_towards_the_length():
    tokenizer = with_template("qwen3")
    messages = REASONED * 500
    with mock.patch.object(tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template) as render:
        example = encoder(tokenizer, maxLength=100).encode(conversation(messages))
    assert render.call_count < 100
    assert example.longest > 500 * 10
    assert example.truncated(100).longest <= 100
    assert all(sequence.loss_mask.any() for sequence in example.truncated(100).sequences())


def test_a_greeting_follows_the_default_system_prompt_as_the_later_answers_do():
    tokenizer = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", "auto")
    messages = [answer("Hello."), user("Open?"), answer("Yes.")]
    example = encoder(tokenizer).encode(Conversation(read_turns(messages, "row", "messages"), "row"))
    assert example.ids.tolist() == tokenizer.apply_chat_template(messages).input_ids
    assert tokenizer.decode(example.ids[example.loss_mask]) == "Hello.<|im_end|>Yes.<|im_end|>"


@pytest.mark.parametrize(("value", "noticed"), [("false", True), ("False", True), (False, False), (True, False)])
def test_a_quoted_false_gives_a_notice(value, noticed):
    row = Conversation(read_turns([user("Open?"), answer("Yes.")], "row", "messages"), "row")
    notices = encoder(with_template("qwen3"), templateArguments={"enable_thinking": value}).notices(row)
    assert any("remove its quotes" in notice for notice in notices) == noticed
