"""Each type of data file, however it was saved, and the errors that name a bad row."""

import csv
import gzip
import io
import json
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kit.manifests import spec_of
from tunelet_api.reasons import JobError
from tunelet_data.formats.conversations import read_conversations
from tunelet_data.readers import json_rows
from tunelet_data.readers.files import DataFile
from tunelet_data.readers.values import MAX_ROW_CHARACTERS

PAIRS = [["Where, and when?", "007"], ['Say "é"\non two lines', "NA"], ["Price", "1.50"]]
CSV = 'prompt,completion\n"Where, and when?",007\n"Say ""é""\non two lines",NA\nPrice,1.50\n'
OBJECTS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row) + "\n" for row in OBJECTS)
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def conversations(path, **data):
    return list(read_conversations([DataFile(path, path.name)], spec_of(data=data).data))


def read(folder, name, content, **data):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [[turn.content for turn in found.turns] for found in conversations(folder / name, **data)]


def table(lines, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(lines)
    return text.getvalue()


def chat(*messages, **fields):
    return json.dumps({"messages": messages, **fields})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("bom.CSV", CSV.encode("utf-8-sig")),
        ("crlf.csv", CSV.replace("\n", "\r\n")),
        ("cr.csv", CSV.replace("\n", "\r")),
        ("blank-lines.csv", "\n" + CSV.replace("007\n", "007\n\n,\n") + "\n"),
        ("no-last-newline.csv", CSV.rstrip()),
        ("header-case.csv", CSV.replace("prompt,completion", "Prompt,COMPLETION ")),
        ("spaced.csv", CSV.replace(",c", ", c").replace('",', '", ').replace(",1", ", 1")),
        ("semicolons.csv", table([["prompt", "completion"], *PAIRS], delimiter=";")),
        ("tabs.csv", table([["prompt", "completion"], *PAIRS], delimiter="\t")),
        ("tabs.tsv", table([["prompt", "completion"], *PAIRS], delimiter="\t")),
        ("index-and-extras.csv", table([["", "prompt", "completion", "x", "x"], *([1, *p, "", 2] for p in PAIRS)])),
        ("trailing-commas.csv", table([["prompt", "completion", "", ""], *PAIRS])),
        ("clean.jsonl", JSONL),
        ("bom-crlf-blank.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("number.jsonl", JSONL.replace('"1.50"', "1.50")),
        ("mixed-extras.jsonl", JSONL.replace('"007"', '"007", "x": [1]').replace('"NA"', '"NA", "x": "y"')),
        ("unused-column.jsonl", JSONL.replace("{", '{"messages": null, ')),
        ("array.jsonl", json.dumps(OBJECTS, indent=2)),
        ("lines.json", JSONL),
        ("indented.json", "\n".join(json.dumps(row, indent=2) for row in OBJECTS)),
        ("commas.jsonl", JSONL.replace("}\n", "},\n")),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value and "\r" not in value else "",
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == PAIRS


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"), min_size=1).filter(str.strip)


@given(st.lists(st.lists(TEXT, min_size=2, max_size=2), min_size=1), st.sampled_from(",;\t"))
def test_any_text_survives_a_table(tmp_path_factory, pairs, delimiter):
    content = table([["prompt", "completion"], *pairs], delimiter=delimiter)
    assert read(tmp_path_factory.getbasetemp(), "any.csv", content) == pairs


def test_numbers_name_the_columns_of_a_table_without_a_header(tmp_path):
    assert read(tmp_path, "a.csv", table(PAIRS), columns={"prompt": 0, "completion": 1}) == PAIRS


def test_messages_may_be_json_text_in_a_table(tmp_path):
    assert read(tmp_path, "a.csv", table([["talk"], [json.dumps(CHAT)]]), columns={"messages": "Talk"}) == [["a", "b"]]


def test_content_may_be_a_list_of_text_parts(tmp_path):
    parts = {"role": "user", "content": [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]}
    assert read(tmp_path, "a.jsonl", chat(parts, CHAT[1])) == [["xy", "b"]]


def test_a_rows_system_prompt_wins_over_the_jobs(tmp_path):
    lines = [chat(*CHAT), chat(*CHAT, system="own"), chat({"role": "system", "content": "first"}, *CHAT)]
    found = read(tmp_path, "a.jsonl", "\n".join(lines), systemPrompt="job")
    assert found == [["job", "a", "b"], ["own", "a", "b"], ["first", "a", "b"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "Hello, world,greeting\n", "a.csv, line 6: 3 fields, where the first line has 2"),
        ("a.csv", "prompt,completion,,\nHello, world,greeting,\n", "line 2: 4 fields"),
        ("a.csv", CSV + "alone\n", "line 6: 1 fields"),
        ("a.csv", CSV + '"never closed,x\na,b\n', "line 6: bad quoting"),
        ("a.csv", CSV + "a, \n", "line 6: field 'completion' is empty"),
        ("a.csv", "text,label\na,b\n", r"line 2: no field 'prompt' \(it has 'text', 'label'\); data.columns.prompt"),
        ("a.csv", "prompt,completion,Prompt\na,b,c\n", "field 'prompt' occurs twice"),
        ("a.csv", CSV.encode("cp1252"), "line 3: not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "line 1: not UTF-8"),
        ("a.csv", "prompt,completion\n", "a.csv: the file has no rows"),
        ("a.txt", CSV, "must end in one of"),
        ("a.xls", CSV, "save it as .xlsx"),
        ("a.xlsx", CSV, "not a readable Excel workbook"),
        ("a.jsonl", JSONL + '{"prompt": "a", "comp', "line 4: not JSON"),
        ("a.jsonl", JSONL + "3\n", "line 4: a row must be a JSON object"),
        ("a.jsonl", '{"prompt": "a", "completion": ["b"]}', "field 'completion' must be text, not a list"),
        ("a.jsonl", '{"prompt": "a", "completion": NaN}', "field 'completion' must be text, not nan"),
        ("a.jsonl", '{"prompt": "\\ud83d", "completion": "b"}', "field 'prompt' holds half of a Unicode"),
        pytest.param("a.jsonl", '{"a": ' + "[" * 100_000, "nested too deeply", id="deep"),
        ("a.json", '[\n{"prompt": "a", "completion": "b"},\n]', "line 3: not JSON"),
        ("a.jsonl", chat(), "must be one list of messages"),
        ("a.jsonl", chat({"role": "bot", "content": "a"}), r"messages\[0\].role is 'bot'"),
        ("a.jsonl", chat(CHAT[0], {"role": "assistant"}), r"messages\[1\].content must be text"),
        ("a.jsonl", chat(CHAT[0], CHAT[1] | {"weight": 0.5}), "weight must be 0 or 1"),
        ("a.jsonl", chat(CHAT[0], CHAT[1] | {"tool_calls": [{}]}), "a call without a name"),
        ("a.jsonl", chat({"role": "user", "content": [{"type": "image"}]}), "a part that is not text"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field(tmp_path, name, content, message):
    with pytest.raises(JobError, match=message) as refusal:
        read(tmp_path, name, content)
    assert refusal.value.reason == "DataInvalid"


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


def parquet(rows, **options):
    sink = io.BytesIO()
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl.gz", lambda: gzip.compress(JSONL.encode("utf-8-sig"))),
        ("a.JSON.GZ", lambda: gzip.compress(json.dumps(OBJECTS).encode())),
        ("members.csv.gz", lambda: gzip.compress(CSV[:20].encode()) + gzip.compress(CSV[20:].encode())),
        ("a.jsonl.zst", lambda: zstd(JSONL)),
        ("array.json.zstd", lambda: zstd(json.dumps(OBJECTS))),
        ("frames.csv.zst", lambda: zstd(CSV[:20]) + zstd(CSV[20:])),
        ("a.parquet", lambda: parquet(OBJECTS, row_group_size=2)),
        ("a.parquet.gz", lambda: gzip.compress(parquet(OBJECTS))),
        ("extras.parquet", lambda: parquet([row | {"image": b"\xff", "meta": {"a": [1]}} for row in OBJECTS])),
        ("bytes.parquet", lambda: parquet([{k.title(): v.encode() for k, v in row.items()} for row in OBJECTS])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compressed_and_parquet_files_read_the_same_as_plain_text(tmp_path, name, content):
    assert read(tmp_path, name, content()) == PAIRS


def test_parquets_numbers_read_as_they_print(tmp_path):
    columns = {
        "prompt": pa.array([12345678901.0]),
        "completion": pa.array([0.1], pa.float32()),
        "system": [float("nan")],
    }
    assert read(tmp_path, "a.parquet", parquet(pa.table(columns))) == [["12345678901.0", "0.1"]]


def test_tables_that_were_joined_with_their_headers_train_no_header(tmp_path):
    assert read(tmp_path, "a.csv", CSV.encode("utf-8-sig") * 2) == PAIRS * 2
    assert read(tmp_path, "a.csv", CSV + CSV.replace("prompt", '\ufeff"Prompt"')) == PAIRS * 2
    with pytest.raises(JobError, match="line 6: a second header, with the columns in another order"):
        read(tmp_path, "a.csv", CSV + "completion,prompt\nb,a")


def test_a_table_of_one_column_keeps_its_indentation(tmp_path):
    assert read(tmp_path, "a.csv", "text\n  return x\ntext") == [["  return x"], ["text"]]


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4)


@given(st.lists(st.tuples(TEXT, TEXT, VALUES), min_size=1), st.sampled_from([None, 1]), st.integers(1, 40))
def test_an_array_reads_the_same_wherever_its_chunks_end(tmp_path_factory, items, indent, chunk):
    content = json.dumps([{"x": x, "prompt": p, "completion": c} for p, c, x in items], indent=indent)
    with mock.patch.object(json_rows, "CHUNK_CHARACTERS", chunk):
        assert read(tmp_path_factory.getbasetemp(), "any.json", content) == [[p, c] for p, c, _ in items]


LONG = "x" * MAX_ROW_CHARACTERS
DEEP = "[" * 101 + "]" * 101


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lambda: f"{JSONL}{LONG} ", "line 4: longer than the limit"),
        ("a.jsonl.gz", lambda: gzip.compress(LONG.encode(), 1) * 50, "line 1: longer than the limit"),
        ("a.json", lambda: f'[{{"a": "{LONG * 3}', "line 1, item 1: longer than the limit"),
        ("a.csv", lambda: f'prompt,completion\n"{LONG[9:]}\n","\n{LONG[9:]}"', "line 2: longer than the limit"),
        ("a.parquet", lambda: parquet([*OBJECTS, {"prompt": LONG, "completion": "b"}]), "row 4: longer than the limit"),
        ("a.jsonl", lambda: f'{{"a": {DEEP}}}', "line 1: nested too deeply; the limit is 100 levels"),
        ("a.json", lambda: '[{"a": ' + "[" * 100_000, "item 1: nested too deeply"),
        ("a.csv", lambda: f"messages\n{DEEP}", "line 2, field 'messages': nested too deeply"),
        ("a.jsonl.gz", lambda: gzip.compress(JSONL.encode())[:-9], "not a complete gzip file"),
        ("a.jsonl.gz", lambda: JSONL, "not a complete gzip file"),
        ("a.jsonl", lambda: gzip.compress(JSONL.encode()), "add .gz to its name"),
        ("a.jsonl.zst", lambda: zstd(JSONL)[:-9], "not a complete zstd file"),
        ("a.jsonl.zst", lambda: zstd(LONG) * 50, "line 1: longer than the limit"),
        ("a.jsonl", lambda: zstd(JSONL), "add .zst to its name"),
        ("a.csv", lambda: parquet(OBJECTS), "end its name in .parquet"),
        ("a.json", lambda: json.dumps({"data": OBJECTS}, indent=1), "if the rows are the items of 'data'"),
        ("a.json", lambda: json.dumps(OBJECTS[0], indent=1)[:-1], "line 4: not JSON"),
        ("a.parquet", lambda: parquet(OBJECTS)[:-9], "not a readable Parquet file"),
        ("a.json", lambda: json.dumps(OBJECTS)[:-1], "the file ends before the array does"),
        ("a.json", lambda: json.dumps(OBJECTS) + "\n[]", "line 2: more follows the array"),
        ("a.json", lambda: json.dumps([*OBJECTS, {"prompt": "a"}], indent=0), "line 14, item 4: no field 'completion'"),
        ("a.json", lambda: json.dumps(OBJECTS, indent=0, ensure_ascii=False).encode("cp1252"), "line 7: not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_past_a_limit_or_truncated_is_refused(tmp_path, name, content, message):
    with pytest.raises(JobError, match=message):
        read(tmp_path, name, content())
