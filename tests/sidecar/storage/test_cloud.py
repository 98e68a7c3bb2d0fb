"""What is particular to Google Cloud Storage and Azure: credentials, and large files that are copied into place."""

import base64
import json
import os
from urllib.parse import parse_qs

import pytest

from tests.kit import servers
from tests.kit.http_proxy import HttpProxy, Server, error
from tests.kit.stores import new_output, store_at
from tunelet_api.reasons import JobError
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.storage import cloud
from tunelet_sidecar.storage.transfer import PART_BYTES

pytestmark = pytest.mark.usefixtures("fresh_clients")


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setattr(cloud, "_RETRY_SECONDS", 0.0)


def failure_of(action):
    with pytest.raises(JobError) as failure:
        action()
    assert "hunter2" not in failure.value.message
    return failure.value


@pytest.mark.parametrize(
    ("kind", "variable", "value"),
    [
        ("azure", "AZURE_STORAGE_ACCOUNT_KEY", "hunter2A"),
        ("azure", "AZURE_STORAGE_ACCOUNT_KEY", "hunter2 is not base64"),
        ("gcs", "GOOGLE_BEARER_TOKEN", "hunter2"),
        ("gcs", "GOOGLE_SERVICE_ACCOUNT_KEY", '{"private_key": "hunter2"'),
    ],
)
def test_bad_credentials_are_named_and_never_quoted_and_good_ones_are_then_read(kind, variable, value, request):
    store = store_at(new_output(request, kind))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(variable, value)
        assert failure_of(lambda: store.write("a", b"")).reason == "StorageAccessDenied"
    store.write("a", b"")


def token_server(tokens):
    """Answers each request for a token with the next of `tokens`, where None is an outage."""

    def answer(request):
        request.form = parse_qs(request.body.decode())
        token = tokens.pop(0) if len(tokens) > 1 else tokens[0]
        if token is None:
            return 503, {}, b"hunter2"
        return 200, {}, json.dumps({"access_token": token, "expires_in": 3600}).encode()

    return Server(answer)


def test_the_key_of_a_google_service_account_signs_its_own_token(gcs, monkeypatch, tmp_path):
    servers.tls_context(tmp_path)  # For its private key.
    account = {"client_email": "job@example.com", "private_key_id": "1"}
    account["private_key"] = (tmp_path / "private.key").read_text()
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN")
    with Server(lambda _: (200, {"ETag": '"1"'}, b"")) as server:
        store_at({"output": {"uri": "gs://models"}, "storage": {"endpoint": server.endpoint}}).write("a", b"")
    _, claims, _ = server.requests[0].headers["Authorization"].split(".")
    assert json.loads(base64.urlsafe_b64decode(claims + "=="))["iss"] == "job@example.com"


