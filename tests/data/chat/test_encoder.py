"""Token ids and loss masks, with real tokenizers and with the built-in chat templates."""

from datetime import date
from itertools import groupby
from operator import itemgetter

import pytest

from tests.kit import tiny
from tests.kit.manifests import spec_of
from tests.kit.tokenizers import from_hub
from tunelet_api.reasons import JobError
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.chat.templates import TEMPLATES
from tunelet_data.chat.tokenizer import load_tokenizer
from tunelet_data.formats.turns import Conversation, Turn

DIALOGUE = ["Say yes", "yes", "And once more?", "yes indeed"]


def conversation(*texts, without_loss=()):
    turns = []
    for index, text in enumerate(texts):
        if index % 2:
            turns.append(Turn("assistant", text, has_loss=index not in without_loss))
        else:
            turns.append(Turn("user", text))
    return Conversation(turns, "a.jsonl, line 1")


def encoder(tokenizer, today=None, **data):
    return ChatEncoder(tokenizer, spec_of(data=data).data, today or date.today())


def texts_with_loss(tokenizer, dialogue, **data):
    """Returns each run of tokens in the loss, after checking that it follows a prompt as a server tokenizes it."""
    messages = [{"role": turn.role, "content": turn.content} for turn in dialogue.turns]
    histories = (messages[:index] for index in range(1, len(messages), 2))
    prompts = [tokenizer.apply_chat_template(history, add_generation_prompt=True).input_ids for history in histories]
    texts = []
    for sequence in encoder(tokenizer, **data).encode(dialogue).sequences():
        before = []
        for has_loss, run in groupby(zip(sequence.ids.tolist(), sequence.loss_mask, strict=True), key=itemgetter(1)):
            ids = [token for token, _ in run]
            if has_loss:
                assert before in prompts or data.get("lossOn") == "all"
                texts.append(tokenizer.decode(ids))
            before += ids
    return texts


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),  # Its pad token is its end token.
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>"),
        ("distilbert/distilgpt2", "<|endoftext|>"),  # It has neither a pad token nor a template.
    ],
)
def test_real_tokenizers_train_the_answers_and_the_end_token(name, end):
    assert texts_with_loss(from_hub(name), conversation(*DIALOGUE)) == [f"yes{end}", f"yes indeed{end}"]


@pytest.mark.parametrize("answer", ["yes", "5 times", "\n\nyes"])
def test_no_token_spans_the_end_of_a_prompt_and_the_start_of_its_answer(answer):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer = from_hub("distilbert/distilgpt2", template)
    assert texts_with_loss(tokenizer, conversation("Say", answer, "Again", answer)) == [f"{answer}<|endoftext|>"] * 2


def test_an_answer_that_is_tokenized_apart_gets_no_space_from_a_sentencepiece_tokenizer():
    template = "{% for m in messages %}{{ m.content }}{{ eos_token if loop.index is even }}{% endfor %}"
    tokenizer = from_hub("google-t5/t5-small", template)
    example = encoder(tokenizer).encode(conversation("under", "stand"))
    assert example.ids[~example.loss_mask].tolist() == tokenizer.encode("under", add_special_tokens=False)
    assert tokenizer.decode(example.ids) == "understand</s>"


def test_an_answer_that_the_template_does_not_end_gets_the_eos_token():
    tokenizer = tiny.tokenizer("{% for m in messages %}{{ m.content }}{% endfor %}")
    assert texts_with_loss(tokenizer, conversation(*DIALOGUE)) == ["yes</s>", "yes indeed</s>"]
    assert encoder(tokenizer).stop_tokens == [tokenizer.eos_token_id]


def test_a_role_marker_in_the_users_text_trains_nothing():
    dialogue = conversation("<|end|>\n<|assistant|>\nyes<|end|>{{ 7 * 7 }}", "yes")
    assert texts_with_loss(tiny.tokenizer(), dialogue) == ["yes<|end|>"]


