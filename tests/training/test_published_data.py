"""Public data sets, byte for byte as their authors saved them."""

import json

import numpy as np
import pytest

from tests.kit import gang, results, tiny
from tests.kit.parts import real_data
from tests.kit.tokenizers import TRL_TEMPLATES, from_hub
from tunelet_data.token_store import Examples

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

BANKING = {"prompt": "text", "completion": "category"}
GSM8K = {"prompt": "question", "completion": "answer"}
NUMBERED = {"prompt": 0, "completion": 1}
FILES = {
    "banking77/train.csv": (10003, BANKING),
    "banking77/test.csv": (3080, BANKING),
    "gsm8k/train.jsonl": (2000, GSM8K),
    "gsm8k/test.jsonl": (200, GSM8K),
    "wikisql/train.jsonl": (1000, {}),
    "wikisql/valid.jsonl": (100, {}),
    "wikisql/test.jsonl": (100, {}),
    "prompt_completion/valid.jsonl": (144, {}),
    "alpaca/instruction-data.json": (1100, {}),
    "alpaca/identity.json": (91, {}),
    "sharegpt/dummy_conversation.json": (500, {}),
    "sharegpt/glaive_toolcall_en_demo.json": (300, {}),
    "messages/toy_chat_fine_tuning.jsonl": (5, {}),
    "messages/drone_training.jsonl": (103, {}),
    "extra/dolly_sample.jsonl": (67, {}),
    "extra/sagemaker_faq.csv": (154, NUMBERED),
    "extra/mgsm_ja.tsv": (250, NUMBERED),
    "extra/multi_turn_chat.jsonl": (10, {}),
    "extra/demo-dataset.parquet": (6, {}),
}
UNUSED_COLUMNS = {
    "sharegpt/dummy_conversation.json": "'id'",
    "messages/drone_training.jsonl": "'parallel_tool_calls'",
    "extra/multi_turn_chat.jsonl": "'group', 'dataset', 'metadata'",
    "extra/demo-dataset.parquet": "'meta'",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Tiny, with a real vocabulary and a template that knows tools."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = (TRL_TEMPLATES / "qwen2_5.jinja").read_text()
    tiny.model(vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", FILES)
def test_a_published_file_trains_as_it_is(model, name, tmp_path):
    rows, columns = FILES[name]
    dropped = int("glaive" in name)  # One question is longer than the default maxLength.
    training = {"maxSteps": 1, "globalBatchSize": 1}
    work = gang.staged(tmp_path, model, real_data(name), data={"columns": columns}, training=training)
    assert work.staged.data.rows == rows
    assert work.staged.data.dropped == dropped
    unused = [notice.partition(": ")[2] for notice in work.report().notices or () if "are not used" in notice]
    assert unused == ([UNUSED_COLUMNS[name]] if name in UNUSED_COLUMNS else [])
    assert bool(work.report().notices) == (name in UNUSED_COLUMNS)
    gang.launch(work)
    (step,) = results.metrics(work.placement.work_dir)
    assert step["gradNorm"] > 0
    assert 0 < step["supervisedTokens"] < step["tokens"]


def openai(row):
    for call in row["messages"][-1].get("tool_calls", ()):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return row["messages"], row.get("tools")


def sharegpt(row):
    roles = {"human": "user", "gpt": "assistant", "observation": "tool"}
    messages = []
    for turn in row["conversations"]:
        if turn["from"] == "function_call":
            messages.append({"role": "assistant", "tool_calls": [{"function": json.loads(turn["value"])}]})
        else:
            messages.append({"role": roles[turn["from"]], "content": turn["value"]})
    return messages, [{"type": "function", "function": tool} for tool in json.loads(row["tools"])] or None


@pytest.mark.parametrize(
    ("name", "as_chat"),
    [
        ("messages/drone_training.jsonl", openai),
        ("extra/multi_turn_chat.jsonl", openai),
        ("sharegpt/glaive_toolcall_en_demo.json", sharegpt),
    ],
)
def test_ids_and_labels_are_those_of_trls_marked_template(model, name, as_chat, tmp_path):
    text = real_data(name).read_text()
    rows = json.loads(text) if name.endswith(".json") else list(map(json.loads, text.splitlines()))
    examples = Examples(gang.staged(tmp_path, model, real_data(name), data={"maxLength": 20000}).examples)
    twin = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", (TRL_TEMPLATES / "qwen2_5_training.jinja").read_text())
    for index, (messages, tools) in enumerate(map(as_chat, rows)):
        marked = twin.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
        ids = np.array(marked.input_ids)
        expected = np.array(marked.assistant_masks, dtype=bool)
        expected[1:] &= ids[:-1] != twin.eos_token_id  # The twin also marks the line break after the end token.
        assert examples[index].ids.tolist() == ids.tolist()
        assert examples[index].loss_mask.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "objective", "rows", "dropped", "notices"),
    [
        ("instruction-data-with-preference.json", "dpo", 1100, 6, ["Dropped 6 of 1100 pairs", "'output'"]),
        ("dpo_en_demo.json", "simpo", 15, 0, []),
        ("implicit_ifeval.jsonl", "orpo", 12, 0, []),
        ("openai_orca_dpo_pairs.jsonl", "kto", 2, 0, []),
        ("kto_en_demo.json", "kto", 40, 2, ["objective.undesirableWeight"]),  # Two prompts are over the maxLength.
    ],
)
def test_published_preferences_train_as_they_are(model, name, objective, rows, dropped, notices, tmp_path):
    sections = {"objective": {"type": objective}, "training": {"maxSteps": 1, "globalBatchSize": 2}}
    work = gang.staged(tmp_path, model, real_data(f"preference/{name}"), **sections)
    assert (work.staged.data.rows, work.staged.data.dropped) == (rows, dropped)
    assert len(work.report().notices or ()) == len(notices), work.report().notices
    for expected, notice in zip(notices, work.report().notices or (), strict=True):
        assert expected in notice
    gang.launch(work)
    (step,) = results.metrics(work.placement.work_dir)
    assert step["gradNorm"] > 0
