"""Parquet and Arrow files as Hugging Face's datasets writes them."""

import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, Features, Json, List, Value

from tests.kit.rows import notices, texts
from tunelet_api.reasons import JobError
from tunelet_data.formats.turns import ToolCall

SHARD = "saved/data-00000-of-00001.arrow"
COLUMNS = {"prompt": "text", "completion": "label"}
LABELLED = Features({"text": Value("string"), "label": ClassLabel(names=["greeting", "lost_card"])})


@pytest.fixture(params=["a.parquet", SHARD])
def save(request, tmp_path):
    """Saves rows with datasets, and returns the file's name."""

    def save(rows, features=None):
        dataset = Dataset.from_list(rows, features)
        if request.param == SHARD:
            dataset.save_to_disk(tmp_path / "saved")
        else:
            dataset.to_parquet(tmp_path / request.param)
        return request.param

    return save


def test_a_class_label_is_read_as_its_name(conversations, save):
    name = save([{"text": "card lost", "label": 1}, {"text": "hello", "label": 0}], LABELLED)
    expected = [["card lost", "lost_card"], ["hello", "greeting"]]
    assert texts(conversations(name, columns=COLUMNS)) == expected
    assert texts(conversations(name, columns={"prompt": 0, "completion": 1})) == expected


def test_a_row_without_a_class_is_bad(conversations, save):
    name = save([{"text": "unlabelled", "label": -1}], LABELLED)
    with pytest.raises(JobError, match="row 1: field 'label' is -1, which is none of its 2 classes"):
        conversations(name, columns=COLUMNS)


def test_a_class_label_that_is_a_graph_id_stays_a_number(conversations, save):
    name = save([{"text": "T", "label": 1}], LABELLED)
    (found,) = conversations(name, id_column="label", format="text")
    assert found.graph_id == 1


def test_a_column_that_is_not_loaded_gets_a_notice(conversations, save):
    name = save([{"prompt": f"Q{number}", "completion": "A", "source": "web"} for number in range(150)])
    found = conversations(name)
    assert texts(found) == [[f"Q{number}", "A"] for number in range(150)]
    assert found[-1].location == f"{name}, row 150"
    assert notices(found) == ["Columns that are not used: 'source'"]


def test_only_the_rows_with_an_image_are_refused(conversations, save):
    rows = [{"prompt": "Q", "completion": "A", "images": images} for images in ([], [{"bytes": b"\xff"}])]
    without, with_image = conversations(save(rows), onBadRow="skip")
    assert not without.notices
    assert "row 2: it has 'images'" in str(with_image.error)


def test_values_of_the_json_type_are_parsed(conversations, save):
    call = {"name": "f", "arguments": {"limit": None}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Q"}]},
        {"role": "assistant", "tool_calls": [call]},
    ]
    row = {"messages": messages, "system": json.dumps("S")}
    (found,) = conversations(save([row], Features({"messages": List(Json()), "system": Json()})))
    assert texts([found]) == [["S", "Q", ""]]
    assert found.turns[2].tool_calls == (ToolCall("f", {"limit": None}),)


def test_arrows_file_format_reads_like_its_stream(conversations, tmp_path):
    pyarrow.feather.write_feather(pa.table({"prompt": ["Q"], "completion": [7]}), tmp_path / "a.arrow")
    assert texts(conversations("a.arrow")) == [["Q", "7"]]


def test_stale_class_names_do_not_apply_to_a_column_of_text(conversations, tmp_path):
    metadata = Dataset.from_list([{"text": "T", "label": 1}], LABELLED).data.schema.metadata
    pq.write_table(pa.table({"text": ["T"], "label": ["1"]}, metadata=metadata), tmp_path / "a.parquet")
    assert texts(conversations("a.parquet", columns=COLUMNS)) == [["T", "1"]]


def test_a_truncated_file_is_refused(conversations, save, tmp_path):
    name = save([{"prompt": "Q", "completion": "A"}])
    with pytest.raises(JobError, match=r"not a readable (Arrow|Parquet) file"):
        conversations(name, (tmp_path / name).read_bytes()[:-20])
