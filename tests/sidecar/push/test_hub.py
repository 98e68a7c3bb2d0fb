"""Pushes to a mock of the Hub, with the real huggingface_hub."""

import io
import logging
import os
import time

import pytest
from huggingface_hub import constants

from tests.kit.hub import MockHub, Repo
from tests.kit.registry import files_in
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Publish
from tunelet_sidecar.push.hub import HubTarget


@pytest.fixture
def hub(monkeypatch):
    with MockHub() as server:
        server.aim_client(monkeypatch.setattr)
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


def target(uri="hf://me/model", secret=None):
    return HubTarget(Publish(uri=uri), secret)


def pushed(folder):
    repository = target()
    repository.check()
    return repository.push(folder, lambda: None)


def test_a_new_repository_is_private_and_gets_the_same_bytes_in_one_commit_once(hub, stored, tmp_path):
    folder = stored()
    commit = pushed(folder)
    repo = hub.repos["me/model"]
    assert repo.private
    assert repo.files == files_in(tmp_path / "out/final") | {".gitattributes": b""}
    assert repo.commits == 2
    assert commit == repo.sha

    writes = hub.writes()
    assert pushed(folder) == commit
    assert hub.writes() == writes


def test_the_same_bytes_arrive_over_xet_which_is_the_default(hub, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    folder = stored()
    hub.intercept = lambda request: (403, {}, b"") if "/v1/xorbs/" in request.path else None
    with pytest.raises(JobError) as refusal:
        pushed(folder)
    assert refusal.value.reason == Reason.PUBLISH_DENIED

    hub.intercept = lambda _request: None
    pushed(folder)
    assert not any("/lfs/" in request.path for request in hub.requests)
    assert hub.repos["me/model"].files == files_in(tmp_path / "out/final") | {".gitattributes": b""}


def test_a_later_push_removes_only_what_an_earlier_one_wrote(hub, stored, tmp_path):
    pushed(stored())
    repo = hub.repos["me/model"]
    repo.files["LICENSE"] = b"the user's"
    hub.requests.clear()
    pushed(stored("merged", {"small.safetensors": None}))
    assert repo.files == files_in(tmp_path / "out/merged") | {".gitattributes": b"", "LICENSE": b"the user's"}
    assert [request.method for request in hub.writes()] == ["POST"], "the weights were there already"


def test_a_file_that_has_changed_in_the_output_is_not_pushed(hub, stored, tmp_path):
    folder = stored()
    path = tmp_path / "out/final/small.safetensors"
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(JobError, match="does not match its checksum"):
        pushed(folder)
    assert hub.writes() == []


def test_a_public_repository_gets_a_notice(hub):
    hub.repos["me/model"] = Repo(private=False)
    (notice,) = target().check()
    assert "is public" in notice


@pytest.mark.parametrize("case", ["wrong token", "read token", "other owner", "empty secret"])
def test_what_could_not_be_pushed_is_denied_beforehand(hub, tmp_path, case):
    hub.repos["me/model"] = Repo(private=True)
    tokens = {"wrong token": "hf_hunter2", "read token": hub.read_token, "other owner": hub.token, "empty secret": ""}
    (tmp_path / "token").write_text(f"{tokens[case]}\n")
    with pytest.raises(JobError) as refusal:
        target("hf://them/model" if case == "other owner" else "hf://me/model", tmp_path / "token").check()
    assert refusal.value.reason == Reason.PUBLISH_DENIED
    assert "hf_" not in refusal.value.message


def test_an_outage_commits_nothing_and_logs_no_signed_url(hub, stored, tmp_path, monkeypatch):
    log = io.StringIO()
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [logging.StreamHandler(log)])
    monkeypatch.setattr(time, "sleep", lambda _seconds: None)  # huggingface_hub's own backoff.
    hub.intercept = lambda request: (503, {}, b"") if request.method == "PUT" else None
    folder = stored()
    with pytest.raises(JobError) as outage:
        pushed(folder)
    assert outage.value.reason == Reason.PUBLISH_UNAVAILABLE
    assert hub.repos["me/model"].commits == 1
    assert "/lfs/" in log.getvalue()
    assert "s3cr3t" not in log.getvalue() + outage.value.message

    hub.intercept = lambda _request: None
    pushed(folder)
    assert files_in(tmp_path / "out/final").items() <= hub.repos["me/model"].files.items()
