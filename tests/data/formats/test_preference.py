"""Preference rows in the spellings that people have them, and the messages for those that cannot be used."""

import csv
import json
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.kit import preferences, tiny
from tests.kit.manifests import spec_of
from tunelet_api.reasons import JobError
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.formats.conversations import read_conversations
from tunelet_data.preparation import Preparation
from tunelet_data.readers.files import DataFile
from tunelet_data.token_store import Examples, write_examples


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


Q, GOOD, BAD = user("Q"), answer("good"), answer("bad")
ANSWERS = {"chosen": "good", "rejected": "bad"}
PAIR = ["<s><|user|>Q</s><|assistant|>[good</s>]", "<s><|user|>Q</s><|assistant|>[bad</s>]"]


def marked(example):
    """Returns an example's text, with its trained tokens in brackets."""
    pieces = tiny.tokenizer().batch_decode(example.ids[:, None])
    text = "".join(f"[{piece}]" if trained else piece for piece, trained in zip(pieces, example.loss_mask, strict=True))
    return text.replace("][", "")


@pytest.fixture
def prepare(tmp_path):
    """Returns the preparation of rows, and its examples as the trainer reads them back."""

    def prepare(rows, objective="dpo", file=None, template=preferences.TEMPLATE, **data):
        file = file or preferences.save(tmp_path / "a.jsonl", rows)
        data = spec_of(objective={"type": objective}, data=data).data
        conversations = read_conversations([DataFile(file, file.name)], data, objective=objective)
        preparation = Preparation(conversations, ChatEncoder(tiny.tokenizer(template), data, date.today()), data)
        write_examples(preparation, tmp_path / "examples")
        stored = Examples(tmp_path / "examples")
        return preparation, [stored[index] for index in range(len(stored))]

    return prepare


@pytest.mark.parametrize("objective", ["dpo", "kto"])
@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "Q", **ANSWERS}, {}),
        ({"question": "Q", "system": "", **ANSWERS}, {}),
        ({"input": "Q", **ANSWERS}, {}),
        ({"instruction": "Q", "input": "", **ANSWERS}, {}),
        ({"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]}, {}),
        ({"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]}, {}),
        ({"chosen": [Q, GOOD], "rejected": [Q, BAD]}, {}),
        ({"prompt": "Q", "chosen": [Q, GOOD], "rejected": [Q, BAD]}, {}),
        ({"chosen": {"messages": [Q, GOOD]}, "rejected": {"messages": [Q, BAD]}}, {}),
        ({"messages": [Q], "chosen": GOOD, "rejected": BAD}, {}),
        ({"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, {}),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "good"},
                "rejected": {"from": "gpt", "value": "bad"},
            },
            {},
        ),
        ({"ask": "Q", "a": "good", "b": "bad"}, {"prompt": "ask", "chosen": "a", "rejected": "b"}),
    ],
)
def test_every_spelling_of_a_pair_gives_the_same_example(row, columns, objective, prepare, tmp_path):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [row, [value if isinstance(value, str) else json.dumps(value) for value in row.values()]]
        )
    for file in (None, tmp_path / "a.parquet", tmp_path / "a.csv"):
        preparation, (example,) = prepare([row], objective, file, columns=columns)
        assert list(map(marked, example.answers())) == PAIR
        assert [bool(one.desirable) for one in example.answers()] == [True, False]
        assert not preparation.notices


def test_only_the_answers_are_trained_and_they_get_the_system_prompt(prepare):
    earlier = [Q, answer("old"), user("R")]
    _, (example,) = prepare([{"chosen": [*earlier, GOOD], "rejected": [*earlier, BAD]}], systemPrompt="S")
    prompt = "<s><|system|>S</s><|user|>Q</s><|assistant|>old</s><|user|>R</s><|assistant|>"
    assert list(map(marked, example.answers())) == [f"{prompt}[good</s>]", f"{prompt}[bad</s>]"]


def test_two_plain_texts_are_trained_from_where_they_differ(prepare):
    preparation, (example,) = prepare([{"chosen": "Sky is blue", "rejected": "Sky is red"}])
    assert list(map(marked, example.answers())) == ["<s>Sky is [blue</s>]", "<s>Sky is [red</s>]"]
    assert "without a template" in next(iter(preparation.notices))


def test_tool_calls_and_reasoning_are_labelled_as_in_sft(prepare):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ '(' ~ m.reasoning ~ ')' if m.reasoning and loop.last }}"
        "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    call = answer("", reasoning="ask", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {}}}])
    chosen = [call, {"role": "tool", "content": "7"}, answer("seven", reasoning="so")]
    _, (pair,) = prepare([{"prompt": [Q], "chosen": chosen, "rejected": [BAD]}], template=template)
    _, alone = prepare([{"messages": [Q, *chosen]}, {"messages": [Q, BAD]}], "sft", template=template)
    assert len(alone[0].sequences()) == 2
    for ours, expected in zip(pair.answers(), alone, strict=True):
        assert (marked(ours), ours.starts) == (marked(expected), expected.starts)