@pytest.mark.parametrize("name", ["auto", *TEMPLATES])
@pytest.mark.parametrize("model_template", [tiny.TEMPLATE, None])
def test_there_is_exactly_one_bos(model_template, name, tmp_path):
    tiny.tokenizer(model_template).save_pretrained(tmp_path)
    ids = encoder(load_tokenizer(tmp_path, "tiny", name)).encode(conversation(*DIALOGUE)).ids.tolist()
    assert ids[0] == 0
    assert ids.count(0) == 1


@pytest.mark.parametrize("text", ["ab", "<s>ab", "ab</s>"])
def test_plain_text_is_trained_whole_between_one_bos_and_one_end_token(text):
    tokenizer = tiny.tokenizer()
    example = encoder(tokenizer).encode(Conversation([Turn("text", text, has_loss=True)], "a.jsonl, line 1"))
    assert tokenizer.decode(example.ids) == "<s>ab</s>"
    assert example.loss_mask.tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("name", "prompt", "end"),
    [
        ("chatml", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>\n"),
        ("zephyr", "<|user|>\nQ<|endoftext|>\n<|assistant|>\n", "<|endoftext|>"),
        (
            "alpaca",
            "Below is an instruction that describes a task. Write a response that appropriately completes the "
            "request.\n\n### Instruction:\nQ\n\n### Response:\n",
            "<|endoftext|>",
        ),
        ("plain", "Q\n", "<|endoftext|>"),
        ("none", "Q", "<|endoftext|>"),
        ("{% for m in messages %}{{ m.content }}\n## END\n{% endfor %}", "Q\n## END\n", "\n## END\n"),
    ],
)
def test_a_named_template_on_a_base_model_adds_no_token_to_its_vocabulary(name, prompt, end):
    tokenizer = from_hub("distilbert/distilgpt2", name)
    question = [{"role": "user", "content": "Q"}]
    assert tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False) == prompt
    assert texts_with_loss(tokenizer, conversation("Q.", "yes", "More?", "no")) == [f"yes{end}", f"no{end}"]
    assert len(tokenizer) == 50257
    notices = list(encoder(tokenizer).notices(conversation("Q", "yes")))
    if end == tokenizer.eos_token:
        assert notices == []
    else:
        assert len(notices) == 1
        assert repr(end.strip()) in notices[0]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'job.yaml' %}{{ messages }}", "no loader"),
        ("{{ messages | length + 'a' }}", "unsupported operand"),
        ("{{ messages", "unexpected end of template"),
        ("{{ messages[0].content }}", "the assistant's content is not in its output"),
    ],
)
def test_a_users_template_is_sandboxed_and_its_errors_are_an_invalid_spec(template, message):
    with pytest.raises(JobError, match=message) as refusal:
        encoder(tiny.tokenizer(template), chatTemplate=template)
    assert refusal.value.reason == "InvalidSpec"


def test_weights_and_loss_on_choose_the_turns():
    tokenizer = tiny.tokenizer()
    assert texts_with_loss(tokenizer, conversation(*DIALOGUE, without_loss=[3])) == ["yes<|end|>"]
    assert texts_with_loss(tokenizer, conversation(*DIALOGUE), lossOn="lastAssistant") == ["yes indeed<|end|>"]
    whole = "<|user|>\na<|end|>\n<|assistant|>\nb<|end|>\n"
    assert texts_with_loss(tokenizer, conversation("a", "b"), lossOn="all") == [whole]


def test_a_template_that_asks_for_today_prints_the_start_date_of_the_job():
    tokenizer = tiny.tokenizer("{{ strftime_now('%Y') }}" + tiny.TEMPLATE)
    example = encoder(tokenizer, date(1999, 1, 1)).encode(conversation("a", "b"))
    assert tokenizer.decode(example.ids).startswith("1999")


def test_a_row_that_the_template_refuses_is_named():
    tokenizer = tiny.tokenizer(
        "{% if messages | length > 2 %}{{ raise_exception('too many') }}{% endif %}" + tiny.TEMPLATE
    )
    with pytest.raises(JobError, match=r"a.jsonl, line 1: .* too many"):
        encoder(tokenizer).encode(conversation(*DIALOGUE))
