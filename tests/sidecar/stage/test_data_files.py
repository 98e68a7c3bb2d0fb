"""Which files a folder or a glob means, on a disk and in a bucket, and the notices about the others."""

import hashlib
import io
import json

import openpyxl
import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict, load_from_disk

from tests.kit.manifests import spec_of
from tests.kit.rows import texts
from tunelet_api import identity
from tunelet_api.reasons import JobError
from tunelet_data.formats.conversations import read_conversations
from tunelet_sidecar.stage.inputs import fetch_inputs
from tunelet_sidecar.storage import open_store

ROWS = [{"prompt": "q1", "completion": "a1"}, {"prompt": "q2", "completion": 2}]
PAIRS = [["q1", "a1"], ["q2", "2"]]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
CSV = b"prompt,completion\nq1,a1\nq2,2\n"
ZSTD = pa.compress(JSONL, "zstd", asbytes=True)
DATASET = {"prompt": ["q1", "q2"], "completion": ["a1", "2"]}


def workbook():
    book = openpyxl.Workbook()
    for row in [["prompt", "completion"], *PAIRS]:
        book.active.append(row)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


class Folder:
    """A folder named `data`, in the store under test."""

    def __init__(self, sections, downloads):
        self._storage = {"storage": sections.get("storage", {})}
        self._downloads = downloads
        self.uri = f"{sections['output']['uri']}/data"

    def write(self, files):
        store = open_store(self.uri, spec_of(**self._storage).storage)
        for name, content in files.items():
            store.write(name, content)

    def copy(self, source):
        self.write({str(path.relative_to(source)): path.read_bytes() for path in source.rglob("*") if path.is_file()})

    def fetch(self, path="", **options):
        self._spec = spec_of(**self._storage, data={"train": [f"{self.uri}/{path}" if path else self.uri]})
        self.inputs = fetch_inputs(self._spec, self._downloads, **options)
        self.notices = list(self.inputs.notices(self._spec))
        return [file.name.removeprefix(f"{self.uri}/") for file in self.inputs.train]

    def rows(self, path=""):
        self.fetch(path)
        return texts(read_conversations(self.inputs.train, self._spec.data))


@pytest.fixture
def folder(output_sections, tmp_path):
    return Folder(output_sections, tmp_path / "downloads")


def test_every_file_is_read_or_named(folder):
    folder.write({"1.jsonl": JSONL, "2.jsonl.zst": ZSTD, "3.xlsx": b"PK", "4.txt": JSONL, "_5.csv": CSV})
    folder.write({"1.jsonl.zst": ZSTD})
    assert folder.rows() == PAIRS * 2
    assert [notice.rpartition(": ")[2] for notice in folder.notices] == [
        "'data/4.txt'",
        "'data/_5.csv'",
        "'data/3.xlsx'",
        "'data/1.jsonl.zst'",
    ]


def test_other_tools_bookkeeping_needs_no_notice(folder):
    folder.write({"train.jsonl": JSONL, "dataset_infos.json": b"{\n}"})
    folder.write(dict.fromkeys(["README.md", "_SUCCESS", ".gitattributes", "._train.jsonl", "~$a.xlsx"], b"x"))
    assert folder.rows() == PAIRS
    assert not folder.notices


def test_a_folder_of_workbooks_is_read(folder):
    folder.write({"a.xlsx": workbook(), "b.xlsx": workbook()})
    assert folder.rows() == PAIRS * 2


def test_the_same_rows_in_several_types_of_file_are_read_once(folder):
    with_index = b",prompt,completion\n0,q1,a1\n1,q2,2\n"
    folder.write({"train.csv": with_index, "train.json": json.dumps(ROWS).encode(), "train.jsonl": JSONL})
    assert folder.rows() == PAIRS
    (notice,) = folder.notices
    assert notice.endswith("the same rows as another of their name: 'data/train.csv', 'data/train.json'")


def test_files_that_share_only_their_name_are_all_read(folder):
    folder.write({"train.csv": CSV + b"q3,a3", "train.jsonl": JSONL})
    assert folder.rows() == [*PAIRS, ["q3", "a3"], *PAIRS]
    assert "not the same rows, so all are read" in folder.notices[0]


def test_a_shard_may_be_empty_but_not_all_of_them(folder):
    folder.write({"part-1.json": b"", "part-2.csv": b"prompt,completion\n"})
    with pytest.raises(JobError, match=r"part-2\.csv: the file has no rows"):
        folder.rows()
    folder.write({"part-0.json": JSONL, "part-3.parquet": b""})
    assert folder.rows() == PAIRS
    assert folder.notices == ["Skipped empty files: 'data/part-1.json', 'data/part-3.parquet'"]


