import os
import socket

import pytest

from tests.kit.manifests import spec_of
from tunelet_api.reasons import JobError
from tunelet_sidecar.inputs import fetch_inputs, fetch_model
from tunelet_sidecar.storage import open_store, s3_client


def store_at(place, suffix=""):
    spec = spec_of(**place)
    return open_store(spec.output.uri + suffix, spec.storage)


def test_a_listing_keeps_to_its_own_folder(place):
    store_at(place, "0").write("a/other", b"")
    store = store_at(place, "/")
    for key in ("a/one", "a/deep/t w+o", "a1/three"):
        store.write(key, b"12")
    assert store.sizes("a") == {"one": 2, "deep/t w+o": 2}
    assert len(store.sizes("")) == 3


def test_what_is_absent_is_no_fault(place, tmp_path):
    store = store_at(place)
    store.delete("nope")
    assert (store.read("nope"), store.sizes("nope"), store.download("nope", tmp_path / "copy")) == (None, {}, False)


def test_a_file_of_several_parts_comes_back_whole(place, tmp_path):
    (tmp_path / "large").write_bytes(os.urandom(20 * 2**20))
    store_at(place).upload(tmp_path / "large", "large")
    assert store_at(place).download("large", tmp_path / "new/copy")
    assert (tmp_path / "new/copy").read_bytes() == (tmp_path / "large").read_bytes()


def test_of_two_swaps_from_one_version_only_the_first_wins(place):
    store = store_at(place)
    store.write("other", b"")
    assert [store.swap("claim", content, None) for content in (b"a", b"b")] == [True, False]
    version = store.read("claim").version
    assert [store.swap("claim", content, version) for content in (b"c", b"d")] == [True, False]
    assert store.read("claim").content == b"c"


@pytest.fixture
def fresh_clients():
    s3_client._client.cache_clear()
    yield
    s3_client._client.cache_clear()


@pytest.mark.usefixtures("fresh_clients")
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("AWS_SECRET_ACCESS_KEY", "hunter2"),
        ("AWS_ACCESS_KEY_ID", "hunter2"),
        ("AWS_ACCESS_KEY_ID", "hunter2\n"),  # As `echo KEY | base64` makes it.
        ("AWS_ACCESS_KEY_ID", ""),
    ],
)
def test_bad_credentials_are_named_and_never_quoted(minio, bucket, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(JobError) as refusal:
        store_at({"output": {"uri": f"s3://{bucket}"}, "storage": {"endpoint": minio}}).write("a", b"")
    assert refusal.value.reason == "StorageAccessDenied"
    assert "hunter2" not in refusal.value.message


@pytest.mark.parametrize(("name", "reason"), [("absent", "BucketNotFound"), ("no name", "InvalidSpec")])
def test_a_wrong_bucket_is_named(minio, tmp_path, name, reason):
    with pytest.raises(JobError, match=name) as refusal:
        fetch_inputs(spec_of(data={"train": [f"s3://{name}/a.csv"]}, storage={"endpoint": minio}), tmp_path)
    assert refusal.value.reason == reason


def test_a_store_that_does_not_answer_is_worth_a_retry():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        storage = {"endpoint": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        with pytest.raises(JobError) as refusal:
            store_at({"storage": storage}).read("a")
    assert refusal.value.reason == "StorageUnavailable"


def test_a_folder_of_data_gives_its_data_files_in_order(place, tmp_path):
    for key in ("b.csv", "a/1.jsonl", "README.md", "_SUCCESS.json", ".cache/c.csv", "._b.csv"):
        store_at(place).write(key, key.encode())
    uri = place["output"]["uri"]
    files = fetch_inputs(spec_of(**place, data={"train": [uri, f"{uri}/b.csv"]}), tmp_path / "downloads").train
    names = ["a/1.jsonl", "b.csv", "b.csv"]
    assert [(file.name, file.path.read_text()) for file in files] == [(f"{uri}/{name}", name) for name in names]


def test_weights_are_downloaded_last_and_pickles_never(minio, bucket, s3, tmp_path):
    for key in ("config.json", "model.safetensors", "pytorch_model.bin", "onnx/config.json"):
        s3.put_object(Bucket=bucket, Key=f"model/{key}", Body=b"{}")
    spec = spec_of(model={"uri": f"s3://{bucket}/model/"}, storage={"endpoint": minio})
    for weights, names in ((False, ["config.json"]), (True, ["config.json", "model.safetensors"])):
        assert sorted(path.name for path in fetch_model(spec, tmp_path, None, weights).folder.iterdir()) == names


def test_a_hub_model_is_pinned_to_its_commit(tmp_path):
    spec = spec_of(
        model={"uri": "hf://distilbert/distilgpt2"}, data={"train": ["hf://distilbert/distilgpt2/config.json"]}
    )
    source = fetch_model(spec, tmp_path, None, weights=False)
    assert (source.name, len(source.revision)) == ("distilbert/distilgpt2", 40)
    assert fetch_model(spec, tmp_path, source.revision, weights=False) == source
    assert [file.path for file in fetch_inputs(spec, tmp_path).train] == [source.folder / "config.json"]


@pytest.mark.parametrize("uri", ["hf://not/a/name", "/no/such/folder"])
def test_a_model_that_is_not_there_is_named(uri, tmp_path):
    with pytest.raises(JobError, match=uri) as refusal:
        fetch_model(spec_of(model={"uri": uri}), tmp_path, None, weights=False)
    assert refusal.value.reason == "ModelNotFound"