@pytest.mark.parametrize(
    ("row", "columns", "is_desirable"),
    [
        ({"prompt": "Q", "completion": "good", "label": True}, {}, True),
        ({"prompt": [Q], "completion": [GOOD], "label": "False"}, {}, False),
        ({"messages": [Q, GOOD], "label": 0}, {}, False),
        ({"instruction": "Q", "output": "good", "kto_tag": True}, {}, True),
        ({"prompt": "Q", "completion": "good", "liked": False}, {"label": "liked"}, False),
    ],
)
def test_kto_reads_a_label(row, columns, is_desirable, prepare):
    preparation, (example,) = prepare([row], "kto", columns=columns)
    assert (marked(example), bool(example.desirable), example.is_pair) == (PAIR[0], is_desirable, False)
    assert not preparation.notices


def test_a_label_is_about_the_last_answer(prepare):
    _, (example,) = prepare([{"messages": [Q, answer("old"), user("R"), BAD], "label": False}], "kto")
    assert marked(example).endswith("old</s><|user|>R</s><|assistant|>[bad</s>]")


def test_pairs_whose_answers_are_equal_or_become_so_are_dropped_by_name(prepare):
    rows = [
        {"prompt": "Q", **ANSWERS},
        {"prompt": "Q", "chosen": "same", "rejected": "same"},
        {"prompt": "Q", "chosen": "a long start, yes", "rejected": "a long start, no"},
        {"prompt": "a prompt that leaves no room", **ANSWERS},
        {"prompt": "Q", "chosen": "a long start, yes", "rejected": "no"},
    ]
    preparation, examples = prepare(rows, maxLength=12)
    assert (preparation.counts.examples, preparation.counts.dropped, preparation.counts.truncated) == (2, 3, 1)
    assert [marked(one).partition("[")[2] for one in examples[1].answers()] == ["a long ]", "no</s>]"]
    assert list(preparation.notices) == [
        "Dropped 1 of 5 pairs, whose answers are the same; first a.jsonl, line 2",
        "Dropped 1 of 5 pairs, whose answers differ only beyond data.maxLength (12); first a.jsonl, line 3",
    ]


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        ("sft", {"prompt": "Q", **ANSWERS}, "objective.type: dpo"),
        ("sft", {"chosen": [Q, GOOD], "rejected": [Q, BAD]}, "objective.type: dpo"),
        ("sft", {"input": {"messages": [Q]}, "preferred_output": [GOOD]}, "objective.type: dpo"),
        ("sft", {"messages": [Q, BAD], "label": False}, "objective.type: kto"),
        ("dpo", {"messages": [Q, BAD], "label": False}, "needs objective.type: kto"),
        ("dpo", {"prompt": "Q", "completion": "good"}, "no field 'chosen'.*data.columns.chosen"),
        ("dpo", {"prompt": "Q", "chosen": "good"}, "no field 'rejected'"),
        ("dpo", {"prompt": "Q", "chosen": "good", "rejected": " "}, "'rejected' is empty"),
        ("dpo", {"prompt": "Q", "chosen": "same", "rejected": "same"}, "No pair of data.train is left"),
        ("dpo", {"ask": "Q", **ANSWERS}, "no prompt.*data.columns.prompt"),
        ("dpo", {"prompt": "", "chosen": "The good", "rejected": "The bad"}, "'prompt' is empty"),
        ("dpo", {"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
        ("dpo", {"chosen": [Q, GOOD], "rejected": [user("other"), BAD]}, "must have the same messages"),
        ("dpo", {"messages": [Q, GOOD], **ANSWERS}, "answered already"),
        ("kto", {"prompt": "Q", "completion": "good"}, "no field 'label'"),
        ("kto", {"prompt": "Q", "completion": "good", "label": "sports"}, "must be true or false"),
        ("kto", {"text": "All of it", "label": True}, "data.columns.prompt|needs a prompt"),
    ],
)
def test_a_row_that_does_not_fit_the_objective_is_refused_with_its_cause(objective, row, message, prepare):
    with pytest.raises(JobError, match=message):
        prepare([row], objective)


@pytest.mark.parametrize(
    "text", ['{"from": "Paris", "to": "Rome"}', '{"value": 3}', '[{"role": "cook"}]', json.dumps(GOOD)]
)
def test_an_answer_that_is_json_stays_text(text, prepare):
    _, (example,) = prepare([{"prompt": "Q", "chosen": text, "rejected": json.dumps(BAD)}])
    assert marked(example.answers()[0]).endswith(f"[{text}</s>]")


def test_a_prompt_column_that_whole_conversations_contradict_is_named(prepare):
    row = {"prompt": [{"role": "system", "content": "S"}, Q], "chosen": [Q, GOOD], "rejected": [Q, BAD]}
    (notice,) = prepare([row])[0].notices
    assert "'prompt' is not used where the answers are whole conversations" in notice
    with pytest.raises(JobError, match="is not used where"):
        prepare([row], columns={"prompt": "prompt"})


def test_a_label_beside_a_pair_is_an_unused_column(prepare):
    preparation, _ = prepare([{"prompt": "Q", "label": False, **ANSWERS}], "kto")
    assert list(preparation.notices) == ["Columns that are not used: 'label'"]


def test_labels_are_counted_among_the_examples_of_an_epoch(prepare, tmp_path):
    rows = [{"messages": [Q, GOOD], "label": True}, {"prompt": "Q", **ANSWERS}, {"messages": [Q, BAD], "label": False}]
    prepare(rows, "kto")
    assert Examples(tmp_path / "examples").count_labels() == (2, 2)
    assert Examples(tmp_path / "examples", np.array([0, 0, 1])).count_labels() == (3, 1)
