import base64
import hashlib
import os
import socket
from pathlib import Path
from unittest import mock

import boto3
import pytest

from tests.kit import servers
from tests.kit.manifests import spec_of
from tests.kit.servers import Proxy, new_bucket
from tests.kit.stores import new_output, store_at
from tests.kit.work import provenance
from tunelet_api.reasons import JobError
from tunelet_api.stored import Manifest
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.stage.inputs import fetch_inputs
from tunelet_sidecar.storage import for_each, s3_client


def test_a_listing_is_limited_to_its_folder(output_sections):
    store_at(output_sections, "0").write("a/other", b"")
    store = store_at(output_sections, "/")
    for key in ("a/one", "a/deep/t w+o", "a1/three"):
        store.write(key, b"12")
    assert store.sizes("a") == {"one": 2, "deep/t w+o": 2}
    assert len(store.sizes("")) == 3


def test_a_missing_file_is_not_an_error(output_sections, tmp_path):
    store = store_at(output_sections)
    store.delete("nope")
    assert store.read("nope") is None
    assert store.read_range("nope", 0, 1) is None
    assert store.sizes("nope") == {}
    assert store.download("nope", tmp_path / "copy") is False


@pytest.mark.parametrize("content", [b"0123456789", b""], ids=["ten bytes", "empty"])
def test_a_ranged_read_returns_what_a_slice_would(output_sections, content):
    store = store_at(output_sections)
    store.write("file", content)
    for start, length in [(0, 1), (3, 4), (0, 10), (9, 1), (8, 5), (0, 2**40), (10, 1), (99, 1), (0, 0), (3, 0)]:
        assert store.read_range("file", start, length) == content[start : start + length], (start, length)


def test_a_ranged_read_requests_only_its_range(s3_sections):
    store = store_at(s3_sections)
    store.write("file", bytes(1000))
    lengths = []

    def record(parsed, **_):
        lengths.append(parsed["ContentLength"])

    events = s3_client.client(spec_of(**s3_sections).storage).meta.events
    events.register("after-call.s3.GetObject", record)
    store.read_range("file", 100, 8)
    events.unregister("after-call.s3.GetObject", record)
    assert lengths == [8]


