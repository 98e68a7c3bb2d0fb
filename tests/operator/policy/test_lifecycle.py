"""Suspension, incomplete gangs, upgrades, and a job's health as Argo CD sees it."""

import lupa.lua51

from tests.kit.fake_cluster import FakeCluster, ended, pod, running, unscheduled
from tests.kit.parts import CHECKOUT
from tunelet_api.report import Artifact, Progress, Report, StoredCheckpoint

STORED = Report(progress=Progress.at(7, 9, 1.5), checkpoint=StoredCheckpoint(step=7, uri="s3://bucket/out/7"))
DONE = Report(artifact=Artifact(uri="s3://bucket/out/final", digest="sha256:0"))


def test_a_job_is_suspended_only_once_its_pods_have_stored_their_step_and_gone():
    cluster = FakeCluster(run={"backoffLimit": 0})
    cluster.step(pod(0), pod(1))
    cluster.edit(run={"backoffLimit": 0, "suspend": True})
    cluster.step(pod(0), pod(1))
    status = cluster.step(pod(0, deleted=3), pod(1, deleted=3))
    assert status.phase == "Suspended"
    assert not status.holds("Suspended")
    assert cluster.jobs == []
    assert [pod["metadata"]["name"] for pod in cluster.plan.save_logs] == ["pod-0"]
    status = cluster.step(deleted_pods=[pod(0, ended(5, cause="Interrupted", report=STORED), deleted=3)])
    assert status.holds("Suspended")
    assert status.checkpoint.step == 7
    assert cluster.requeue_at is None

    cluster.edit(run={"backoffLimit": 0}, parallel={"nodes": 1})
    status = cluster.step(after=1000)
    assert status.phase == "Pending"
    assert not status.holds("Suspended")
    assert status.restarts == 1
    assert status.retries == 0
    assert [job["spec"]["completions"] for job in cluster.jobs] == [1]


def test_a_job_that_is_applied_suspended_makes_no_attempt():
    cluster = FakeCluster(run={"suspend": True})
    assert cluster.plan.status.holds("Suspended")
    assert cluster.plan.status.restarts == 0
    assert cluster.jobs == []


def test_a_job_that_finishes_while_it_is_suspended_has_succeeded():
    cluster = FakeCluster()
    cluster.edit(run={"suspend": True})
    cluster.step(pod(0), pod(1))
    status = cluster.step(deleted_pods=[pod(0, ended(2, code=0, report=DONE), deleted=2)])
    assert status.phase == "Succeeded"
    assert not status.holds("Suspended")


def test_an_incomplete_gang_frees_its_node_for_a_while_and_an_edit_ends_that_wait():
    cluster = FakeCluster(run={"backoffLimit": 0})
    half = (pod(0), unscheduled(1))
    status = cluster.step(*half)
    assert running(status).reason == "GangIncomplete"
    assert cluster.requeue_at == 1800
    assert "preemption" not in status.condition("Running").message
    status = cluster.step(*half, after=1800)
    assert running(status).reason == "GangIncomplete"
    assert status.restarts == 1
    assert status.retries == 0
    assert "Insufficient nvidia.com/gpu" in status.condition("Running").message
    cluster.step(*half)
    cluster.step(after=100)
    assert cluster.jobs == []
    cluster.edit(parallel={"nodes": 1})
    cluster.step()
    assert cluster.attempts == [1]


def test_a_gang_that_holds_nothing_waits_for_as_long_as_it_takes():
    cluster = FakeCluster()
    status = cluster.step(unscheduled(0), unscheduled(1), after=10**6)
    assert running(status).reason == "Unschedulable"
    assert status.restarts == 0
    assert cluster.requeue_at is None


def test_pods_that_do_not_find_each_other_are_timed_out_at_the_rendezvous():
    cluster = FakeCluster()
    waiting = Report(awaits_peers=True)
    assert cluster.step(pod(0), pod(1, {"waiting": {}}), report=waiting, after=5000).restarts == 0, "pod 1 still stages"
    status = cluster.step(pod(0), pod(1), report=waiting)
    assert running(status).reason == "PeerLost"
    assert status.retries == 1


def test_a_running_job_needs_no_child_that_could_be_refused():
    """Such as the NetworkPolicy that a job from before an upgrade lacks."""
    cluster = FakeCluster()
    cluster.shared_kinds = set()
    assert cluster.step(pod(0), pod(1)).phase == "Training"
    assert cluster.plan.create == []


def test_a_field_of_a_newer_crd_leaves_the_pods_alone():
    cluster = FakeCluster()
    cluster.step(pod(0), pod(1))
    cluster.owner["spec"]["run"] = {"fromTheFuture": True}
    assert running(cluster.step(pod(0), pod(1))).reason == "OperatorOutdated"
    assert cluster.attempts == [0]
    del cluster.owner["spec"]["run"]
    status = cluster.step(pod(0), pod(1))
    assert status.phase == "Training"
    assert status.restarts == 0


def health(owner):
    lua = lupa.lua51.LuaRuntime()
    lua.globals().obj = lua.table_from(owner, recursive=True)
    return lua.execute((CHECKOUT / "examples/argocd/health.lua").read_text())


def test_argo_cd_sees_each_state_of_a_job():
    cluster = FakeCluster()
    assert health({"metadata": cluster.owner["metadata"]}).status == "Progressing"
    cluster.step(unscheduled(0))
    assert health(cluster.owner).status == "Progressing"
    assert "fits no node" in health(cluster.owner).message
    cluster.step(pod(0, ended(1, cause="OutOfMemory")))
    assert health(cluster.owner).status == "Degraded"
    cluster.edit(run={"suspend": True})
    assert health(cluster.owner).status == "Progressing"
    cluster.step()
    cluster.step()
    assert health(cluster.owner).status == "Suspended"
    cluster.edit(run={})
    cluster.step()
    cluster.step(pod(0, ended(9, code=0, report=DONE), attempt=1))
    assert health(cluster.owner).status == "Healthy"
