"""Tables as spreadsheets and people save them: titles, Excel's `sep=` line, and stray quotes."""

import pytest

from tests.kit.rows import notices, texts
from tunelet_api.reasons import JobError

TABLE = "prompt,completion\nWhere?,north\nHi,south\n"
PAIRS = [["Where?", "north"], ["Hi", "south"]]
TITLE_NOTICE = "The lines above a table's header are skipped as its title; first in a.csv"


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "title",
    [
        "Support export\n\n",
        "Support export,\n,\n",
        "Export; of May; by team; all\n",
        "Conversations\n",
        "Prompt,Route the alert\n",
        "Exported,today\nSystem,desk\n",
        '"Two lines,\nin quotes"\n',
        "# made by a script\n",
    ],
)
def test_a_title_above_the_header_is_skipped_with_a_notice(conversations, title, delimiter):
    found = conversations("a.csv", title + TABLE.replace(",", delimiter))
    assert texts(found) == PAIRS
    assert notices(found) == [TITLE_NOTICE]
    assert found[0].location == f"a.csv, line {title.count(chr(10)) + 2}"


def test_the_header_is_found_by_the_columns_that_the_job_names(conversations):
    found = conversations("a.csv", "Export\nQ,A\nWhere?,north\nHi,south", columns={"prompt": "q", "completion": "a"})
    assert texts(found) == PAIRS


@pytest.mark.parametrize("line", ["sep=|\n", '\ufeff"sep=|"\r\n', "SEP=|\n"])
def test_excels_sep_line_gives_the_delimiter(conversations, line):
    found = conversations("a.csv", line + TABLE.replace(",", "|"))
    assert texts(found) == PAIRS
    assert not notices(found)
    numbered = conversations("a.csv", line + "a, b, c|d", columns={"prompt": 0, "completion": 1})
    assert texts(numbered) == [["a, b, c", "d"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Export\n\nq,a\nWhere?,north\n", r"line 4: no field 'prompt' \(it has 'q', 'a'\)"),
        ("Where?,north\nWhich kind?,text\nHi,south\n", "gives its number in a table without a header"),
        ("Export\n" + TABLE + "2 rows\n", "line 5: 1 fields, where the first line has 2"),
    ],
)
def test_a_table_without_a_known_header_is_refused_with_the_real_cause(conversations, content, message):
    with pytest.raises(JobError, match=message):
        conversations("a.csv", content)


def test_a_header_that_numbered_columns_turn_into_a_row_gets_a_notice(conversations):
    (notice,) = notices(conversations("a.csv", TABLE, columns={"prompt": 0, "completion": 1}))
    assert "looks like a header is trained on" in notice


def test_spaced_delimiters_without_a_header_get_a_notice(conversations):
    found = conversations("a.csv", "Where?, north\nHi, south", columns={"prompt": 0, "completion": 1})
    assert texts(found) == [["Where?", " north"], ["Hi", " south"]]
    assert "the space after each delimiter" in notices(found)[0]


def test_the_header_decides_the_delimiter_if_the_extension_misleads(conversations):
    assert texts(conversations("a.tsv", TABLE)) == PAIRS


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_stray_quote_that_joins_rows_gets_one_notice(conversations, name, delimiter):
    rows = '"Open quote,one\nsecond,two\nIt is 5",three\nlast,four\n'
    (notice,) = notices(conversations(name, f"prompt,completion\n{rows * 50}".replace(",", delimiter)))
    assert notice.startswith("A quote joins lines that look like rows")
    assert notice.endswith(f"first in {name}, line 2")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt,completion\n"Dear Kim,\nthanks, and bye",letter\n'),
        ("a.tsv", 'prompt\tcompletion\n"def f():\n\treturn 1"\tcode\n'),
    ],
)
def test_a_quoted_value_of_several_lines_gets_no_notice(conversations, name, content):
    (found,) = conversations(name, content)
    assert not found.notices


@pytest.mark.parametrize("line", ["prompt;completion", "the columns are|instruction|output"])
def test_a_text_that_looks_like_a_header_stays_a_row(conversations, line):
    assert texts(conversations("a.csv", f"text\nfirst\n{line}\nlast\n")) == [["first"], [line], ["last"]]