def test_of_two_swaps_from_one_version_only_the_first_wins(output_sections):
    store = store_at(output_sections)
    store.write("other", b"")
    assert [store.swap("lock", content, None) for content in (b"a", b"b")] == [True, False]
    version = store.read("lock").version
    assert [store.swap("lock", content, version) for content in (b"c", b"d")] == [True, False]
    assert store.read("lock").content == b"c"
    version = store.read("lock").version
    store.delete("lock")
    assert not store.swap("lock", b"e", version)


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
def test_bad_credentials_are_named_and_never_quoted(s3_sections, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(JobError) as refusal:
        store_at(s3_sections).write("a", b"")
    assert refusal.value.reason == "StorageAccessDenied"
    assert "hunter2" not in refusal.value.message


@pytest.mark.parametrize(("name", "reason"), [("absent", "BucketNotFound"), ("no name", "InvalidSpec")])
def test_a_wrong_bucket_is_named(bucket_sections, tmp_path, name, reason):
    uri = f"{bucket_sections['output']['uri'][:5]}{name}/a.csv"
    with pytest.raises(JobError, match=name) as refusal:
        fetch_inputs(spec_of(**bucket_sections, data={"train": [uri]}), tmp_path)
    assert refusal.value.reason == reason


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.usefixtures("gcs")
def test_an_object_store_that_does_not_answer_is_unavailable(scheme, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr("tunelet_sidecar.storage.cloud._RETRY_SECONDS", 0.0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        storage = {"endpoint": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        with pytest.raises(JobError) as refusal:
            store_at({"output": {"uri": f"{scheme}://bucket"}, "storage": storage}).read("a")
    assert refusal.value.reason == "StorageUnavailable"


@pytest.mark.parametrize("kind", ["minio", "gcs"])
def test_a_listing_continues_past_a_thousand_keys(kind, request):
    store = store_at(new_output(request, kind))
    names = [f"{number:04d}" for number in range(1005)]
    for_each(lambda name: store.write(f"many/{name}", b""), names)
    assert list(store.sizes("many")) == names


@pytest.mark.parametrize("size", [0, 10, 9 * 2**20], ids=["empty", "one part", "several parts"])
def test_an_upload_never_replaces_a_file(output_sections, tmp_path, size):
    store = store_at(output_sections)
    contents = [os.urandom(size) for _ in range(2)]
    for content, stored in zip(contents, (True, False), strict=True):
        (tmp_path / "file").write_bytes(content)
        assert store.upload(tmp_path / "file", "key") == stored
    assert store.sha256("key") == hashlib.sha256(contents[0]).hexdigest()
    assert store.sizes("") == {"key": size}


def client_and_bucket(output_sections):
    """Returns a plain boto3 client, and the bucket's name."""
    return boto3.client("s3", endpoint_url=output_sections["storage"]["endpoint"]), output_sections["output"][
        "uri"
    ].split("/")[2]


def test_uploads_that_a_killed_pod_left_are_aborted_and_no_others(s3_sections):
    client, bucket = client_and_bucket(s3_sections)
    others = ["run1/notes/large", "run10/checkpoints/step-00000001/shard"]
    for key in ("run1/checkpoints/step-00000001/shard", "run1/final/model", *others):
        client.create_multipart_upload(Bucket=bucket, Key=key)
    Output(store_at(s3_sections)).abort_uploads()
    assert sorted(upload["Key"] for upload in client.list_multipart_uploads(Bucket=bucket)["Uploads"]) == others


def test_requests_hold_nothing_that_other_stores_are_known_to_refuse(s3_sections, tmp_path):
    spec = spec_of(**s3_sections)
    requests = []

    def record(request, **_):
        requests.append(request)

    store_at(s3_sections).notices()  # The probe has a part of its own.
    events = s3_client.client(spec.storage).meta.events
    events.register("before-send", record)
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/large").write_bytes(bytes(25 * 2**20))
    output = Output(store_at(s3_sections))
    output.commit("a", Manifest(step=1, files=output.upload(tmp_path / "folder", "a"), provenance=provenance(spec)))
    output.delete("a")
    events.unregister("before-send", record)

    _, bucket = client_and_bucket(s3_sections)
    assert all(request.url.startswith(f"{spec.storage.endpoint}/{bucket}") for request in requests)
    assert not [name for request in requests for name in request.headers if "checksum" in name.lower()]
    assert not [request.url for request in requests if "?delete" in request.url]
    parts = sorted(int(request.headers["Content-Length"]) for request in requests if "partNumber" in request.url)
    assert parts == [2**20, *[8 * 2**20] * 3]


def test_a_connection_that_breaks_is_retried(s3_sections):
    with Proxy(s3_sections["storage"]["endpoint"]) as line:
        store = store_at(s3_sections | {"storage": {"endpoint": line.endpoint}})
        line.is_cut = True
        client = s3_client.client(spec_of(storage={"endpoint": line.endpoint}).storage)
        client.meta.events.register_first("needs-retry.s3", lambda **_: setattr(line, "is_cut", False))
        store.write("a", b"whole")
    assert store_at(s3_sections).read("a").content == b"whole"


@pytest.mark.usefixtures("fresh_clients")
def test_credentials_may_come_from_anywhere_that_boto3_looks(s3_sections, tmp_path, monkeypatch):
    keys = [f"{name.lower()} = {os.environ[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    (tmp_path / "credentials").write_text("\n".join(("[default]", *keys)))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    store_at(s3_sections).write("a", b"b")
    assert store_at(s3_sections).sizes("") == {"a": 1}


def test_a_private_ca_is_trusted_only_when_it_is_named(program, tmp_path):
    with servers.minio(program("minio"), tmp_path, tls=True) as endpoint:
        pem = tmp_path / "public.crt"
        output = {"uri": f"s3://{new_bucket(endpoint, str(pem))}"}

        def write(**bundle):
            store_at({"output": output, "storage": {"endpoint": endpoint, **bundle}}).write("a", b"")

        write(caBundle=pem.read_text())
        write(caBundle=str(pem))
        with pytest.raises(JobError, match="is not trusted") as refusal:
            write()
        assert "storage.caBundle" in refusal.value.message
        with pytest.raises(JobError, match="not in base64"):
            write(caBundle=base64.b64encode(pem.read_bytes()).decode())


@pytest.mark.parametrize("links", [True, False])
def test_of_many_writers_to_a_directory_one_wins(tmp_path, links, monkeypatch):
    if not links:
        monkeypatch.setattr(Path, "hardlink_to", mock.Mock(side_effect=PermissionError))
    store = store_at({"output": {"uri": str(tmp_path)}})
    for turn in range(20):
        results = for_each(lambda name, key=str(turn): store.swap(key, name.encode(), None), "abcd")
        assert [name for name, won in results.items() if won] == [store.read(str(turn)).content.decode()]
    assert len(list(tmp_path.iterdir())) == 20
