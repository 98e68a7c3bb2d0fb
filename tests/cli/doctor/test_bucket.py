"""The checks of a job's output, against MinIO and a directory."""

import os

import pytest

from tests.kit.api_server import ApiServer
from tests.kit.cluster_objects import problems, secret
from tests.kit.http_proxy import HttpProxy
from tests.kit.manifests import spec_of
from tests.kit.servers import sign_again
from tests.kit.stores import new_output
from tunelet import Client
from tunelet_cli.doctor import bucket as bucket_checks
from tunelet_cli.doctor.finding import Level


def check_output(uri, endpoint=None, cluster=None, **storage):
    return list(bucket_checks.findings(spec_of(output={"uri": uri}, storage=storage), cluster, endpoint))


def keys_in(s3, bucket):
    return [item["Key"] for item in s3.list_objects_v2(Bucket=bucket).get("Contents", ())]


def test_a_good_bucket_passes_and_loses_nothing_but_the_probes(minio, s3, bucket):
    others = ["out/.write-test-0", "out/claim.json"]
    for key in others:
        s3.put_object(Bucket=bucket, Key=key, Body=b"kept")
    findings = check_output(f"s3://{bucket}/out", minio)
    assert [finding.subject for finding in findings] == ["bucket", "conditional writes"]
    assert problems(findings) == []
    assert keys_in(s3, bucket) == others


def test_a_container_in_azure_is_checked_with_the_key_of_the_jobs_secret(request, azure, monkeypatch, tmp_path):
    uri = new_output(request, "azure")["output"]["uri"]
    keys = {name: os.environ[name] for name in ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY")}
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "b3duLWtleQ==")
    with ApiServer(tmp_path) as server:
        server.answers["secrets/keys"] = secret(**keys)
        cluster = Client(kubeconfig=server.kubeconfig())
        findings = check_output(uri, cluster=cluster, endpoint=azure, secretName="keys")
    assert problems(findings) == []
    assert findings[0].message.endswith("with the keys of the Secret keys")


def test_a_missing_bucket_is_an_error_with_its_fix(minio):
    (finding,) = check_output("s3://absent/out", minio)
    assert finding.level is Level.ERROR
    assert finding.fix.startswith("Create the bucket")


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_an_object_store_that_ignores_a_condition_is_named(header, minio, s3, bucket):
    def ignore(request):
        del request.headers[header]
        sign_again(request)

    with HttpProxy(minio, ignore) as proxy:
        _, finding = check_output(f"s3://{bucket}/out", proxy.endpoint)
    assert finding.level is Level.WARNING
    assert "has no conditional writes" in finding.message
    assert keys_in(s3, bucket) == []


def test_the_users_login_goes_to_the_jobs_endpoint_only_when_it_is_repeated(minio):
    (finding,) = bucket_checks.findings(spec_of(storage={"endpoint": minio}), None, None)
    assert finding.level is Level.WARNING
    assert finding.fix == f"To agree, give --endpoint {minio}"


def test_a_directory_is_checked_without_being_made(tmp_path):
    (writable,) = check_output(str(tmp_path / "new/out"))
    assert writable.level is Level.OK
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    (blocked,) = check_output(str(tmp_path / "file/out"))
    assert blocked.level is Level.ERROR


def test_an_output_on_a_pvc_is_reported_as_unchecked():
    (finding,) = check_output("pvc://models/out", cluster=Client())
    assert finding.level is Level.WARNING
    assert "kubectl get pvc models" in finding.fix