def test_a_saved_dataset_is_the_shards_that_its_state_lists(folder, tmp_path):
    saved = tmp_path / "saved"
    Dataset.from_dict({"prompt": ["stale"], "completion": ["stale"]}).save_to_disk(saved)
    Dataset.from_dict(DATASET).save_to_disk(saved, num_shards=2)
    load_from_disk(saved).map(lambda row: {"prompt": "cached"})
    folder.copy(saved)
    assert folder.rows() == PAIRS
    (notice,) = folder.notices
    assert "'data/cache-" in notice
    assert "'data/data-00000-of-00001.arrow'" in notice


def test_a_saved_dataset_that_lacks_a_shard_is_refused(folder, tmp_path):
    Dataset.from_dict(DATASET).save_to_disk(tmp_path / "saved", num_shards=2)
    (tmp_path / "saved/data-00001-of-00002.arrow").unlink()
    folder.copy(tmp_path / "saved")
    with pytest.raises(JobError, match=r"lacks 'data-00001-of-00002\.arrow', which state\.json lists"):
        folder.rows()


def test_of_several_saved_splits_one_must_be_named(folder, tmp_path):
    dataset = Dataset.from_dict(DATASET)
    DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    folder.copy(tmp_path / "saved")
    assert folder.rows() == PAIRS
    assert not folder.notices
    DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "saved")
    folder.copy(tmp_path / "saved")
    with pytest.raises(JobError, match=r"holds the splits 'test', 'train'; name the folder of one, such as .*/train"):
        folder.rows()
    assert folder.rows("train") == PAIRS


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("train-*.jsonl", ["train-0.jsonl", "train-1.jsonl"]),
        ("train-[1-9].*", ["train-1.jsonl"]),
        ("**/train-0.jsonl", ["day=1/train-0.jsonl", "train-0.jsonl"]),
        ("day=*", ["day=1/train-0.jsonl"]),
        ("_*", ["_more.jsonl"]),
        ("odd[1].jsonl", ["odd[1].jsonl"]),
    ],
)
def test_a_glob_means_the_files_that_it_matches(folder, pattern, names):
    all_names = ["train-0.jsonl", "train-1.jsonl", "day=1/train-0.jsonl", "_more.jsonl", "odd[1].jsonl", "odd1.jsonl"]
    folder.write({name: name.encode() for name in [*all_names, "notes.txt"]})
    assert folder.fetch(pattern) == names
    assert [file.path.read_text() for file in folder.inputs.train] == names
    assert not folder.notices


def test_a_glob_that_takes_in_the_test_split_gets_a_notice(folder):
    folder.write({"train.jsonl": JSONL, "test.jsonl": JSONL})
    folder.fetch("*.jsonl")
    assert folder.notices == ["data.train includes test.jsonl, whose name suggests held-out data"]


@pytest.mark.parametrize(
    ("path", "message"),
    [("*.csv", r"\*\.csv matches no data file"), ("", r"with data files in it\. Skipped .*: 'a\.txt'")],
)
def test_finding_no_data_says_what_was_there(folder, path, message):
    folder.write({"a.txt": JSONL})
    with pytest.raises(JobError, match=message) as refusal:
        folder.fetch(path)
    assert refusal.value.reason == "DataNotFound"


def test_a_run_of_the_first_release_keeps_the_files_that_it_began_with(folder):
    folder.write({"a.csv": CSV, "a.jsonl": JSONL, "b.jsonl.zst": ZSTD})
    first_release = identity.digest([hashlib.sha256(content).hexdigest() for content in (CSV, JSONL)])
    assert folder.fetch(earlier_digests=[first_release]) == ["a.csv", "a.jsonl"]
    assert "goes on with the data files that it began with" in folder.notices[0]
    assert folder.fetch(earlier_digests=["of other data"]) == ["a.jsonl", "b.jsonl.zst"]
    assert [file.path.read_bytes() for file in folder.inputs.train] == [JSONL, ZSTD]


def test_links_to_files_are_read_and_other_links_are_named(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    (tmp_path / "elsewhere.jsonl").write_bytes(JSONL)
    for name, target in {"a.jsonl": "elsewhere.jsonl", "linked": ".", "broken.jsonl": "gone"}.items():
        (data / name).symlink_to(tmp_path / target)
    inputs = fetch_inputs(spec_of(data={"train": [str(data)]}), tmp_path)
    assert [file.path for file in inputs.train] == [data / "a.jsonl"]
    (notice,) = inputs.skipped
    assert notice.endswith("'data/broken.jsonl', 'data/linked'")


def test_notices_are_few_and_short_however_many_files_are_skipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(20):
        (tmp_path / f"set{number}").mkdir()
        for name in ["a.jsonl", *(f"{image}.png" for image in range(50))]:
            (tmp_path / f"set{number}" / name).write_bytes(JSONL)
    inputs = fetch_inputs(spec_of(data={"train": [f"set{number}" for number in range(19)] + ["*19"]}), tmp_path)
    (notice,) = inputs.skipped
    assert notice.endswith("and 994 more")
    assert len(notice) < 200
