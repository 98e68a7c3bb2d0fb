"""What `stage` makes of several sources, of bad rows, and of validation rows that are trained on too."""

import json
from collections import Counter

import numpy as np
import pytest

from tests.kit import gang, mixes, tiny
from tests.kit.manifests import mixed, spec_of
from tests.kit.mixes import pairs, write_jsonl, write_pairs
from tunelet_api.reasons import JobError, Reason
from tunelet_data import overlap
from tunelet_data.token_store import open_examples
from tunelet_sidecar.stage.inputs import fetch_inputs


@pytest.fixture
def stage(tiny_model, tmp_path):
    return lambda data, **sections: gang.staged(tmp_path, tiny_model, "unused", data=data, **sections)


def token_ids(examples):
    return [tuple(examples[index].ids.tolist()) for index in range(len(examples))]


def test_each_source_has_its_own_format_columns_and_system_prompt_and_is_held_out_before_it_repeats(stage, tmp_path):
    work = stage(mixes.three_sources(tmp_path, repeats=(1, 3, 0.6), validationFraction=0.5))
    train, validation = open_examples(work)
    visits = Counter(token_ids(train))
    held_out = set(token_ids(validation))

    assert held_out.isdisjoint(visits)
    expected_visits = ([1, 1, 1], [3, 3], [1, 1, 1])
    for name, expected, counts in zip(mixes.SIZES, expected_visits, work.report().data.sources, strict=True):
        marked = tiny.tokenizer().apply_chat_template(mixes.chats(name), return_assistant_tokens_mask=True)
        trained = {tuple(ids): sum(mask) for ids, mask in zip(marked.input_ids, marked.assistant_masks, strict=True)}
        assert [visits[ids] for ids in trained if ids in visits] == expected
        assert len(held_out & trained.keys()) == mixes.SIZES[name] // 2
        assert counts.examples == sum(expected)
        assert counts.trained_tokens == sum(visits[ids] * count for ids, count in trained.items())
    assert work.staged.data.examples == len(train) == 12
    assert work.staged.data.validation_examples == len(validation) == 10
    assert not work.report().notices


def test_sources_come_from_a_bucket_and_from_disk_alike(stage, minio, s3, bucket, tmp_path):
    for name in ("a", "b"):
        s3.upload_file(write_pairs(tmp_path / "file", pairs(name, 2)), bucket, f"{name}/train.jsonl")
    uris = [f"s3://{bucket}/a/", write_pairs(tmp_path / "c.jsonl", pairs("c", 2)), f"s3://{bucket}/b/train.jsonl"]
    train, _ = open_examples(stage(mixed(*({"uri": uri} for uri in uris)), storage={"endpoint": minio}))
    answers = [tiny.tokenizer().decode(ids[-3]) for ids in token_ids(train)]
    assert answers == list("aaccbb")


