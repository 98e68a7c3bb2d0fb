"""Files move in parts: hashed as they upload, retried alone, abandoned on request, and read from one version only."""

import hashlib
import random
import threading
import zlib
from collections import Counter

import pytest

from tests.kit.http_proxy import HttpProxy, error
from tests.kit.manifests import spec_of
from tests.kit.stores import new_output, store_at
from tests.kit.work import provenance
from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import Manifest
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.records import describe
from tunelet_sidecar.storage import transfer
from tunelet_sidecar.storage.remote import RemoteFile
from tunelet_sidecar.storage.transfer import (
    CONCURRENT_PARTS,
    NO_HOOKS,
    PART_BYTES,
    AbandonedError,
    FileChangedError,
    part_size,
    send_parts,
)

SHARD = "__0_0.distcp"
LARGE = random.Random(0).randbytes(2 * PART_BYTES + 1000)


@pytest.fixture
def source(tmp_path):
    """A folder with a shard of three parts."""
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / SHARD).write_bytes(LARGE)
    return tmp_path / "source"


@pytest.fixture(params=["minio", "azure", "gcs"])
def proxied(request):
    """A store of each API, and the proxy that it goes through."""
    sections = new_output(request, request.param)
    with HttpProxy(sections["storage"]["endpoint"]) as proxy:
        store = store_at(sections | {"storage": {"endpoint": proxy.endpoint}})
        store.notices()  # The probe has a part of its own.
        proxy.requests.clear()
        yield store, proxy


def is_part(request):
    return request.method == "PUT" and ("partNumber" in request.path or "blockid" in request.path)


def committed(store, source):
    output = Output(store)
    manifest = Manifest(step=1, files=output.upload(source, "a"), provenance=provenance(spec_of()))
    output.commit("a", manifest)
    return output, manifest


def test_a_large_file_is_hashed_as_it_uploads_and_read_back_whole_and_by_range(output_sections, source, tmp_path):
    output, manifest = committed(store_at(output_sections), source)
    listed = manifest.files[SHARD]
    assert listed.sha256 == hashlib.sha256(LARGE).hexdigest()
    chunks = [LARGE[start : start + listed.chunk_size] for start in range(0, len(LARGE), listed.chunk_size)]
    assert listed.chunk_crc32 == "".join(f"{zlib.crc32(chunk):08x}" for chunk in chunks)
    assert describe(source) == manifest.files
    assert output.store.sizes("").keys() == {f"a/{SHARD}", "a/manifest.json"}

    output.download("a", tmp_path / "copy")
    assert [path.read_bytes() for path in (tmp_path / "copy").iterdir()] == [LARGE]
    file = output.open_verified("a", manifest)[SHARD]
    for start, length in [(0, 1), (5, 0), (PART_BYTES - 3, 7), (7, 2**40), (len(LARGE) - 1, 9), (len(LARGE), 9)]:
        assert file.read(start, length) == LARGE[start : start + length], (start, length)


def test_a_range_is_verified_by_its_own_chunks_alone(source, tmp_path):
    output, manifest = committed(store_at({"output": {"uri": str(tmp_path / "out")}}), source)
    chunk = manifest.files[SHARD].chunk_size
    with (tmp_path / "out/a" / SHARD).open("r+b") as stored:
        stored.seek(2 * chunk - 1)
        stored.write(bytes([LARGE[2 * chunk - 1] ^ 1]))
    file = output.open_verified("a", manifest)[SHARD]
    assert file.read(0, chunk) == LARGE[:chunk]
    assert file.read(2 * chunk, 5) == LARGE[2 * chunk :][:5]
    with pytest.raises(JobError, match="does not match its checksum") as failure:
        file.read(chunk, 1)
    assert failure.value.reason == "CheckpointInvalid"


def test_a_file_that_is_replaced_or_deleted_is_never_read_as_the_listed_one(output_sections, tmp_path):
    store = store_at(output_sections)
    store.write("a/file", b"first")
    file = store.files("a")["file"]
    assert file.read(1, 3) == b"irs"
    store.write("a/file", b"second")
    with pytest.raises(FileChangedError):
        file.read(1, 3)
    store.delete("a/file")
    with pytest.raises(FileChangedError):
        file.download(tmp_path / "copies/file")
    assert list((tmp_path / "copies").iterdir()) == []


