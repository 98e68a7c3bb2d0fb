import errno
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os import environ
from unittest import mock

import pytest

from tests.kit.local import tunelet, write_job
from tests.kit.manifests import spec_of
from tests.kit.stores import store_at
from tunelet_api import volumes
from tunelet_api.reasons import JobError
from tunelet_pod.process import failure_of
from tunelet_sidecar.stage.inputs import fetch_inputs
from tunelet_sidecar.stage.model_files import fetch_model


def test_a_folder_of_data_yields_its_data_files_in_order(output_sections, tmp_path):
    names = ["a/1.jsonl.gz", "b.csv", "c.snappy.parquet"]
    skipped = ["README.md", "_SUCCESS.json", ".cache/c.csv", "._b.csv", "model.tar.gz", "b.csv.gz", "b.parquet"]
    for key in (*names, *skipped):
        store_at(output_sections).write(key, key.encode())
    uri = output_sections["output"]["uri"]
    files = fetch_inputs(
        spec_of(**output_sections, data={"train": [uri, f"{uri}/b.csv"]}), tmp_path / "downloads"
    ).train
    assert [(file.name, file.path.read_text()) for file in files] == [(f"{uri}/{n}", n) for n in (*names, "b.csv")]


@pytest.mark.parametrize(("name", "noticed"), [("test-00000.parquet", True), ("latest.csv", False)])
def test_a_training_folder_that_seems_to_hold_the_test_split_gets_a_notice(tmp_path, name, noticed):
    (tmp_path / name).touch()
    spec = spec_of(data={"train": [str(tmp_path)]})
    assert [name in notice for notice in fetch_inputs(spec, tmp_path).notices(spec)] == ([True] if noticed else [])


def test_a_volume_is_read_in_place_and_only_where_it_is_mounted(tmp_path, monkeypatch):
    monkeypatch.setattr(volumes, "MOUNTS", tmp_path)
    spec = spec_of(model={"uri": "pvc://shared/m"}, data={"train": ["pvc://shared/a.csv"]})
    with pytest.raises(JobError, match=r"pvc://shared/a.csv is mounted only in a job's pods"):
        fetch_inputs(spec, tmp_path)
    (tmp_path / "shared/m").mkdir(parents=True)
    for name in ("a.csv", "m/config.json"):
        (tmp_path / "shared" / name).touch()
    assert [file.path for file in fetch_inputs(spec, tmp_path).train] == [tmp_path / "shared/a.csv"]
    model = fetch_model(spec, tmp_path, None, weights=False)
    assert model.folder == tmp_path / "shared/m"
    assert model.name == "pvc://shared/m"


def test_weights_are_downloaded_last_and_pickles_never(bucket_sections, tmp_path):
    for key in ("config.json", "model.safetensors", "pytorch_model.bin", "onnx/config.json"):
        store_at(bucket_sections).write(key, b"{}")
    spec = spec_of(model={"uri": bucket_sections["output"]["uri"] + "/"}, storage=bucket_sections["storage"])
    for weights, names in ((False, ["config.json"]), (True, ["config.json", "model.safetensors"])):
        assert sorted(path.name for path in fetch_model(spec, tmp_path, None, weights).folder.iterdir()) == names


def test_the_cache_spares_a_second_download_but_never_hides_a_changed_model(bucket_sections, tmp_path):
    store = store_at(bucket_sections)
    cache = tmp_path / "cache"
    spec = spec_of(model={"uri": store.uri(), "cache": str(cache)}, storage=bucket_sections["storage"])

    def weights():
        return fetch_model(spec, tmp_path / "pod", None, weights=True).folder / "model.safetensors"

    store.write("config.json", b"{}")
    store.write("model.safetensors", b"old")
    first = weights().stat()
    second = weights().stat()
    assert second.st_ino == first.st_ino
    assert second.st_mtime_ns == first.st_mtime_ns
    store.write("model.safetensors", b"new")
    assert weights().read_bytes() == b"new"
    assert weights().is_relative_to(cache)