def test_a_file_that_moves_to_the_next_source_changes_the_digest(tmp_path):
    for name in ("a/1", "a/2", "b/3"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_pairs(tmp_path / f"{name}.jsonl", pairs(name, 2))
    spec = spec_of(data=mixed({"uri": str(tmp_path / "a")}, {"uri": str(tmp_path / "b"), "repeat": 2}))
    before = fetch_inputs(spec, tmp_path).digest()
    (tmp_path / "a/2.jsonl").rename(tmp_path / "b/2.jsonl")
    assert fetch_inputs(spec, tmp_path).digest() != before


def test_a_notice_and_a_failure_name_their_source(stage, tmp_path):
    chats = {"uri": write_pairs(tmp_path / "chats.jsonl", pairs("chats"))}
    book = {"uri": write_jsonl(tmp_path / "book.jsonl", [{"text": "Once upon a time"}]), "name": "book"}
    (notice,) = stage(mixed(chats, book, systemPrompt="Be kind.")).report().notices
    assert notice.endswith("(in source book)")
    with pytest.raises(JobError, match="None of the 1 rows of source book has"):
        stage(mixed(book, chats, maxLength=4, overlong="drop"), output={"uri": str(tmp_path / "other")})


def with_bad_rows(path, count, bad_lines):
    """Writes `count` rows. `bad_lines` replaces some of them, by their line number."""
    lines = [json.dumps({"prompt": question, "completion": answer}) for question, answer in pairs("row", count)]
    path.write_text("\n".join(bad_lines.get(number, line) for number, line in enumerate(lines, 1)))
    return str(path)


REFUSED_BY_THE_TEMPLATE = '{"prompt": "refuse", "completion": "no"}'
REFUSING_TEMPLATE = "{{ raise_exception('No.') if messages[0].content == 'refuse' else '' }}" + tiny.TEMPLATE
BAD_LINES = {
    7: REFUSED_BY_THE_TEMPLATE,
    9: '{"prompt": "an empty answer", "completion": ""}',
    30: '{"prompt": "no answer"}',
    31: '{"prompt": "cut off", "compl',
    32: '["not an object"]',
}


@pytest.mark.parametrize("line", BAD_LINES.values())
@pytest.mark.parametrize("setting", [{}, {"onBadRow": "fail"}])
def test_a_bad_row_fails_the_job_unless_it_is_to_be_skipped(stage, setting, line, tmp_path):
    file = with_bad_rows(tmp_path / "a.jsonl", 100, {7: line})
    with pytest.raises(JobError, match=r"a\.jsonl, line 7"):
        stage({"train": [file], "chatTemplate": REFUSING_TEMPLATE} | setting)


def test_skipped_rows_are_counted_and_named_and_the_others_are_those_of_a_clean_file(stage, tmp_path, caplog):
    count = 20 * len(BAD_LINES)  # Exactly 5% are bad.
    file = with_bad_rows(tmp_path / "a.jsonl", count, BAD_LINES)
    work = stage({"train": [file], "chatTemplate": REFUSING_TEMPLATE, "onBadRow": "skip"})
    good = [pair for number, pair in enumerate(pairs("row", count), 1) if number not in BAD_LINES]
    clean = stage({"train": [write_pairs(tmp_path / "clean.jsonl", good)]}, output={"uri": str(tmp_path / "other")})

    assert token_ids(open_examples(work)[0]) == token_ids(open_examples(clean)[0])
    counts = {"rows": count, "examples": len(good), "truncated": 0, "dropped": 0, "skipped": len(BAD_LINES)}
    assert work.report().data.plain() == counts
    assert work.report().notices[0].startswith(f"Skipped {len(BAD_LINES)} of {count} rows as bad, first {file}, line 7")
    assert "No." in caplog.text


@pytest.mark.parametrize("where", ["data.train", "data.validation", "source small"])
def test_over_five_percent_of_bad_rows_fail_however_large_the_other_data_is(stage, where, tmp_path):
    small = with_bad_rows(tmp_path / "small.jsonl", 19, {7: REFUSED_BY_THE_TEMPLATE})
    large = with_bad_rows(tmp_path / "large.jsonl", 100, {})
    data = {
        "data.train": {"train": [small], "validation": [large]},
        "data.validation": {"train": [large], "validation": [small]},
        "source small": mixed({"uri": large}, {"uri": small, "name": "small"}),
    }[where]
    with pytest.raises(JobError, match=rf"1 of the 19 rows of {where} are bad, .* 5%.*small\.jsonl, line 7") as failure:
        stage(data | {"chatTemplate": REFUSING_TEMPLATE, "onBadRow": "skip"})
    assert failure.value.reason == Reason.DATA_INVALID


def test_an_overlong_row_is_not_skipped_as_bad(stage, tmp_path):
    file = with_bad_rows(tmp_path / "a.jsonl", 40, {7: json.dumps({"prompt": "a" * 200, "completion": "b"})})
    with pytest.raises(JobError, match=r"line 7: 2\d\d tokens"):
        stage({"train": [file], "maxLength": 100, "overlong": "fail", "onBadRow": "skip"})


def test_an_id_outside_the_graph_table_is_a_bad_row_and_a_fault_of_the_table_is_not(stage, tmp_path):
    rows = [{"prompt": "a", "completion": "b", "id": number} for number in range(40)]
    data = {"train": [write_jsonl(tmp_path / "a.jsonl", rows)], "onBadRow": "skip"}
    graph_prefix = {"embeddings": str(tmp_path / "table.npy"), "idColumn": "id"}
    table = np.ones((39, 4), np.float32)
    np.save(tmp_path / "table.npy", table)
    assert stage(data, graphPrefix=graph_prefix).staged.data.skipped == 1
    table[3] = np.nan
    np.save(tmp_path / "table.npy", table)
    with pytest.raises(JobError, match="not finite"):
        stage(data, graphPrefix=graph_prefix)


@pytest.mark.parametrize("block_rows", [3, 1000])
def test_a_validation_row_is_found_in_any_source_whatever_its_format_and_system_prompt(
    stage, block_rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(overlap, "_BLOCK_ROWS", block_rows)
    other_answer = (pairs("chats")[0][0], "no")
    rows = [*pairs("new", 3), other_answer, pairs("tasks")[-1], pairs("tickets")[1], pairs("chats")[0]]
    file = write_pairs(tmp_path / "v.jsonl", rows)
    (notice,) = stage(mixes.three_sources(tmp_path, repeats=(1, 2, 1), validation=[file])).report().notices
    assert notice.startswith("3 of 7 validation rows are in the training data too")
    assert notice.endswith(f"{file}, line 5")


def test_rows_that_differ_in_their_own_system_prompt_are_different_rows(stage, tmp_path):
    row = {"prompt": "Is it urgent?", "completion": "yes"}
    train = write_jsonl(tmp_path / "a.jsonl", [row | {"system": "The disk is full."}])
    validation = write_jsonl(tmp_path / "b.jsonl", [row | {"system": "The site is down."}])
    assert not stage({"train": [train], "validation": [validation]}).report().notices


def test_duplicates_on_both_sides_of_a_validation_fraction_give_a_notice(stage, tmp_path):
    work = stage({"train": [write_pairs(tmp_path / "a.jsonl", pairs("row", 20) * 2)], "validationFraction": 0.5})
    train, validation = open_examples(work)
    leaked = sum(ids in token_ids(train) for ids in token_ids(validation))
    assert 0 < leaked < 20
    assert work.report().notices[0].startswith(f"{leaked} of 20 validation rows are in the training data too")


def test_validation_data_gets_the_system_prompt_that_the_export_serves(stage, tmp_path):
    source = {"uri": str(write_pairs(tmp_path / "a.jsonl", [("a", "b")])), "systemPrompt": "Route it."}
    work = stage(mixed(source, validation=[str(write_pairs(tmp_path / "b.jsonl", [("c", "d")]))]))
    _, validation = open_examples(work)
    assert "Route it." in tiny.tokenizer().decode(validation[0].ids)
