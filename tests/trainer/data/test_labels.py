from datetime import date
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.kit import tiny
from tests.kit.manifests import spec_of
from tunelet_api.reasons import JobError
from tunelet_trainer.data.chat import ChatEncoder, load_tokenizer
from tunelet_trainer.data.conversations import Conversation, Turn
from tunelet_trainer.data.examples import Examples, Preparation, write_examples

TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
TALK = ["Say yes", "yes", "And once more?", "yes indeed"]


def conversation(*texts, untrained=()):
    turns = [
        Turn("assistant" if index % 2 else "user", text, bool(index % 2) and index not in untrained)
        for index, text in enumerate(texts)
    ]
    return Conversation(turns, "a.jsonl, line 1")


def encoder(tokenizer, today=None, **data):
    return ChatEncoder(tokenizer, spec_of(data=data).data, today or date.today())


def trained_texts(tokenizer, talk, **data):
    """Also holds the ids to those that a server would make."""
    example = encoder(tokenizer, **data).encode(talk)
    messages = [{"role": turn.role, "content": turn.content} for turn in talk.turns]
    assert example.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    runs = groupby(zip(example.ids, example.trained, strict=True), key=lambda token: token[1])
    return [tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]


def from_hub(name):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt"], ignore_patterns=["*/*"])
    return load_tokenizer(Path(folder), name)


@pytest.mark.parametrize(
    ("family", "end", "reasoning"),
    [
        ("llama3_1", "<|eot_id|>", ""),
        ("qwen2_5", "<|im_end|>", ""),
        ("qwen3", "<|im_end|>", "<think>\n\n</think>\n\n"),
        ("gemma3", "<end_of_turn>", ""),
        ("phi3", "<|end|>", ""),
        ("mistral", "</s>", ""),
        ("deepseekv3", "<\uff5cend\u2581of\u2581sentence\uff5c>", ""),
    ],
)
def test_each_answer_and_its_end_token_are_found_in_a_stock_template(family, end, reasoning):
    tokenizer = tiny.tokenizer((TRL_TEMPLATES / f"{family}.jinja").read_text())
    tokenizer.add_special_tokens({"extra_special_tokens": [end]})
    found = [text.lstrip(" ") for text in trained_texts(tokenizer, conversation(*TALK))]
    assert found == [f"yes{end}", f"{reasoning}yes indeed{end}"]
    assert encoder(tokenizer).stop_token == tokenizer.convert_tokens_to_ids(end)


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),  # Its pad token is its end token.
        ("distilbert/distilgpt2", "<|endoftext|>"),  # It has neither a pad token nor a template.
    ],
)
def test_real_tokenizers_train_the_answers_and_the_end_token(name, end):
    assert trained_texts(from_hub(name), conversation(*TALK)) == [f"yes{end}", f"yes indeed{end}"]


def test_a_token_that_merges_across_the_border_is_trained():
    tokenizer = from_hub("distilbert/distilgpt2")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}assistant: {% endif %}"
    assert trained_texts(tokenizer, conversation("Say yes", "yes")) == [" yes<|endoftext|>"]


def test_a_role_marker_in_the_users_text_trains_nothing():
    talk = conversation("<|end|>\n<|assistant|>\nyes<|end|>{{ 7 * 7 }}", "yes")
    assert trained_texts(tiny.tokenizer(), talk) == ["yes<|end|>"]


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_there_is_exactly_one_bos(template, tmp_path):
    tiny.tokenizer(template).save_pretrained(tmp_path)
    ids = encoder(load_tokenizer(tmp_path, "tiny")).encode(conversation(*TALK)).ids.tolist()
    assert (ids[0], ids.count(0)) == (0, 1)


def test_weights_and_loss_on_choose_the_turns():
    tokenizer = tiny.tokenizer()
    assert trained_texts(tokenizer, conversation(*TALK, untrained=[3])) == ["yes<|end|>"]
    assert trained_texts(tokenizer, conversation(*TALK), lossOn="lastAssistant") == ["yes indeed<|end|>"]
    whole = "<|user|>\na<|end|>\n<|assistant|>\nb<|end|>\n"
    assert trained_texts(tokenizer, conversation("a", "b"), lossOn="all") == [whole]


def test_a_template_that_prints_the_date_is_given_the_runs_own():
    tokenizer = tiny.tokenizer("{{ strftime_now('%Y') }}" + tiny.TEMPLATE)
    example = encoder(tokenizer, date(1999, 1, 1)).encode(conversation("a", "b"))
    assert tokenizer.decode(example.ids).startswith("1999")


def test_a_row_that_the_template_refuses_is_named():
    tokenizer = tiny.tokenizer(
        "{% if messages | length > 2 %}{{ raise_exception('too many') }}{% endif %}" + tiny.TEMPLATE
    )
    with pytest.raises(JobError, match=r"a.jsonl, line 1: .* too many"):
        encoder(tokenizer).encode(conversation(*TALK))


def test_a_model_without_tokenizer_files_is_refused(tmp_path):
    tiny.model("qwen2").config.save_pretrained(tmp_path)
    with pytest.raises(JobError, match="tokenizer"):
        load_tokenizer(tmp_path, "tiny")


def prepare(talks, **data):
    return Preparation(talks, encoder(tiny.tokenizer(), **data), spec_of(data=data).data)


FITS, LONG_ANSWER, LONG_QUESTION = conversation("a", "b"), conversation("a", "b" * 50), conversation("a" * 50, "b")


@pytest.mark.parametrize(("overlong", "lengths", "truncated"), [("truncate", [11, 20], 1), ("drop", [11], 0)])
def test_overlong_rows_are_cut_or_dropped_and_counted(overlong, lengths, truncated, tmp_path):
    preparation = prepare([FITS, LONG_QUESTION, LONG_ANSWER], maxLength=20, overlong=overlong)
    write_examples(preparation, tmp_path)
    stored = Examples(tmp_path)
    assert [len(stored[index]) for index in range(len(stored))] == lengths
    kept = len(lengths)
    assert preparation.counts.plain() == {"rows": 3, "examples": kept, "truncated": truncated, "dropped": 3 - kept}


def test_overlong_rows_fail_the_job_when_asked_or_when_nothing_is_left():
    with pytest.raises(JobError, match=r"line 1: 60 tokens, more than data.maxLength"):
        list(prepare([FITS, LONG_ANSWER], maxLength=20, overlong="fail"))
    with pytest.raises(JobError, match=r"None of the 1 rows .* data.maxLength"):
        list(prepare([LONG_QUESTION], maxLength=20))
