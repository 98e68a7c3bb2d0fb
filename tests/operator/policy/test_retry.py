"""The retry rule: backoff, the two budgets, and the causes that use no retry."""

import pytest

from tests.kit.fake_cluster import FakeCluster, at, ended, pod, running, staging, unreachable
from tunelet_api.defaults import QUEUE_LABEL
from tunelet_api.report import Progress, Report, StoredCheckpoint

SHUTDOWN = {"phase": "Failed", "reason": "Terminated", "message": "Pod was terminated for imminent node shutdown."}


def stored(step):
    checkpoint = StoredCheckpoint(step=step, uri=f"s3://bucket/out/{step}")
    return Report(progress=Progress.at(step, 1000, 1.5), checkpoint=checkpoint)


def await_next_attempt(cluster):
    """Lets the backoff pass, and returns how long it was."""
    began = cluster.second
    cluster.step(after=0)
    if not cluster.jobs and cluster.plan.status.phase != "Failed":
        cluster.step(after=cluster.requeue_at - cluster.second)
    return cluster.second - began


def evict(cluster, final_report=None):
    attempt = cluster.plan.status.restarts
    cluster.step(pod(0, attempt=attempt), pod(1, attempt=attempt, disrupted=1))
    if final_report:
        cluster.step(
            deleted_pods=[pod(0, ended(2, cause="Interrupted", report=final_report), attempt=attempt)], after=0
        )
    return await_next_attempt(cluster)


def crash(cluster, cause="Crashed", report=None):
    attempt = cluster.plan.status.restarts
    status = cluster.step(pod(0, ended(1, cause=cause, report=report), attempt=attempt, phase="Failed"))
    if status.phase != "Failed":
        await_next_attempt(cluster)
    return status


def test_evictions_without_progress_back_off_and_then_fail_the_job_until_it_is_edited():
    cluster = FakeCluster(run={"backoffLimit": 0})
    backoffs = [evict(cluster) for _ in range(10)]
    assert backoffs == [0, 10, 30, 90, 270, 600, 600, 600, 600, 600]
    evict(cluster)
    status = cluster.plan.status
    assert status.phase == "Failed"
    assert running(status).reason == "ReachedMaxRestarts"
    assert "11 times without storing a newer checkpoint, last for Interrupted: Pod pod-1" in running(status).message
    assert cluster.jobs == []

    cluster.edit(run={"maxRestartsWithoutProgress": 1})
    cluster.step()
    cluster.step()
    assert evict(cluster) == 0
    assert cluster.plan.status.phase == "Restarting"


def test_a_checkpoint_that_is_stored_while_the_pods_stop_is_progress():
    cluster = FakeCluster(run={"maxRestartsWithoutProgress": 1})
    evict(cluster)
    for step in range(1, 30):
        evict(cluster, final_report=stored(step))
    assert cluster.attempts == [30]
    evict(cluster, final_report=stored(29))
    evict(cluster, final_report=stored(29))
    assert running(cluster.plan.status).reason == "ReachedMaxRestarts"


def test_deleting_the_batch_job_over_and_over_is_bounded_too():
    cluster = FakeCluster(run={"maxRestartsWithoutProgress": 1})
    for attempt in range(2):
        cluster.step(pod(0, attempt=attempt), pod(1, attempt=attempt))
        cluster.jobs = []
        cluster.step()
        await_next_attempt(cluster)
    assert running(cluster.plan.status).reason == "ReachedMaxRestarts"


def test_retries_are_reset_when_the_checkpoint_advances():
    cluster = FakeCluster(run={"backoffLimit": 1})
    for step in (10, 20, 30):
        status = crash(cluster, report=stored(step))
        assert status.phase == "Restarting"
        assert status.retries == 1
    assert crash(cluster, report=stored(30)).phase == "Failed"


def test_storing_the_step_of_a_damaged_checkpoint_again_resets_no_retry():
    cluster = FakeCluster(run={"backoffLimit": 2})
    crash(cluster, report=stored(20))
    crash(cluster, report=stored(10))
    assert crash(cluster, report=stored(20)).phase == "Failed"


