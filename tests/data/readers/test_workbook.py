"""Excel workbooks."""

import io
import zipfile
from datetime import date, datetime

import openpyxl
import pytest

from tests.kit.rows import notices, texts
from tunelet_api.reasons import JobError
from tunelet_data.readers import workbook

HEADER = ["Prompt", "Completion"]


def book_of(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved(book, old=b"", new=b""):
    """The workbook's file. `old` is replaced in its XML, for what Excel writes and openpyxl does not."""
    original = io.BytesIO()
    book.save(original)
    edited = io.BytesIO()
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as target:
        contents = {name: source.read(name) for name in source.namelist()}
        assert any(old in content for content in contents.values())
        for name, content in contents.items():
            target.writestr(name, content.replace(old, new))
    return edited.getvalue()


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        ("007", "General", "007"),
        ("two_x000D_\nlines", "General", "two\nlines"),
        (7, "General", "7"),
        (7.0, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (-2.5, "0", "-3"),
        (0.125, "0.0%", "12.5%"),
        (1234567.891, "#,##0.00", "1,234,567.89"),
        (False, "General", "FALSE"),
    ],
)
def test_a_cell_reads_as_excel_shows_it(conversations, value, number_format, text):
    book = book_of(Data=[HEADER, ["Q", value]])
    book["Data"]["B2"].number_format = number_format
    found = conversations("a.xlsx", saved(book))
    assert texts(found) == [["Q", text]]
    assert not notices(found)


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (date(2030, 2, 1), "dd/mm/yyyy", "2030-02-01"),
        (datetime(2030, 2, 1, 9, 30), "m/d/yy h:mm", "2030-02-01 09:30:00"),
        (1234.5, '#,##0.00 "€"', "1234.5"),
    ],
)
def test_a_cell_that_depends_on_the_locale_gets_a_notice(conversations, value, number_format, text):
    book = book_of(Data=[HEADER, ["Q", value]])
    book["Data"]["B2"].number_format = number_format
    found = conversations("a.xlsx", saved(book))
    assert texts(found) == [["Q", text]]
    assert notices(found)[0].endswith("not as shown; first in a.xlsx, sheet 'Data', row 2")


def test_the_table_is_found_below_a_title_and_behind_a_cover_sheet(conversations):
    table = [["Export"], [], [None, *HEADER, "System"], [None, "Q", "A"], [], [None, "Q", "A", "S"]]
    book = book_of(Cover=[["About"]], Old=[HEADER, ["old", "old"]], Data=table, Empty=[], Test=[HEADER, ["T", "T"]])
    book["Old"].sheet_state = "hidden"
    found = conversations("a.xlsx", saved(book))
    assert texts(found) == [["Q", "A"], ["S", "Q", "A"]]
    assert notices(found) == [
        "Only one sheet of a workbook is read; first in a.xlsx: 'Data', and not 'Cover', 'Test', 'Old'",
        "The lines above a table's header are skipped as its title; first in a.xlsx",
    ]


def test_a_sheet_is_read_past_the_size_that_it_states(conversations):
    content = saved(book_of(Data=[HEADER, ["Q", "A"], ["Q", "B"]]), b'ref="A1:B3"', b'ref="A1:A2"')
    assert texts(conversations("a.xlsx", content)) == [["Q", "A"], ["Q", "B"]]


def test_a_sheet_without_a_header_is_read_by_numbers(conversations):
    content = saved(book_of(Data=[["Q", "A"], ["Q", "B"]]))
    assert texts(conversations("a.xlsx", content, columns={"prompt": 0, "completion": 1})) == [["Q", "A"], ["Q", "B"]]


def test_a_formula_gives_its_saved_result(conversations):
    book = book_of(Data=[HEADER, ["Q", "A"], ["Q", "=6*7"], ["Q", "B"]])
    content = saved(book, b"<f>6*7</f><v />", b"<f>6*7</f><v>42</v>")
    assert texts(conversations("a.xlsx", content)) == [["Q", "A"], ["Q", "42"], ["Q", "B"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["Q", "A", "=A2"], "field 'system' is a formula without a result"),
        (["Q", "#N/A"], "field 'completion' is the error #N/A"),
        (["Q"], "field 'completion' is empty"),
        (["Q", "A", None, "note"], "a value stands to the right of the last column"),
    ],
)
def test_a_bad_row_is_named_by_sheet_and_row(conversations, row, message):
    content = saved(book_of(Data=[[*HEADER, "System"], row, ["Q", "A"]]))
    bad, good = conversations("a.xlsx", content, onBadRow="skip")
    assert str(bad.error).startswith("a.xlsx, sheet 'Data', row 2: ")
    assert message in str(bad.error)
    assert texts([good]) == [["Q", "A"]]


def test_a_cell_that_is_merged_across_rows_gets_a_notice(conversations):
    book = book_of(Data=[[*HEADER, "System"], ["Q", "A", "S"], ["Q", "B"]])
    book["Data"].merge_cells("C2:C3")
    (notice,) = notices(conversations("a.xlsx", saved(book)))
    assert "merged across rows" in notice


def test_a_workbook_past_a_limit_is_refused(conversations, monkeypatch):
    book = book_of(Data=[HEADER, ["Q", "A"]])
    with pytest.raises(JobError, match="more than 1,048,576 rows"):
        conversations("a.xlsx", saved(book, b'<row r="2"', b'<row r="9999999999"'))
    with pytest.raises(JobError, match="not a readable Excel workbook"):
        conversations("a.xlsx", saved(book, b"<worksheet", b'<!DOCTYPE w [<!ENTITY a "b">]><worksheet'))
    monkeypatch.setattr(workbook, "MAX_UNZIPPED_BYTES", 1000)
    with pytest.raises(JobError, match="when unzipped; save it as CSV"):
        conversations("a.xlsx", saved(book))


def test_a_legend_that_names_the_columns_is_not_taken_for_the_table(conversations):
    legend = [["prompt", "what the customer wrote"], ["completion", "the team"]]
    found = conversations("a.xlsx", saved(book_of(Legend=legend, Rows=[HEADER, ["Where?", "north"]])))
    assert texts(found) == [["Where?", "north"]]
