"""Every chat template that TRL ships, over every kind of row, compared with what plain transformers would serve."""

import json
from datetime import date
from itertools import groupby, product

import pytest

from tests.kit.manifests import spec_of
from tests.kit.tokenizers import TRL_TEMPLATES, with_template, with_tokens_of
from tunelet_api.reasons import JobError
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.formats.conversations import read_conversations
from tunelet_data.readers.files import DataFile

PUBLISHED = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))
UNUSUAL = {
    "two-closers": (
        "{% for m in messages %}<|open|>{{ m.role }}:"
        "{% if m.reasoning_content %}think {{ m.reasoning_content }}<|shut|>{% endif %}"
        "say {{ m.content }}<|shut|><|done|>{% endfor %}{{ '<|open|>assistant:' if add_generation_prompt }}"
    ),
    "last-turn-spaced-otherwise": (
        "{% for m in messages %}<|open|>{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls or [] %}call {{ c.function.name }} {{ c.function.arguments | tojson }};{% endfor %}"
        "{{ '' if loop.last and m.tool_calls else '\n' }}<|done|>{% endfor %}"
        "{{ '<|open|>assistant:' if add_generation_prompt }}"
    ),
    "system-only-at-the-end": (
        "{% set rule = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "<|ask|>{{ rule ~ ' ' if rule and loop.last }}{{ m.content }}<|say|>"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
}

# The tokens that the families' models stop on. `</s>` is the tiny tokenizer's `eos_token`.
STOP_TOKENS = {
    "cohere": {"<|END_OF_TURN_TOKEN|>"},
    "deepseek": {"<\uff5cend\u2581of\u2581sentence\uff5c>"},
    ("gemma4", "diffusion_gemma"): {"<turn|>", "<|tool_response>"},
    "gemma": {"<end_of_turn>"},
    "glm": {"<|user|>", "<|observation|>"},
    "gptoss": {"<|return|>", "<|call|>"},
    ("idefics", "smolvlm"): {"<end_of_utterance>"},
    "inkling": {"<|content_model_end_sampling|>"},
    "laguna": {"</assistant>"},
    "llama3": {"<|eot_id|>"},
    ("llava", "mistral", "system-only"): {"</s>"},
    "muse": {"<|eot|>"},
    "olmo3": {"</s>", "<|im_end|>"},
    ("phi3", "phi4_mini"): {"<|end|>"},
    ("lfm2", "nemotron", "phi4", "qwen", "smollm2"): {"<|im_end|>"},
    ("two-closers", "last-turn"): {"<|done|>"},
}

PARAMETERS = {"type": "object", "properties": {"part": {"type": "string", "description": "Which."}}}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts.", "parameters": PARAMETERS}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "stock", "arguments": {"part": "chain"}}}
RESULT = {"role": "tool", "tool_call_id": "call00001", "name": "stock", "content": "4 left"}


def user(text):
    return {"role": "user", "content": text}


def answer(text, reasoning=None, **more):
    return {"role": "assistant", "content": text, **({"reasoning_content": reasoning} if reasoning else {}), **more}


ROWS = {
    "plain": {"messages": [user("Open?"), answer("Until six.")]},
    "system": {"messages": [{"role": "system", "content": "Be the shop."}, user("Open?"), answer("Until six.")]},
    "reasoning": {"messages": [user("Two at 7?"), answer("14 euros.", "Two times seven.")]},
    "inline reasoning": {"messages": [user("Two at 7?"), answer("<think>\nTwo times seven.\n</think>\n\n14 euros.")]},
    "two answers": {"messages": [user("Two?"), answer("14.", "Twice."), user("Three?"), answer("21.", "Thrice.")]},
    "loss flag": {"messages": [user("Two?"), answer("12 euros.", loss=False), user("Again."), answer("14 euros.")]},
    "tool": {"tools": TOOLS, "messages": [user("Any?"), answer("", tool_calls=[CALL]), RESULT, answer("Four.")]},
    "agent": {
        "tools": TOOLS,
        "messages": [user("Any?"), answer("", "Look it up.", tool_calls=[CALL]), RESULT, answer("Four.", "Report it.")],
    },
    "reasoning off": {
        "messages": [user("Open?"), answer("Until six.")],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "reasoning on": {
        "messages": [user("Two at 7?"), answer("14 euros.", "Two times seven.")],
        "chat_template_kwargs": {"enable_thinking": True},
    },
}


@pytest.fixture(scope="module")
def conversations(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS.values()))
    return dict(zip(ROWS, read_conversations([DataFile(path, path.name)], spec_of().data), strict=True))


def as_sent(message, as_parts, as_json, empty_content):
    """Returns a message in one of the forms in which servers give it to a template."""
    message = dict(message)
    if "reasoning_content" in message:
        message["reasoning"] = message["thinking"] = message["reasoning_content"]
    if "tool_calls" in message:
        message["content"] = empty_content
        if as_json:
            message["tool_calls"] = [CALL | {"function": {"name": "stock", "arguments": '{"part": "chain"}'}}]
    if as_parts:
        message["content"] = [{"type": "text", "text": message["content"] or ""}]
    return message


def served(tokenizer, row, count, is_prompt):
    """Yields the text of the row's first `count` messages, in each form that the template renders."""
    for form in product([False, True], [False, True], ["", None]):
        messages = [as_sent(message, *form) for message in row["messages"][:count]]
        options = {"add_generation_prompt": is_prompt, "tokenize": False, **row.get("chat_template_kwargs", {})}
        try:
            yield tokenizer.apply_chat_template(messages, tools=row.get("tools"), **options)
        except Exception:  # A template may raise anything.
            continue


def trained_answers(example):
    """Yields the ids before each run of tokens in the loss, and the run's."""
    for sequence in example.sequences():
        ids = sequence.ids.tolist()
        position = 0
        for has_loss, run in groupby(sequence.loss_mask):
            end = position + len(list(run))
            if has_loss:
                yield ids[:position], ids[position:end]
            position = end


def check_row(tokenizer, encoder, row, conversation):
    try:
        example = encoder.encode(conversation)
    except JobError:
        # Only what no server could be sent is refused.
        wanted = ("chain", "4 left") if "tools" in row else ()
        assert not any(all(word in text for word in wanted) for text in served(tokenizer, row, None, is_prompt=False))
        return
    says_reasoning_is_lost = any("</think>, is not trained" in notice for notice in encoder.notices(conversation))
    messages = row["messages"]
    indices = [index for index, each in enumerate(messages) if each["role"] == "assistant" and each.get("loss", True)]
    lost = []
    for index, (prompt, ids) in zip(indices, trained_answers(example), strict=True):
        prompts = served(tokenizer, row, index, is_prompt=True)
        assert any(tokenizer.encode(text, add_special_tokens=False) == prompt for text in prompts)
        assert ids[-1] in encoder.stop_tokens
        assert not set(ids[:-1]) & set(encoder.stop_tokens)

        text = tokenizer.decode(ids)
        message = messages[index]
        inline, _, content = message["content"].removeprefix("<think>").rpartition("</think>")
        said = "chain" if "tool_calls" in message else content.strip()
        assert text.count(said) == 1
        assert not any(other["content"] in text for other in messages if other["role"] != "assistant")
        reasoning = message.get("reasoning_content") or inline.strip()
        lost.append(reasoning not in text[: text.index(said)])
        # The answer stands outside a block of reasoning, and there is at most one block.
        turn = tokenizer.decode(prompt).rpartition(messages[index - 1]["content"])[2] + text[: text.index(said)]
        assert turn.count("<think>") <= turn.count("</think>") <= 1
    assert says_reasoning_is_lost == any(lost)


@pytest.mark.parametrize("name", [*PUBLISHED, *UNUSUAL])
def test_each_answer_follows_its_served_prompt_and_ends_in_a_stop_token(name, conversations):
    tokenizer = with_tokens_of(UNUSUAL[name]) if name in UNUSUAL else with_template(name)
    encoder = ChatEncoder(tokenizer, spec_of(data={"maxLength": 99999}).data, date.today())
    expected = next(tokens for families, tokens in STOP_TOKENS.items() if name.startswith(families))
    assert encoder.stop_token is not None
    assert set(tokenizer.convert_ids_to_tokens(encoder.stop_tokens)) <= expected
    for kind, row in ROWS.items():
        try:
            check_row(tokenizer, encoder, row, conversations[kind])
        except AssertionError as error:
            error.add_note(f"The row is {kind!r}.")
            raise