def test_a_job_that_starts_over_makes_progress_below_its_old_checkpoint():
    cluster = FakeCluster(run={"backoffLimit": 1})
    crash(cluster, report=stored(500))
    status = cluster.step(pod(0, attempt=1), pod(1, attempt=1), report=Report(progress=Progress.at(0, 1000, None)))
    assert status.checkpoint is None
    assert crash(cluster, report=stored(10)).phase == "Restarting"


def test_progress_that_only_the_next_attempts_stage_reports_counts():
    """This happens when a NetworkPolicy keeps the operator from the status port, and pod 0 was killed."""
    cluster = FakeCluster(run={"backoffLimit": 1})
    crash(cluster)
    stage = [{"name": "stage", "state": ended(20, code=0, report=stored(10))}]
    assert cluster.step(pod(0, attempt=1, initContainerStatuses=stage)).retries == 0


def test_a_status_from_the_first_release_does_not_count_its_old_checkpoint_as_progress():
    cluster = FakeCluster(run={"backoffLimit": 1})
    crash(cluster, report=stored(10))
    del cluster.owner["status"]["highestCheckpointStep"]
    assert cluster.step(pod(0, attempt=1), pod(1, attempt=1), report=stored(10)).retries == 1


@pytest.mark.parametrize(
    "pods",
    [
        [pod(0), pod(1, ended(65, code=137), disrupted=66, **SHUTDOWN)],
        [pod(0, ended(60, cause="PeerLost"), phase="Failed"), pod(1, ended(65, code=137), disrupted=66, **SHUTDOWN)],
        [pod(0), pod(1, {"waiting": {}}, phase="Failed", reason="NodeShutdown")],
        [pod(0), pod(1, ended(65, code=137), disrupted=66, phase="Failed", reason="Preempting")],
        [pod(0), pod(1, ended(65, code=255, reason="Unknown"), phase="Failed")],
        [pod(0, ended(60, code=134), phase="Failed"), pod(1, more_conditions=unreachable(50))],
    ],
    ids=["shutdown", "shutdown-felt-by-a-peer", "turned-away", "critical-pod", "reboot", "lost-and-a-peer-aborts"],
)
def test_what_a_node_does_to_a_pod_uses_no_retry(pods):
    status = FakeCluster(run={"backoffLimit": 0}).step(*pods, after=70)
    assert status.phase == "Restarting"
    assert running(status).reason == "Interrupted"


@pytest.mark.parametrize(
    ("first", "then", "reason"),
    [
        (
            [pod(0), pod(1, ended(10, code=137))],
            [pod(0), pod(1, ended(10, code=137), disrupted=12, **SHUTDOWN)],
            "Crashed",
        ),
        (
            [pod(0, ended(10, cause="PeerLost"), phase="Failed"), pod(1, deleted=11)],
            [pod(0, ended(10, cause="PeerLost"), phase="Failed"), pod(1, deleted=11, more_conditions=unreachable(45))],
            "PeerLost",
        ),
    ],
    ids=["shutdown", "loss"],
)
def test_a_retry_is_counted_only_when_the_nodes_status_has_had_time_to_arrive(first, then, reason):
    explained = FakeCluster(run={"backoffLimit": 0})
    assert explained.step(*first, after=11).phase != "Failed"
    assert running(explained.step(*then, after=35)).reason == "Interrupted"

    unexplained = FakeCluster(run={"backoffLimit": 0})
    unexplained.step(*first, after=11)
    assert unexplained.requeue_at == 70
    assert running(unexplained.step(*first, after=58)).reason == reason


def test_the_next_attempt_does_not_wait_for_a_pod_deleted_on_an_unreachable_node():
    cluster = FakeCluster()
    lost = pod(1, disrupted=1, deleted=1, more_conditions=unreachable(1))
    cluster.step(pod(0), lost)
    cluster.step(lost)
    assert cluster.attempts == [1]


