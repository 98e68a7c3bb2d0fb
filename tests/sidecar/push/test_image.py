"""Pushes to a real registry. What oras and umoci get back is compared with the stored folder."""

import json
import os
import stat
import tracemalloc
import uuid

import pytest

from tests.kit import installs
from tests.kit.http_proxy import HttpProxy, Server
from tests.kit.registry import READER, WRITER, docker_config, files_in, run_tool, serve
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Publish, Storage
from tunelet_sidecar.push import layers
from tunelet_sidecar.push.docker_config import Login, find_login
from tunelet_sidecar.push.image import ImageTarget
from tunelet_sidecar.push.registry import Reference


@pytest.fixture(scope="module")
def basic(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("basic")) as registry:
        yield registry


@pytest.fixture(scope="module")
def bearer(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("bearer"), with_tokens=True) as registry:
        yield registry


@pytest.fixture(params=["basic", "bearer"])
def registry(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def target(tmp_path):
    """A function that returns a new repository of a registry, as a target and as its URI."""

    def open_target(registry, user=WRITER, password=None, host=None, config=None, trusted=True, **fields):
        host = host or registry.host
        secret = tmp_path / f"secret-{uuid.uuid4().hex}"
        secret.write_text(config or docker_config(host, user, password or registry.password))
        uri = f"oci://{host}/team/{uuid.uuid4().hex}:v1"
        publish = Publish.model_validate({"uri": uri, "plainHttp": not registry.tokens} | fields)
        storage = {"caBundle": str(registry.folder / "public.crt")} if registry.tokens and trusted else {}
        return ImageTarget(publish, secret, Storage.model_validate(storage)), uri

    return open_target


def held():
    """The guard of a pod that holds the output lock."""


def refusal(action, *arguments):
    with pytest.raises(JobError) as raised:
        action(*arguments)
    return raised.value


@pytest.mark.parametrize("architecture", ["amd64", "arm64"])
def test_the_image_unpacks_to_the_same_bytes_under_models(registry, target, stored, tmp_path, architecture):
    image, uri = target(registry)
    assert image.check() == []
    digest = image.push(stored(), held)

    root = registry.unpack(f"{uri.removesuffix(':v1')}@{digest}", tmp_path / "pulled", architecture)
    assert list(root.iterdir()) == [root / "models"]
    assert files_in(root / "models") == files_in(tmp_path / "out/final")
    assert {stat.S_IMODE(path.stat().st_mode) for path in root.rglob("*")} == {0o644, 0o755}


def test_the_predictions_are_left_out_and_the_rest_is_a_complete_folder(basic, target, stored, tmp_path):
    image, uri = target(basic)
    image.push(stored(changes={"predictions.jsonl": b"the user's rows"}), held)
    models = basic.unpack(uri, tmp_path / "pulled") / "models"
    assert files_in(models).keys() == files_in(tmp_path / "out/final").keys() - {"predictions.jsonl"}
    listed = json.loads((models / "manifest.json").read_text())["files"]
    assert listed.keys() == files_in(models).keys() - {"manifest.json"}


def test_a_folder_always_gives_the_same_digest_and_is_sent_once(basic, bearer, target, stored):
    image, uri = target(basic)
    folder = stored()
    digest = image.push(folder, held)
    assert basic.oras("resolve", "--plain-http", uri.removeprefix("oci://")) == digest
    writes = basic.writes()
    assert image.push(folder, held) == digest
    assert basic.writes() == writes
    assert target(bearer)[0].push(stored("merged"), held) == digest


def test_an_interrupted_push_tags_nothing_and_its_retry_sends_only_the_rest(basic, target, stored, tmp_path):
    def uploads():
        return [request for request in proxy.requests if request.method == "PUT" and request.status == 201]

    def fail_after_one_upload(_request):
        return (503, {}, b"") if uploads() else None

    folder = stored()
    with HttpProxy(f"http://{basic.host}", fail_after_one_upload) as proxy:
        image, uri = target(basic, host=proxy.endpoint.removeprefix("http://"))
        assert refusal(image.push, folder, held).reason == Reason.PUBLISH_UNAVAILABLE
        assert ["/blobs/" in request.path for request in uploads()] == [True]
        proxy.intercept = lambda _request: None
        image.push(folder, held)
    sizes = [int(request.headers["Content-Length"]) for request in uploads()]
    assert [size for size in sizes if size > 2**20] == sizes[:1]
    root = basic.unpack(f"{basic.host}/{uri.split('/', 3)[3]}", tmp_path / "pulled")
    assert files_in(root / "models") == files_in(tmp_path / "out/final")


def test_a_replaced_pod_does_not_move_the_tag(basic, target, stored):
    def lost():
        raise JobError(Reason.OUTPUT_TAKEN_OVER, "taken")

    image, uri = target(basic)
    assert refusal(image.push, stored(), lost).reason == Reason.OUTPUT_TAKEN_OVER
    repository = uri.split("/")[-1].removesuffix(":v1")
    assert any(f"{repository}/manifests/sha256:" in line for line in basic.writes())
    assert not any(f"{repository}/manifests/v1" in line for line in basic.writes())


def test_a_file_that_has_changed_in_the_output_is_not_pushed(basic, target, stored, tmp_path):
    folder = stored()
    path = tmp_path / "out/final/model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        file.write(b"changed")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    writes = basic.writes()
    assert "final/model.safetensors" in str(refusal(target(basic)[0].push, folder, held))
    assert basic.writes() == writes


def test_a_large_file_is_never_in_memory_whole(basic, target, stored, monkeypatch):
    size = 96 * 2**20
    folder = stored(changes={"model.safetensors": bytes(size)})
    monkeypatch.setattr("tunelet_sidecar.storage.remote.PART_BYTES", 2**20)
    image, _ = target(basic)
    tracemalloc.start()
    try:
        image.push(folder, held)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 4


def test_the_model_is_put_on_a_base_image(basic, target, stored, tmp_path):
    umoci = installs.registry_tools() / "umoci"
    base = f"{tmp_path}/base:1"
    (tmp_path / "sh").write_text("a shell")
    run_tool(umoci, "init", f"--layout={tmp_path}/base")
    run_tool(umoci, "new", f"--image={base}")
    run_tool(umoci, "insert", "--rootless", f"--image={base}", tmp_path / "sh", "/bin/sh")
    run_tool(umoci, "config", f"--image={base}", "--architecture=amd64", "--os=linux", "--config.env=PATH=/bin")
    basic.oras("copy", "--from-oci-layout", "--to-plain-http", base, f"{basic.host}/base:1")
    missing, _ = target(basic, baseImage=f"{basic.host}/base:3")
    assert "base:3 does not exist" in str(refusal(missing.check))

    image, uri = target(basic, baseImage=f"{basic.host}/base:1")
    digest = image.push(stored(), held)
    root = basic.unpack(uri, tmp_path / "pulled")
    assert (root / "bin/sh").read_text() == "a shell"
    assert files_in(root / "models") == files_in(tmp_path / "out/final")
    assert "PATH=/bin" in json.loads((root.parent / "config.json").read_text())["process"]["env"]

    index = f"{uri.removeprefix('oci://').removesuffix(':v1')}@{digest}"
    on_an_index, uri = target(basic, baseImage=index)
    on_an_index.push(stored("merged", {"more.txt": b"more"}), held)
    assert {"bin/sh", "models/more.txt"} <= files_in(basic.unpack(uri, tmp_path / "pulled-again")).keys()


def test_a_wrong_password_is_denied_and_not_quoted(registry, target):
    error = refusal(target(registry, password="hunter2")[0].check)
    assert error.reason == Reason.PUBLISH_DENIED
    assert "hunter2" not in error.message


def test_a_login_that_may_only_pull_is_denied(bearer, target):
    assert refusal(target(bearer, READER)[0].check).reason == Reason.PUBLISH_DENIED


def test_a_config_for_another_host_is_not_sent(basic, target):
    error = refusal(target(basic, config=docker_config("other.test", WRITER, basic.password))[0].check)
    assert error.reason == Reason.PUBLISH_DENIED
    assert f"no login for {basic.host}" in str(error)


def test_an_identity_token_is_exchanged_for_a_bearer_token(bearer, target):
    config = json.dumps({"auths": {f"https://{bearer.host}": {"identitytoken": bearer.password}}})
    assert target(bearer, config=config)[0].check() == []
    assert bearer.tokens.requests[-1].method == "POST"


def test_a_login_that_expires_during_an_upload_is_renewed(basic, target, stored):
    expired = []

    def expire_once(request):
        if request.method == "PUT" and not expired:
            expired.append(request)
            return 401, {"WWW-Authenticate": 'Basic realm="test"'}, b""
        return None

    folder = stored()
    with HttpProxy(f"http://{basic.host}", expire_once) as proxy:
        digest = target(basic, host=proxy.endpoint.removeprefix("http://"))[0].push(folder, held)
    assert expired
    assert digest == target(basic)[0].push(folder, held)


def test_an_upload_to_another_host_gets_no_credentials(basic, target, stored):
    with Server(lambda _request: (500, {}, b"")) as elsewhere:

        def send_elsewhere(request):
            if request.method == "POST" and request.headers["Authorization"]:
                return 202, {"Location": f"{elsewhere.endpoint}/v2/a/blobs/uploads/1?signature=s3cr3t"}, b""
            return None

        with HttpProxy(f"http://{basic.host}", send_elsewhere) as proxy:
            error = refusal(target(basic, host=proxy.endpoint.removeprefix("http://"))[0].push, stored(), held)
    assert "s3cr3t" not in error.message
    assert [request.headers["Authorization"] for request in elsewhere.requests] == [None]


def test_tls_mistakes_name_their_fix(basic, bearer, target):
    assert "storage.caBundle" in str(refusal(target(bearer, trusted=False)[0].check))
    assert "plainHttp" in str(refusal(target(basic, plainHttp=False)[0].check))


def test_hundreds_of_shards_fit_into_a_runtimes_layers(stored):
    folder = stored()
    folder.files |= {f"model-{number}.safetensors": folder.files["model.safetensors"] for number in range(300)}
    groups = layers.group_files(folder)
    assert len(groups) <= 101
    assert sorted(name for group in groups for name in group) == sorted(folder.files)


def test_docker_hubs_names_and_a_credential_helper_are_understood(tmp_path, monkeypatch):
    reference = Reference.parse("docker.io/busybox:1")
    assert reference == ("registry-1.docker.io", "library/busybox", "1")
    config = tmp_path / "config.json"
    config.write_text(docker_config("https://index.docker.io/v1/", "me", "with:colon"))
    assert find_login(config, reference.host) == Login("me", "with:colon")

    helper = tmp_path / "docker-credential-test"
    helper.write_text("""#!/bin/sh\nread -r host\necho '{"Username": "'$host'", "Secret": "kept"}'\n""")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    config.write_text(json.dumps({"credHelpers": {"r.test": "test"}}))
    assert find_login(config, "r.test") == Login("r.test", "kept")

    config.write_text('{"auths": hunter2')
    assert "hunter2" not in refusal(find_login, config, "r.test").message
