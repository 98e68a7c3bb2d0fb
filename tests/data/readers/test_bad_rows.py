"""With `data.onBadRow: skip`, reading goes on after a bad row wherever it is certain where the next one begins."""

import json

import pytest

from tests.kit.rows import texts
from tunelet_api.reasons import JobError
from tunelet_data.formats.turns import BadRow

LINE = b'{"prompt": "Q", "completion": "A"}'
DEEP = b'{"a": ' + b"[" * 101 + b"]" * 101 + b"}"


def between_good_rows(name, bad):
    if name == "a.csv":
        return b"prompt,completion\nQ,A\n%s\nQ,A\n" % bad
    if name == "a.json":
        return b"[\n%s,\n%s,\n%s]" % (LINE, bad, LINE)
    return b"\n%s\n%s\n%s" % (LINE, bad, LINE)


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("a.jsonl", LINE[:20], "not JSON"),
        ("a.jsonl", b"null", "a row must be a JSON object"),
        ("a.jsonl", LINE.replace(b"Q", b"\xe9"), "not UTF-8"),
        ("a.jsonl", LINE.replace(b'"A"', b'""'), "field 'completion' is empty"),
        ("a.jsonl", b'{"prompt": "Q"}', "no field 'completion'"),
        ("a.jsonl", LINE.replace(b"}", b', "label": false}'), "'label' is false"),
        ("a.jsonl", b'{"messages": [{"role": "narrator", "content": "Q"}]}', "role is 'narrator'"),
        ("a.json", b"7", "a row must be a JSON object"),
        ("a.json", DEEP, "nested too deeply"),
        ("a.csv", b"Hello, world,greeting", "3 fields"),
        ("a.csv", b'"Hello" she said,greeting', "bad quoting"),
        ("a.csv", b"caf\xe9,drink", "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_rows_around_a_bad_one_are_read(conversations, name, bad, message):
    before, skipped, after = conversations(name, between_good_rows(name, bad), onBadRow="skip")
    assert texts([before, after]) == [["Q", "A"], ["Q", "A"]]
    assert isinstance(skipped, BadRow)
    assert str(skipped.error).startswith(f"{name}, line 3")
    assert message in str(skipped.error)
    with pytest.raises(JobError, match=message):
        conversations(name)


@pytest.mark.parametrize(
    ("name", "content", "data", "message"),
    [
        ("a.json", between_good_rows("a.json", LINE[:20]), {}, "not JSON"),
        ("a.csv", between_good_rows("a.csv", b'"never closed,A'), {}, "bad quoting"),
        ("a.csv", between_good_rows("a.csv", b'"a" b "c\nd",A'), {}, "bad quoting"),
        ("a.csv", "prompt,completion\nQ,A".encode("utf-16"), {}, "line 1: not UTF-8"),
        ("a.jsonl", LINE, {"columns": {"system": "sytsem"}}, "no field 'sytsem'"),
        ("a.jsonl", b"\n", {}, "the file has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_of_the_whole_file_is_not_skipped(conversations, name, content, data, message):
    with pytest.raises(JobError, match=message):
        conversations(name, content, onBadRow="skip", **data)


def test_a_notice_is_not_lost_with_the_first_row_that_has_it(conversations):
    rows = [{"prompt": "Q", "completion": "A", "id": number} for number in range(2)]
    first, second = conversations("a.jsonl", "\n".join(map(json.dumps, rows)), onBadRow="skip")
    assert first.notices == second.notices == ("Columns that are not used: 'id'",)