def test_denied_access_is_final_only_for_a_job_that_has_never_staged():
    denied = ended(5, cause="StorageAccessDenied")
    assert FakeCluster().step(staging(0, denied, phase="Failed")).phase == "Failed"

    cluster = FakeCluster(run={"backoffLimit": 1})
    cluster.step(pod(0), pod(1), report=Report(progress=Progress.at(1, 9, 1.5)))
    evict(cluster)
    status = cluster.step(staging(0, denied, attempt=1, phase="Failed"))
    assert status.phase == "Restarting"
    assert status.retries == 1


@pytest.mark.parametrize("cause", ["CredentialsUnavailable", "GpuUnusable"])
def test_a_fault_that_may_be_specific_to_a_node_is_retried(cause):
    status = FakeCluster().step(staging(0, ended(5, cause=cause), phase="Failed"))
    assert status.phase == "Restarting"
    assert status.retry_at == at(12).replace("+00:00", "Z")


def test_kueues_pods_ready_timeout_is_named_and_bounded():
    cluster = FakeCluster(labels={QUEUE_LABEL: "gpus"}, run={"backoffLimit": 0})
    for attempt in range(11):
        cluster.jobs[0]["spec"]["suspend"] = False
        cluster.step(staging(0, attempt=attempt), staging(1, attempt=attempt), after=0)
        cluster.jobs[0]["spec"]["suspend"] = True
        assert running(cluster.step(after=1200)).reason == "PodsNotReady"
        await_next_attempt(cluster)
    assert running(cluster.plan.status).reason == "ReachedMaxRestarts"
    assert "waitForPodsReady.timeout" in running(cluster.plan.status).message
    assert cluster.jobs == []


def test_a_failed_job_leaves_no_batch_job_that_holds_a_queues_quota():
    failed = pod(0, ended(1, cause="NonFiniteLoss"), phase="Failed")
    queued = FakeCluster(labels={QUEUE_LABEL: "gpus"})
    queued.step(failed)
    assert queued.step(failed).phase == "Failed"
    assert queued.jobs == []

    lost = FakeCluster()
    lost.step(failed, pod(1, deleted=1))
    lost.step(failed, pod(1, deleted=1), after=150)
    assert lost.jobs == []


def test_an_attempt_that_goes_back_to_a_checkpoint_is_not_mistaken_for_publishing():
    """This happens when a NetworkPolicy keeps the operator from the status port."""
    cluster = FakeCluster()
    evict(cluster, final_report=stored(100).model_copy(update={"progress": Progress.at(1000, 1000, 1.5)}))
    stage = [{"name": "stage", "state": ended(20, code=0, report=stored(100))}]
    assert cluster.step(pod(0, attempt=1, initContainerStatuses=stage), pod(1, attempt=1)).phase == "Training"


@pytest.mark.parametrize(
    ("cause", "resources", "requested"),
    [
        ("OutOfDisk", {}, str(40 * 2**30)),
        ("OutOfDisk", {"requests": {"ephemeral-storage": "5Gi"}}, "5Gi"),
        ("OutOfDisk", {"limits": {"ephemeral-storage": "5Gi"}}, None),
        ("Crashed", {}, None),
    ],
)
def test_a_job_that_ran_out_of_disk_requests_what_was_planned(cause, resources, requested):
    cluster = FakeCluster(resources=resources)
    cluster.step()
    crash(cluster, cause, Report(planned_disk_bytes=40 * 2**30))
    (trainer,) = cluster.jobs[-1]["spec"]["template"]["spec"]["containers"]
    assert trainer["resources"]["requests"].get("ephemeral-storage") == requested


def test_a_plan_that_stage_refuses_is_requested_too_but_not_from_a_queue():
    refused = ended(1, cause="OutOfDisk", report=Report(planned_disk_bytes=2**30))
    for labels, requested in (({}, str(2**30)), ({QUEUE_LABEL: "gpus"}, None)):
        cluster = FakeCluster(labels)
        cluster.step(staging(0, refused, phase="Failed"))
        await_next_attempt(cluster)
        (trainer,) = cluster.jobs[-1]["spec"]["template"]["spec"]["containers"]
        assert cluster.plan.status.restarts == 1
        assert trainer["resources"]["requests"].get("ephemeral-storage") == requested
