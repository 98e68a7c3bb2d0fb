"""The client reaches the cluster that kubectl would, as the same user."""

import base64
import json
import os
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from tests.kit.api_server import ApiServer, Refusal
from tunelet import Client, UnreachableError, UserError

PLUGIN = """
import json, pathlib, sys
calls = pathlib.Path(sys.argv[0]).with_name("calls")
calls.write_text(calls.read_text() + "x" if calls.exists() else "x")
status = json.loads(sys.argv[1])
if not status:
    sys.exit("your session has expired")
if "token" in status:
    status["token"] += str(len(calls.read_text()))
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}))
"""


@pytest.fixture
def server(tmp_path):
    with ApiServer(tmp_path) as server:
        server.answers["finetunejobs"] = {"items": []}
        yield server


def with_plugin(server, **status):
    """Returns a client whose exec plugin, named relative to the kubeconfig, prints that status."""
    (server.folder / "plugin").write_text(f"#!{sys.executable} -S{PLUGIN}")
    (server.folder / "plugin").chmod(0o755)
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin", "args": [json.dumps(status)]}
    return Client(kubeconfig=server.kubeconfig({"exec": plugin}))


def tokens(server):
    return [request.headers["Authorization"] for request in server.requests]


def test_of_several_files_the_first_wins_as_for_kubectl(server, tmp_path, monkeypatch, program):
    def context(name, namespace):
        return {"name": name, "context": {"cluster": "test", "user": "test", "namespace": namespace}}

    (tmp_path / "empty").touch()
    (tmp_path / "first").write_text(json.dumps({"current-context": "mine", "contexts": [context("mine", "first")]}))
    server.config["contexts"].append(context("mine", "last"))
    files = [tmp_path / "absent", tmp_path / "empty", tmp_path / "first", server.kubeconfig()]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, files)))
    view = [program("kubectl"), "config", "view", "--minify", "--output=jsonpath={..namespace}"]
    assert Client().api.namespace == subprocess.check_output(view, text=True) == "first"
    assert Client(context="test").api.namespace == "ml"
    server.requests.clear()
    assert Client("team").list() == []
    assert "/namespaces/team/finetunejobs" in server.requests[0].path
    assert tokens(server) == ["Bearer static"]


def test_a_faulty_kubeconfig_is_named_and_not_quoted(server, tmp_path):
    with pytest.raises(UserError, match='context "other" does not exist'):
        Client(context="other", kubeconfig=server.kubeconfig()).list()
    with pytest.raises(UserError, match="absent: No such file"):
        Client(kubeconfig=tmp_path / "absent").list()
    (tmp_path / "broken").write_text("users: [{token: hunter2")
    with pytest.raises(UserError, match=r"broken is not a valid kubeconfig$"):
        Client(kubeconfig=tmp_path / "broken").list()


def test_a_server_of_another_authority_gets_no_request(server):
    del server.config["clusters"][0]["cluster"]["certificate-authority"]
    with pytest.raises(UnreachableError, match="certificate verify failed"):
        Client(kubeconfig=server.kubeconfig()).list()
    assert server.requests == []


def test_an_exec_plugin_runs_once_and_again_when_its_token_is_refused(server):
    client = with_plugin(server, token="t")
    client.list()
    server.answers["finetunejobs"] = lambda request: (
        Refusal(401, "Unauthorized") if request.headers["Authorization"] == "Bearer t1" else {"items": []}
    )
    assert client.list() == []
    assert tokens(server) == ["Bearer t1", "Bearer t1", "Bearer t2"]


def test_an_exec_plugin_runs_again_when_its_token_has_expired(server):
    client = with_plugin(server, token="t", expirationTimestamp="2001-01-01T00:00:00Z")
    client.list()
    client.list()
    assert tokens(server) == ["Bearer t1", "Bearer t2"]


def test_an_exec_plugin_may_give_a_certificate(server):
    certificate, key = ((server.folder / f"pki/apiserver.{kind}").read_text() for kind in ("crt", "key"))
    with_plugin(server, clientCertificateData=certificate, clientKeyData=key).list()
    assert server.requests[0].certificate["subject"] == ((("commonName", "apiserver"),),)


def test_an_exec_plugin_that_fails_says_why_and_no_anonymous_request_follows(server):
    with pytest.raises(UnreachableError, match="your session has expired"):
        with_plugin(server).list()
    (server.folder / "plugin").unlink()
    with pytest.raises(UserError, match="plugin cannot be run"):
        Client(kubeconfig=server.folder / "kubeconfig").list()
    assert server.requests == []


def test_a_user_that_impersonates_does_so(server):
    Client(kubeconfig=server.kubeconfig({"token": "t", "as": "ada", "as-groups": ["nlp", "vision"]})).list()
    assert server.requests[0].headers["Impersonate-User"] == "ada"
    assert server.requests[0].headers.get_all("Impersonate-Group") == ["nlp", "vision"]


def test_an_oidc_token_is_refreshed_only_at_a_verified_issuer_and_is_saved(server):
    def token(expiry):
        claims = base64.urlsafe_b64encode(json.dumps({"exp": expiry}).encode()).decode().rstrip("=")
        return f"e30.{claims}.signature"

    fresh = token(2**33)
    server.answers["openid-configuration"] = {"token_endpoint": f"{server.url}/token"}
    server.answers["/token"] = {"access_token": "a", "id_token": fresh, "refresh_token": "second"}
    settings = {"client-id": "c", "client-secret": "s", "id-token": token(1), "refresh-token": "first"}
    settings["idp-issuer-url"] = server.url
    user = {"auth-provider": {"name": "oidc", "config": settings}}
    with pytest.raises(UnreachableError, match="certificate verify failed"):
        Client(kubeconfig=server.kubeconfig(user)).list()
    assert server.requests == []

    settings["idp-certificate-authority"] = str(server.folder / "pki/ca.crt")
    Client(kubeconfig=server.kubeconfig(user)).list()
    assert tokens(server)[-1] == f"Bearer {fresh}"
    saved = YAML(typ="safe").load(server.folder / "kubeconfig")["users"][0]["user"]["auth-provider"]["config"]
    assert saved == settings | {"id-token": fresh, "refresh-token": "second"}
