"""Jobs whose template drops old reasoning, so that a row is several sequences, against plain transformers and peft."""

import json
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from tests.kit import gang, reference, results, tiny
from tests.kit.gang import layout

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>"
    "{{ '(' ~ m.reasoning ~ ')' if m.reasoning and loop.last }}{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|assistant|>' ~ mood if add_generation_prompt }}"
)
DATA = {"chatTemplate": TEMPLATE, "systemPrompt": "Echo.", "templateArguments": {"mood": ""}, "shuffle": False}
TRAINING = {"maxSteps": 3, "globalBatchSize": 3, "learningRate": 1e-2, "microBatchTokens": 40}


def chat(*letters):
    turns = []
    for letter in letters:
        turns += [{"role": "user", "content": letter}, {"role": "assistant", "content": letter, "reasoning": "so"}]
    return turns


CHATS = [chat("a", "b", "c"), chat("d"), chat("e", "f")]


def served_loss(model, tokenizer):
    """Returns the mean loss of all answers, each after the prompt that the exported tokenizer makes for it."""
    total, count = 0, 0
    for turns in CHATS:
        for index in range(1, len(turns), 2):
            prompt = tokenizer.apply_chat_template(turns[:index], add_generation_prompt=True).input_ids
            answer = tokenizer.encode(f"(so){turns[index]['content']}<|end|>", add_special_tokens=False)
            labels = torch.tensor([[-100] * len(prompt) + answer])
            total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
            count += len(answer)
    return total / count


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    rows = tmp_path_factory.mktemp("data") / "rows.jsonl"
    rows.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in CHATS))
    sections = {"data": DATA | {"validation": [str(rows)]}, "training": TRAINING}
    return lambda out, **more: gang.train(out, tiny_model, rows, **sections | more)


@pytest.fixture(scope="module")
def final(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("job")) / "final"


def test_the_loss_is_that_of_each_answer_after_the_prompt_that_the_export_serves(final, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(final)
    assert "Echo." in tokenizer.apply_chat_template(chat("a")[:1], tokenize=False)
    first, *_, last = results.metrics(final)
    assert first["loss"] == pytest.approx(served_loss(reference.base(tiny_model), tokenizer), rel=1e-4)
    assert last["evalLoss"] == pytest.approx(served_loss(results.load_strictly(tiny_model, final), tokenizer), rel=1e-4)


def test_a_sharded_job_that_is_stopped_midway_trains_the_same(run, final, tmp_path):
    run(tmp_path, before=partial(gang.stop_after, 1), parallel=layout("fsdp", 2))
    resumed = run(tmp_path, parallel=layout("fsdp", 2)) / "final"
    losses = [[line["loss"] for line in results.metrics(folder)] for folder in (resumed, final)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    results.assert_same_adapter(results.tensors(resumed), results.tensors(final))


def test_exact_match_counts_a_row_once_by_its_last_answer(run, tmp_path):
    training = TRAINING | {"maxSteps": 60, "learningRate": 5e-3, "microBatchTokens": 400}
    out = run(tmp_path, method="full", training=training, evaluation={"exactMatch": True})
    model = reference.base(out / "final")
    tokenizer = tiny.tokenizer(AutoTokenizer.from_pretrained(out / "final").chat_template)
    correct = 0
    for *turns, answer in CHATS:
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
        correct += tokenizer.decode(tokens) == f"(so){answer['content']}<|end|>"
    assert results.metrics(out / "final")[-1]["exactMatch"] == correct / len(CHATS) > 0
