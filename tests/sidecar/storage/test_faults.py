"""An object store's permanent errors are distinguished from its outages, and credentials are reloaded."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.kit import gang
from tests.kit.manifests import spec_of
from tests.kit.parts import until
from tests.kit.work import output_lock, save_shard, work_dir
from tunelet_api.reasons import JobError
from tunelet_sidecar.output.folders import encode
from tunelet_sidecar.sidecar import program
from tunelet_sidecar.storage import open_store, s3_client

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")

pytestmark = pytest.mark.usefixtures("fresh_clients")


@pytest.fixture
def serve():
    """Starts a server that answers every request with the status and body that a function returns."""
    servers = []

    def serve(answer):
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_GET(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, body = answer()
                self.send_response(status)
                self.send_header("Content-Length", len(body))
                self.end_headers()
                self.wfile.write(body.encode())

            do_PUT = do_GET  # noqa: N815

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield serve
    for server in servers:
        server.shutdown()


def refusing(status, code):
    message = f"No such header for {os.environ['AWS_ACCESS_KEY_ID']}"
    return lambda: (status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>")


@pytest.mark.parametrize(
    ("status", "code", "reason"),
    [
        (400, "InvalidArgument", "StorageRefused"),
        (501, "NotImplemented", "StorageRefused"),
        (507, "XMinioStorageFull", "StorageFull"),
        (403, "QuotaExceeded", "StorageFull"),
        (400, "RequestTimeout", "StorageUnavailable"),
        (503, "SlowDown", "StorageUnavailable"),
    ],
)
def test_a_permanent_error_quotes_the_response_but_no_credential(status, code, reason, serve, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda _: None)
    store = open_store("s3://bucket", spec_of(storage={"endpoint": serve(refusing(status, code))}).storage)
    with pytest.raises(JobError, match=f"{status} {code}") as failure:
        store.write("a", b"")
    assert failure.value.reason == reason
    assert str(failure.value).endswith("No such header for ***") == (reason != "StorageUnavailable")


def test_a_ranged_read_works_on_a_server_that_ignores_ranges(serve):
    store = open_store("s3://bucket", spec_of(storage={"endpoint": serve(lambda: (200, "0123456789"))}).storage)
    assert store.read_range("file", 3, 4) == b"3456"


def test_the_sidecar_does_not_treat_a_permanent_error_as_an_outage(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(program, "_RETRY_SECONDS", program._RETRY_SECONDS | {"StorageRefused": 0.5})
    work = work_dir(tmp_path / "work", storage={"endpoint": serve(refusing(501, "Nope"))})
    save_shard(work, 5)
    stop = threading.Event()
    threading.Thread(target=program.Sidecar(work, stop).run, daemon=True).start()
    assert until(work.first_failure, "a failure", 30).reason == "StorageRefused"
    stop.set()


def test_keys_that_are_rotated_on_disk_are_reloaded(minio, bucket, tmp_path, monkeypatch):
    valid_keys = [os.environ[name] for name in KEYS]
    work = work_dir(
        tmp_path / "work", output={"uri": f"s3://{bucket}"}, storage={"endpoint": minio}, checkpoint={"export": "final"}
    )
    open_store(f"s3://{bucket}", work.job.spec.storage).write("claim.json", encode(output_lock(work.job.spec)))
    s3_client.forget_credentials()

    def save_keys(*keys):
        lines = [f"{name.lower()} = {key}" for name, key in zip(KEYS, keys, strict=True)]
        (tmp_path / "draft").write_text("\n".join(["[default]", *lines]))
        (tmp_path / "draft").replace(tmp_path / "keys")

    save_keys("revoked", "revoked")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    for name in KEYS:
        monkeypatch.delenv(name)
    save_shard(work, 5)
    stop = threading.Event()
    threading.Thread(target=program.Sidecar(work, stop).run, daemon=True).start()
    assert until(lambda: work.report().storage_trouble, "trouble", 30).reason == "StorageAccessDenied"
    save_keys(*valid_keys)
    assert until(lambda: work.report().checkpoint, "the checkpoint", 30).step == 5
    stop.set()


def test_stage_waits_for_the_credentials_agent(
    serve, minio, bucket, tiny_model, tiny_data, tmp_path, monkeypatch, caplog
):
    keys = {"AccessKeyId": os.environ[KEYS[0]], "SecretAccessKey": os.environ[KEYS[1]]}
    keys |= {"Token": "", "Expiration": "2100-01-01T00:00:00Z"}
    agent = serve(lambda: (200, json.dumps(keys)) if "trying again" in caplog.text else (503, "starting"))
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", agent)
    for name in KEYS:
        monkeypatch.delenv(name)
    work = gang.staged(tmp_path, tiny_model, tiny_data, output={"uri": f"s3://{bucket}"}, storage={"endpoint": minio})
    assert work.staged.data.rows == 23
    assert "gave no credentials" in caplog.text
