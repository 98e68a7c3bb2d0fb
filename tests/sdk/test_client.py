"""Waiting and logs, through faults that a test cannot cause on a cluster. tests/cluster/test_python.py has the rest."""

import copy
import io
from itertools import chain, repeat

import pytest

from tests.kit.api_server import ApiServer, Refusal
from tests.kit.fake_cluster import FakeCluster, ended, pod
from tunelet import Client, ForbiddenError, NotFoundError
from tunelet_api.report import Artifact, Progress, Report
from tunelet_operator.resources.saved_log import config_map

DONE = Report(progress=Progress.at(9, 9, 0.5), artifact=Artifact(uri="s3://bucket/[red]/final", digest="sha256:0"))


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("tunelet.client._POLL_SECONDS", 0.05)
    with ApiServer(tmp_path) as server:
        yield server


@pytest.fixture
def client(server):
    return Client(kubeconfig=server.kubeconfig())


def in_turn(*answers):
    """Returns an answer that gives these one after another, and then keeps giving the last."""
    remaining = chain(answers, repeat(answers[-1]))
    return lambda request: next(remaining)


def training_and_succeeded():
    cluster = FakeCluster()
    cluster.step(pod(0), pod(1), report=Report(progress=Progress.at(3, 9, 1.5)))
    training = copy.deepcopy(cluster.owner)
    cluster.step(pod(0, ended(2, code=0, report=DONE)), pod(1))
    return training, cluster.owner


def pods(trainer=None):
    started = pod(0, trainer, initContainerStatuses=[])
    started["metadata"]["namespace"] = "ml"
    started["status"]["containerStatuses"][0]["containerID"] = "id"
    return {"items": [started]}


def test_waiting_outlasts_an_outage_and_prints_each_change_once(server, client, capsys):
    training, succeeded = training_and_succeeded()
    server.answers["finetunejobs"] = in_turn(training, Refusal(503, "down"), training, succeeded)
    assert client.wait("test").status.phase == "Succeeded"
    assert capsys.readouterr().err.splitlines() == [
        "test Training: step 3 of 9, loss 1.5",
        "test Succeeded: The result is in s3://bucket/[red]/final.",
    ]


def test_the_end_of_a_job_before_its_last_edit_does_not_count(server, client):
    _, succeeded = training_and_succeeded()
    edited = succeeded | {"metadata": succeeded["metadata"] | {"generation": 2}}
    server.answers["finetunejobs"] = edited
    with pytest.raises(TimeoutError):
        client.wait("test", timeout=0.1, quiet=True)


def test_a_terminal_gets_a_bar_and_the_message_stays_text(server, client, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    server.answers["finetunejobs"] = in_turn(*training_and_succeeded())
    client.wait("test")
    assert "step 3 of 9" in terminal.getvalue()
    assert "━" * 20 in terminal.getvalue()
    assert "[red]" in terminal.getvalue()


def test_a_cluster_without_the_crd_says_so(server, client):
    server.answers["finetunejobs"] = Refusal(404, "the server could not find the requested resource")
    with pytest.raises(NotFoundError, match="chart is not installed"):
        client.get("test")


def test_a_followed_log_that_breaks_off_resumes_without_repeating_a_line(server, client):
    training, succeeded = training_and_succeeded()
    server.answers["finetunejobs"] = in_turn(training, training, training, succeeded)
    server.answers["ml/pods"] = in_turn(pods(), Refusal(503, "down"), pods(ended(2, code=0)))
    server.answers["pods/pod-0/log"] = in_turn(b"1 first\n2 second\n", b"2 second\n3 third\n")
    assert list(client.follow_logs("test")) == ["first", "second", "third"]
    assert "sinceTime=2" in [request.path for request in server.requests if "/log" in request.path][-1]


def test_following_without_the_permission_fails(server, client):
    server.answers["finetunejobs"], _ = training_and_succeeded()
    server.answers |= {"ml/pods": pods(), "pods/pod-0/log": Refusal(403, "forbidden")}
    with pytest.raises(ForbiddenError):
        list(client.follow_logs("test"))


def test_a_suspended_job_has_the_log_of_its_last_suspension_in_time_order(server, client):
    cluster = FakeCluster(run={"suspend": True})
    cluster.owner["status"]["restarts"] = 2
    earlier = config_map(cluster.owner, pod(0), {"trainer": "1 old\n"})
    last = config_map(cluster.owner, pod(0, attempt=1), {"sidecar": "3 stored\n", "trainer": "2 step\n"})
    server.answers |= {"finetunejobs": cluster.owner, "pods": {"items": []}, "configmaps": {"items": [last, earlier]}}
    assert client.logs("test") == "step\nstored\n"
    assert next(client.follow_logs("test")) == "step"
