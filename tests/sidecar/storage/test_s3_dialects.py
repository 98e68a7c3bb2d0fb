"""S3-compatible stores differ in their conditional writes and required headers. A proxy gives MinIO each difference."""

import base64
import hashlib
from contextlib import ExitStack

import pytest

from tests.kit import gang
from tests.kit.http_proxy import HttpProxy, error
from tests.kit.servers import sign_again
from tests.kit.stores import new_output, store_at
from tunelet_api.reasons import JobError
from tunelet_sidecar.storage.transfer import PART_BYTES

CONDITIONS = ("If-Match", "If-None-Match")


def has_condition(request):
    return any(name in request.headers for name in CONDITIONS)


def refusing_quotes(request):
    return error(412, "PreconditionFailed") if '"' in request.headers.get("If-Match", "") else None


def requiring_quotes(request):
    return None if '"' in request.headers.get("If-Match", '"') else error(400, "InvalidArgument")


def ignoring_conditions(request):
    for name in CONDITIONS:
        del request.headers[name]
    sign_again(request)


def not_implementing_conditions(request):
    return error(501, "NotImplemented") if has_condition(request) else None


def ignoring_conditions_on_multipart(request):
    if request.method == "POST":
        ignoring_conditions(request)


@pytest.fixture
def behind(minio, bucket):
    """Returns the sections of a job whose requests pass through a function, and the proxy that calls it."""
    with ExitStack() as stack:

        def behind(intercept, **storage):
            proxy = stack.enter_context(HttpProxy(minio, intercept))
            return {"output": {"uri": f"s3://{bucket}/out"}, "storage": {"endpoint": proxy.endpoint, **storage}}, proxy

        yield behind


@pytest.fixture
def large(tmp_path):
    (tmp_path / "large").write_bytes(bytes(PART_BYTES + 1))
    return tmp_path / "large"


@pytest.mark.parametrize(
    ("dialect", "notice"),
    [
        (refusing_quotes, None),
        (requiring_quotes, None),
        (ignoring_conditions, "has no conditional writes"),
        (not_implementing_conditions, "has no conditional writes"),
        (ignoring_conditions_on_multipart, "has no conditional multipart uploads"),
    ],
)
def test_each_dialect_is_probed_once_and_either_works_or_is_named(dialect, notice, behind, large):
    sections, proxy = behind(dialect)
    store = store_at(sections)
    assert [store.swap("lock", content, None) for content in (b"a", b"b")] == [True, False]
    version = store.read("lock").version
    assert [store.swap("lock", content, version) for content in (b"c", b"d")] == [True, False]
    assert store.read("lock").content == b"c"
    assert [store_at(sections).upload(large, key) for key in ("new", "lock")] == [True, False]

    assert [notice in text for text in store.notices()] == ([True] if notice else [])
    assert any(has_condition(r) for r in proxy.requests if "/lock" in r.path) == (notice != "has no conditional writes")
    assert len({r.path.partition("?")[0] for r in proxy.requests if ".write-test" in r.path}) == 1
    assert store.sizes("") == {"lock": 1, "new": PART_BYTES + 1}
    begun = [r for r in proxy.requests if r.path.endswith("?uploads")]
    ended = [r for r in proxy.requests if "?uploadId" in r.path and r.method != "PUT" and r.status < 300]
    assert len(ended) == len(begun)


def test_an_outage_during_the_probe_is_not_taken_for_a_dialect(behind, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    sections, proxy = behind(lambda request: error(500, "InternalError") if has_condition(request) else None)
    with pytest.raises(JobError, match="500"):
        store_at(sections).notices()
    proxy.intercept = lambda _: None
    assert store_at(sections).notices() == []


def test_a_job_on_a_store_without_conditions_stages_with_a_notice(behind, tiny_model, tiny_data, tmp_path):
    sections, _ = behind(not_implementing_conditions)
    work = gang.staged(tmp_path, tiny_model, tiny_data, **sections)
    assert any("has no conditional writes" in notice for notice in work.report().notices)


@pytest.mark.parametrize("kind", ["minio", "seaweedfs", "ceph"])
def test_the_real_servers_have_conditional_writes(kind, request):
    notices = store_at(new_output(request, kind)).notices()
    assert [notice for notice in notices if kind != "ceph" or "multipart" not in notice] == []


def test_versioning_is_named(minio, s3, bucket):
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    store = store_at({"output": {"uri": f"s3://{bucket}"}, "storage": {"endpoint": minio}})
    (notice,) = store.notices()
    assert "pruning frees no space" in notice
    for _ in range(2):  # The second time, over a delete marker.
        assert store.swap("lock", b"", None)
        store.delete("lock")


def requiring_md5(request):
    """As AWS does in a bucket with a default retention."""
    md5 = base64.b64encode(hashlib.md5(request.body).digest()).decode()
    if request.method == "PUT" and request.headers["Content-MD5"] != md5:
        message = "Content-MD5 OR x-amz-checksum- HTTP header is required for Put Object requests with Object Lock"
        return error(400, "InvalidRequest", message)
    return None


@pytest.mark.parametrize("dialect", [requiring_md5, lambda _: None], ids=["AWS", "MinIO"])
def test_object_lock_works_and_is_named(dialect, behind, s3, bucket, large):
    s3.delete_bucket(Bucket=bucket)
    s3.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
    s3.put_object_lock_configuration(
        Bucket=bucket, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    store = store_at(behind(dialect)[0])
    store.write("small", b"a")
    assert store.upload(large, "large")
    store.delete("small")
    assert store.sizes("") == {"large": PART_BYTES + 1}
    (notice,) = store.notices()
    assert "has Object Lock" in notice


def requiring_encryption(request):
    """As a bucket policy does. MinIO has no KMS here, so the headers go no further."""
    names = ("x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id")
    creates = request.path.endswith("?uploads") or (request.method == "PUT" and "partNumber" not in request.path)
    if [request.headers[name] for name in names] != (["aws:kms", "my-key"] if creates else [None, None]):
        return error(403, "AccessDenied")
    for name in names:
        del request.headers[name]
    return sign_again(request)


def test_a_required_encryption_header_is_named_and_can_be_sent(behind, large):
    with pytest.raises(JobError, match=r"set storage\.serverSideEncryption"):
        store_at(behind(requiring_encryption)[0]).write("small", b"a")
    store = store_at(behind(requiring_encryption, serverSideEncryption="aws:kms", kmsKeyId="my-key")[0])
    store.write("small", b"a")
    assert store.upload(large, "large")
    assert store.sizes("") == {"small": 1, "large": PART_BYTES + 1}
