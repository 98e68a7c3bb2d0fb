import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kit.manifests import spec_of
from tests.kit.parts import real_data
from tunelet_api.reasons import JobError
from tunelet_trainer.data import rows
from tunelet_trainer.data.conversations import read_conversations
from tunelet_trainer.data.rows import DataFile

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
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value and "\r" not in value else "",
)
def test_a_file_gives_the_same_examples_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == PAIRS


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"), min_size=1).filter(str.strip)


@given(st.lists(st.lists(TEXT, min_size=2, max_size=2), min_size=1), st.sampled_from(",;\t"))
def test_any_text_survives_a_table(tmp_path_factory, pairs, delimiter):
    content = table([["prompt", "completion"], *pairs], delimiter=delimiter)
    assert read(tmp_path_factory.getbasetemp(), "any.csv", content) == pairs


def test_numbers_name_the_columns_of_a_table_without_a_header(tmp_path):
    assert read(tmp_path, "a.csv", table(PAIRS), columns={"prompt": 0, "completion": 1}) == PAIRS


def test_messages_may_be_json_in_a_table_and_content_a_list_of_parts(tmp_path):
    assert read(tmp_path, "a.csv", table([["talk"], [json.dumps(CHAT)]]), columns={"messages": "Talk"}) == [["a", "b"]]
    parts = {"role": "user", "content": [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]}
    assert read(tmp_path, "a.jsonl", chat(parts, CHAT[1])) == [["xy", "b"]]


def test_a_rows_own_system_prompt_wins_over_the_jobs(tmp_path):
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
        ("a.xlsx", CSV, "must end in one of"),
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
        ("a.jsonl", chat(CHAT[0], CHAT[1] | {"tool_calls": [{}]}), "has 'tool_calls'"),
        ("a.jsonl", chat({"role": "user", "content": [{"type": "image"}]}), "a part that is not text"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field(tmp_path, name, content, message):
    with pytest.raises(JobError, match=message) as refusal:
        read(tmp_path, name, content)
    assert refusal.value.reason == "DataInvalid"


def test_a_line_past_the_limit_is_refused(tmp_path):
    with pytest.raises(JobError, match="line 4: longer than the limit"):
        read(tmp_path, "a.jsonl", JSONL + " " * (rows.MAX_ROW_CHARACTERS + 1))


@pytest.mark.parametrize(
    ("name", "columns", "count"),
    [
        ("banking77/train.csv", {"prompt": "text", "completion": "category"}, 10003),
        ("gsm8k/train.jsonl", {"prompt": "question", "completion": "answer"}, 2000),
        ("prompt_completion/valid.jsonl", {}, 144),
        ("messages/toy_chat_fine_tuning.jsonl", {}, 5),
        ("extra/multi_turn_chat.jsonl", {}, 10),
        ("extra/sagemaker_faq.csv", {"prompt": 0, "completion": 1}, 154),
        ("extra/mgsm_ja.tsv", {"prompt": 0, "completion": 1}, 250),
    ],
)
def test_published_files_are_read_whole(name, columns, count):
    assert len(conversations(real_data(name), columns=columns)) == count