def test_a_hub_model_is_pinned_to_its_commit(tmp_path):
    spec = spec_of(
        model={"uri": "hf://distilbert/distilgpt2"}, data={"train": ["hf://distilbert/distilgpt2/config.json"]}
    )
    source = fetch_model(spec, tmp_path, None, weights=False)
    assert source.name == "distilbert/distilgpt2"
    assert len(source.revision) == 40
    assert fetch_model(spec, tmp_path, source.revision, weights=False) == source
    assert [file.path for file in fetch_inputs(spec, tmp_path).train] == [source.folder / "config.json"]


@pytest.mark.parametrize("uri", ["hf://not/a/name", "/no/such/folder"])
def test_a_model_that_is_not_there_is_named(uri, tmp_path):
    with pytest.raises(JobError, match=uri) as refusal:
        fetch_model(spec_of(model={"uri": uri}), tmp_path, None, weights=False)
    assert refusal.value.reason == "ModelNotFound"


@pytest.fixture
def private_hub(tiny_model, tiny_data):
    """A mock Hub with one model and one dataset, both of which need the token `hunter2`."""
    repositories = {
        "me/model": {path.name: path.read_bytes() for path in tiny_model.iterdir()},
        "me/set": {"data/train.jsonl": tiny_data.read_bytes(), "data/picture.png": b"x", "other/a.jsonl": b"x"},
    }
    commit = "c" * 40
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            files = next((files for name, files in repositories.items() if name in path), {})
            if "/tree/" in path:
                listing = [{"type": "file", "path": n, "size": len(c), "oid": commit} for n, c in files.items()]
                body = json.dumps(listing).encode()
            elif path.startswith("/api/"):
                body = json.dumps(
                    {"id": "me/it", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
                ).encode()
            else:
                name = path.partition(f"/resolve/{commit}/")[2]
                body = files[name]
                fetched.append(name)
            self.send_response(200 if self.headers["Authorization"] == "Bearer hunter2" else 401)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", fetched
        server.shutdown()


@pytest.mark.slow
def test_a_private_model_and_dataset_need_the_token_and_never_show_it(private_hub, tmp_path):
    endpoint, fetched = private_hub
    job = write_job(tmp_path, "hf://me/model", "hf://datasets/me/set/data")
    manifest = json.loads(job.read_text())
    manifest["spec"]["model"]["cache"] = "cache"
    job.write_text(json.dumps(manifest))
    environment = {name: value for name, value in environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}

    refusal = tunelet("preview", job, code=1, env=environment | {"HF_TOKEN": "wrong-token"}).stderr
    assert "model.tokenSecret" in refusal
    assert "wrong-token" not in refusal
    done = tunelet("preview", job, env=environment | {"HF_TOKEN": "hunter2"})
    assert "23 rows" in done.stdout
    assert "hunter2" not in done.stdout + done.stderr
    assert {name for name in fetched if "/" in name} == {"data/train.jsonl"}
    assert "'data/picture.png'" in done.stdout + done.stderr
    assert any((tmp_path / "cache").rglob("tokenizer.json"))

    job = write_job(tmp_path, "hf://me/model", "hf://datasets/me/set/**/tr*")
    environment["HF_HOME"] = str(tmp_path / "empty")
    assert "23 rows" in tunelet("preview", job, env=environment | {"HF_TOKEN": "hunter2"}).stdout
    assert {name for name in fetched if "/" in name} == {"data/train.jsonl"}


def test_a_full_cache_is_not_blamed_on_the_work_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tunelet_sidecar.storage.hub.snapshot_download", mock.Mock(side_effect=OSError(errno.ENOSPC, "Full"))
    )
    spec = spec_of(model={"uri": "hf://me/model", "cache": str(tmp_path)})
    with pytest.raises(JobError, match=r"model\.cache") as refusal:
        fetch_model(spec, tmp_path, None, weights=True)
    assert failure_of(refusal.value, "stage").reason == "StorageFull"