@pytest.mark.parametrize("fault", [error(503, "SlowDown"), error(500, "InternalError")], ids=["throttled", "failing"])
def test_a_failing_part_is_retried_alone_in_both_directions(proxied, fault, source, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    store, proxy = proxied
    refusals = Counter()
    limit = 20 if store.uri().startswith("s3") else 2  # Past boto3's own retries; obstore's sleep cannot be skipped.

    def refuse_the_second_part(request):
        is_read = request.headers.get("Range", "").startswith(f"bytes={PART_BYTES}-")
        is_write = is_part(request) and request.body.startswith(LARGE[PART_BYTES:][:100])
        if (is_read or is_write) and refusals[request.method] < limit:
            refusals[request.method] += 1
            return fault
        return None

    proxy.intercept = refuse_the_second_part
    assert store.upload(source / SHARD, "file")
    assert store.download("file", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == LARGE
    assert refusals == {"PUT": limit, "GET": limit}
    answered = [request for request in proxy.requests if request.status < 300]
    assert sum(map(is_part, answered)) == 3
    assert sum(request.received for request in answered if "Range" in request.headers) == len(LARGE)


def test_a_part_that_never_succeeds_ends_the_upload_as_an_outage(minio, bucket, source, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(transfer, "RETRY_SECONDS", 0.0)
    with HttpProxy(
        minio, lambda request: "file?uploadId" in request.path and is_part(request) and error(500, "X")
    ) as p:
        store = store_at({"output": {"uri": f"s3://{bucket}"}, "storage": {"endpoint": p.endpoint}})
        with pytest.raises(JobError, match="500 X") as failure:
            store.upload(source / SHARD, "file")
    assert failure.value.reason == "StorageUnavailable"
    assert any(request.method == "DELETE" and "file?uploadId" in request.path for request in p.requests)


def test_an_abandoned_upload_leaves_nothing_and_can_be_repeated(proxied, source):
    store, proxy = proxied
    polls = iter([False, False, False])
    with pytest.raises(AbandonedError):
        Output(store, abandon=lambda: next(polls, True)).upload(source, "a")
    assert [name for name in store.sizes("") if not name.startswith("receipts/")] == []
    assert sum(map(is_part, proxy.requests)) < 3
    assert Output(store).upload(source, "a") == describe(source)


def test_an_abandoned_upload_does_not_wait_for_a_stalled_part():
    has_stalled = threading.Event()
    may_end = threading.Event()

    def stall(*_):
        has_stalled.set()
        may_end.wait(600)

    with pytest.raises(AbandonedError):
        send_parts([b"part"], stall, transfer.UploadHooks(abandon=has_stalled.is_set))
    may_end.set()


def test_an_upload_sends_its_parts_at_once_and_reads_no_further_ahead():
    part = bytes(PART_BYTES)
    count = Counter()
    all_in_flight = threading.Barrier(CONCURRENT_PARTS, action=lambda: count.update(sent=CONCURRENT_PARTS))
    ahead = []

    def parts():
        for number in range(3 * CONCURRENT_PARTS):
            ahead.append(number - count["sent"])
            yield part

    def send(number, _):
        all_in_flight.wait(60)
        return number

    assert send_parts(parts(), send, NO_HOOKS) == list(range(1, 3 * CONCURRENT_PARTS + 1))
    assert max(ahead) <= CONCURRENT_PARTS


def test_streams_that_nobody_reads_hold_few_parts_and_block_no_other():
    fetched = []

    def fetch(start, _):
        fetched.append(start)
        return str(start // PART_BYTES).encode()

    file = RemoteFile("file", 100 * PART_BYTES, "1", fetch)
    idle = [file.stream(0, file.size) for _ in range(10)]
    assert [next(stream) for stream in idle] == [b"0"] * 10
    assert [int(part) for part in file.stream(0, file.size)] == list(range(100))
    assert len(fetched) <= 10 + CONCURRENT_PARTS + 100
    for stream in idle:
        stream.close()


@pytest.mark.parametrize("size", [1, 10_000 * PART_BYTES, 10_000 * PART_BYTES + 1, 2**40])
def test_no_file_has_more_parts_than_s3_allows(size):
    assert size / part_size(size) <= 10_000
    assert part_size(size) % PART_BYTES == 0


def test_a_download_that_is_cut_in_the_middle_of_a_part_repeats_that_part(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    requests = Counter()

    def fetch_chunks(start, length):
        requests[start] += 1
        yield LARGE[start : start + 100]
        if start == PART_BYTES and requests[start] == 1:
            raise JobError(Reason.STORAGE_UNAVAILABLE, "cut")
        yield LARGE[start + 100 : start + length]

    RemoteFile("file", len(LARGE), "1", None, fetch_chunks).download(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == LARGE
    assert requests == {0: 1, PART_BYTES: 2, 2 * PART_BYTES: 1}
