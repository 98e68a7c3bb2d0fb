"""Ranged reads from a mock Hub, which redirects to a CDN as the real one does."""

import json
import re

import pytest
from huggingface_hub import constants, hf_api

from tests.kit.http_proxy import Server
from tunelet_api.reasons import JobError, Reason
from tunelet_sidecar.storage import hub

CONTENT = bytes(range(256))
COMMIT = "c" * 40


@pytest.fixture
def servers(monkeypatch):
    """The Hub and its CDN. The latter accepts only its current `signature`, and first answers with its `faults`."""

    def answer_as_cdn(request):
        if cdn.faults:
            return cdn.faults.pop(), {}, b""
        if not request.path.endswith(cdn.signature):
            return 403, {}, b""
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        return 206, {}, CONTENT[first : last + 1]

    def answer_as_hub(request):
        if request.headers["Authorization"] != "Bearer hunter2":
            return 401, {}, b""
        if "/tree/" in request.path:
            entries = [{"type": "file", "path": "model.safetensors", "size": len(CONTENT), "oid": "1"}]
            return 200, {}, json.dumps([*entries, {"type": "directory", "path": "onnx", "oid": "2"}]).encode()
        assert request.path == f"/me/model/resolve/{COMMIT}/model.safetensors"
        return 302, {"Location": f"{cdn.endpoint}/blob?{cdn.signature}"}, b""

    with Server(answer_as_cdn) as cdn, Server(answer_as_hub) as site:
        cdn.signature = "first"
        cdn.faults = []
        monkeypatch.setattr(hf_api.api, "endpoint", site.endpoint)
        template = site.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hunter2")
        yield site, cdn


def test_the_signed_url_is_reused_until_it_expires_and_never_gets_the_token(servers):
    site, cdn = servers
    (file,) = hub.files("me/model", COMMIT, Reason.MODEL_NOT_FOUND).values()
    assert file.read(0, 3) == CONTENT[:3]
    cdn.faults.append(503)
    assert file.read(250, 99) == CONTENT[250:]
    assert len(site.requests) == 2
    cdn.signature = "second"
    assert file.read(7, 1) == CONTENT[7:8]
    assert len(site.requests) == 3
    assert not any(request.headers["Authorization"] for request in cdn.requests)


@pytest.mark.usefixtures("servers")
def test_a_wrong_token_is_named(monkeypatch):
    (file,) = hub.files("me/model", COMMIT, Reason.MODEL_NOT_FOUND).values()
    monkeypatch.setenv("HF_TOKEN", "wrong")
    for attempt in (lambda: file.read(0, 1), lambda: hub.files("me/model", COMMIT, Reason.MODEL_NOT_FOUND)):
        with pytest.raises(JobError, match=r"model\.tokenSecret") as failure:
            attempt()
        assert failure.value.reason == "ModelNotFound"