def test_azure_workload_identity_exchanges_the_pods_token(monkeypatch, tmp_path):
    (tmp_path / "token").write_text("the pod's token")
    created = 201, {"ETag": '"1"'}, b""
    with token_server([None, "entra-token"]) as entra, Server(lambda _: created) as blobs:
        for name, value in {
            "AZURE_MSI_ENDPOINT": entra.endpoint,  # Instead of the metadata server, should a client look for one.
            # These four are what the webhook sets.
            "AZURE_AUTHORITY_HOST": entra.endpoint,
            "AZURE_CLIENT_ID": "client",
            "AZURE_TENANT_ID": "tenant",
            "AZURE_FEDERATED_TOKEN_FILE": str(tmp_path / "token"),
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
        monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
        sections = {"output": {"uri": "az://models"}, "storage": {"endpoint": blobs.endpoint}}
        assert "storage.azureAccount" in failure_of(lambda: store_at(sections).write("a", b"")).message
        sections["storage"]["azureAccount"] = "mine"
        assert failure_of(lambda: store_at(sections).write("a", b"")).reason == "CredentialsUnavailable"
        store_at(sections).write("a", b"")
    assert entra.requests[-1].form["client_assertion"] == ["the pod's token"]
    assert blobs.requests[-1].headers["Authorization"] == "Bearer entra-token"


@pytest.mark.parametrize("scheme", ["gs", "az"])
@pytest.mark.parametrize(
    ("status", "code", "reason"),
    [
        (400, "InvalidArgument", "StorageRefused"),
        (409, "BlobImmutableDueToPolicy", "StorageRefused"),
        (403, "RetentionPolicyNotMet", "StorageRefused"),
        (501, "NotImplemented", "StorageRefused"),
        (403, "QuotaExceeded", "StorageFull"),
        (429, "SlowDown", "StorageUnavailable"),
        (503, "ServerBusy", "StorageUnavailable"),
    ],
)
def test_a_response_has_the_reason_that_it_has_on_s3(scheme, status, code, reason, gcs):
    with Server(lambda _: error(status, code, f"Not for {os.environ['GOOGLE_BEARER_TOKEN']}")) as server:
        store = store_at({"output": {"uri": f"{scheme}://bucket"}, "storage": {"endpoint": server.endpoint}})
        failure = failure_of(lambda: store.swap("a", b"", None))
    assert failure.reason == reason
    assert f"{status} {code}" in failure.message
    assert str(failure).endswith("Not for ***") == (reason != "StorageUnavailable")


def test_a_private_ca_is_trusted_only_when_it_is_named(tmp_path, gcs):
    context = servers.tls_context(tmp_path)
    with Server(lambda _: (201, {"ETag": '"1"'}, b""), context) as server:
        sections = {"output": {"uri": "az://models"}, "storage": {"endpoint": server.endpoint}}
        assert failure_of(lambda: store_at(sections).write("a", b"")).reason == "StorageUntrusted"
        sections["storage"]["caBundle"] = (tmp_path / "public.crt").read_text()
        store_at(sections).write("a", b"")


@pytest.mark.parametrize("kind", ["azure", "gcs"])
def test_temporary_files_that_a_killed_pod_left_are_deleted_and_no_others(kind, request):
    store = store_at(new_output(request, kind))
    others = {".tunelet-notes-1.part", "notes/.tunelet-final-1.part", "final/model"}
    for key in (".tunelet-checkpoints-1.part", ".tunelet-final-2.part", *others):
        store.write(key, b"x")
    Output(store).abort_uploads()
    assert store.sizes("").keys() == others


def test_a_copy_that_azure_makes_in_the_background_is_awaited(request, tmp_path):
    sections = new_output(request, "azure")
    pending = [(200, {"Content-Length": 0, "ETag": '"0"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}, b"")] * 2
    (tmp_path / "large").write_bytes(bytes(PART_BYTES + 1))
    with HttpProxy(
        sections["storage"]["endpoint"], lambda r: r.method == "HEAD" and pending and pending.pop()
    ) as proxy:
        assert store_at(sections | {"storage": {"endpoint": proxy.endpoint}}).upload(tmp_path / "large", "large")
    assert [request.method for request in proxy.requests[-4:-1]] == ["HEAD"] * 3  # The source is deleted last.


def test_the_placeholders_of_folders_are_not_files(request, gcs):
    sections = new_output(request, "gcs")
    store = store_at(sections)
    for key in ("data/a.csv", "data/empty.csv"):
        store.write(key, b"")
    bucket = gcs.buckets[sections["output"]["uri"].split("/")[2]]
    bucket["run1/"] = bucket["run1/data/"] = bucket["run1/data/a.csv"]
    assert store.sizes("") == {"data/a.csv": 0, "data/empty.csv": 0}


@pytest.mark.parametrize("kind", ["azure", "gcs"])
def test_conditional_writes_are_probed_and_leave_nothing(kind, request):
    store = store_at(new_output(request, kind))
    assert store.notices() == []
    assert store.sizes("") == {}


def test_a_server_that_ignores_conditions_is_named(request, gcs):
    def ignore(request):
        del request.headers["x-goog-if-generation-match"]

    with HttpProxy(gcs.endpoint, ignore) as proxy:
        (notice,) = store_at(new_output(request, "gcs") | {"storage": {"endpoint": proxy.endpoint}}).notices()
    assert "has no conditional writes" in notice
