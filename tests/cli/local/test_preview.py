"""`tunelet preview` of a mix, and of examples with several sequences."""

import json
import re

import pytest

from tests.kit import mixes, tiny
from tests.kit.manifests import spec_of
from tunelet_cli.local.preview import show


@pytest.fixture
def preview(tiny_model, capsys):
    def preview(data, limit=None, as_json=False):
        show(spec_of(model={"uri": str(tiny_model)}, data=data), limit, as_json)
        return capsys.readouterr().out

    return preview


def test_a_mix_shows_examples_of_every_source_and_each_ones_shares(preview, tmp_path, caplog):
    validation = mixes.write_pairs(tmp_path / "v.jsonl", mixes.pairs("tickets", 1))
    repeats = (2, 3, 1)
    shown = preview(mixes.three_sources(tmp_path, repeats, validation=[validation]), limit=1)

    assert re.findall("⟦([a-z]+)", shown) == list(mixes.SIZES)
    tokens = {}
    for name, repeat in zip(mixes.SIZES, repeats, strict=True):
        marked = tiny.tokenizer().apply_chat_template(mixes.chats(name), return_assistant_tokens_mask=True)
        tokens[name] = repeat * sum(map(sum, marked.assistant_masks))
    for (name, rows), repeat, line in zip(mixes.SIZES.items(), repeats, shown.splitlines()[-3:], strict=True):
        token_share = tokens[name] / sum(tokens.values())
        expected = f"{name} {rows} {repeat} {rows * repeat} {rows * repeat / 34:.1%} {tokens[name]} {token_share:.1%}"
        assert line.split() == expected.split()
    assert "1 of 1 validation rows are in the training data too" in caplog.text


def test_json_has_each_row_once_with_its_source(preview, tmp_path):
    lines = preview(mixes.three_sources(tmp_path, repeats=(2, 3, 0.5)), as_json=True).splitlines()
    expected = [
        (name, tiny.tokenizer().apply_chat_template(chat).input_ids)
        for name in mixes.SIZES
        for chat in mixes.chats(name)
    ]
    assert [(line["source"], line["inputIds"]) for line in map(json.loads, lines)] == expected


def test_each_sequence_of_an_example_is_shown_as_the_model_sees_it(preview, tmp_path):
    row = {"messages": mixes.exchange("a", "first") + mixes.exchange("b", "second")}
    data = {"train": [mixes.write_jsonl(tmp_path / "a.jsonl", [row])], "chatTemplate": mixes.REWRITING_TEMPLATE}
    _, first, second = re.split(r"example 1, sequence \d of 2", preview(data))
    assert "⟦first<|end|>⟧" in first
    assert "⟦second<|end|>⟧" in second
    assert "gone" in second

    lines = map(json.loads, preview(data, as_json=True).splitlines())
    trained = [[label for label in line["labels"] if label != -100] for line in lines]
    assert tiny.tokenizer().batch_decode(trained) == ["first<|end|>", "second<|end|>"]


def test_both_answers_of_a_pair_are_shown(tiny_model, tmp_path, capsys):
    rows = mixes.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi", "chosen": "Hello", "rejected": "What"}])
    spec = spec_of(model={"uri": str(tiny_model)}, objective={"type": "dpo"}, data={"train": [str(rows)]})
    show(spec, None, as_json=False)
    shown = re.findall(r"example 1, (\w+)|⟦(\w+)", capsys.readouterr().out)
    assert ["".join(match) for match in shown] == ["chosen", "Hello", "rejected", "What"]
    show(spec, None, as_json=True)
    assert [json.loads(line)["answer"] for line in capsys.readouterr().out.splitlines()] == ["chosen", "rejected"]


def test_the_rows_for_the_graders_are_counted_and_checked(preview, tmp_path, caplog):
    train = mixes.write_pairs(tmp_path / "train.jsonl", mixes.pairs("tickets", 3))
    test = mixes.write_pairs(tmp_path / "test.jsonl", mixes.pairs("tickets", 2))
    assert "2 rows of data.test are scored by exact" in preview({"train": [train], "test": [test]})
    assert "2 of 2 test rows are in the training data too" in caplog.text
