"""Termination messages on their way into the status: truncated, or with control characters."""

import json

import pytest

from tests.kit.fake_cluster import FakeCluster, ended, pod, running, staging
from tunelet_api.reasons import Reason
from tunelet_api.report import Artifact, Failure, Outcome, Progress, Report, StoredCheckpoint, shortened
from tunelet_operator.policy.observed import outcome_of

HOSTILE = "a\x1b[2J\x9b\u202e\r\nb"
ESCAPED = r"a\x1b[2J\x9b\u202e\r\nb"
REPORT = Report(
    progress=Progress.at(120, 999, 1.5).model_copy(update={"loss_curve": [1.234] * 40}),
    checkpoint=StoredCheckpoint(step=120, uri="s3://bucket/out/checkpoints/step-120"),
)
FAILURE = Failure.because(Reason.DATA_INVALID, "Line 3 is " + "very " * 220 + "wrong")


def truncated(text, containers, code=1):
    """Returns pod 0, with as much of its termination message as the kubelet keeps."""
    return pod(0, ended(5, code=code, message=text[: 12 * 1024 // containers]), phase="Failed")


@pytest.mark.parametrize("containers", [8, 12, 40])
def test_a_cause_survives_the_kubelets_truncation(containers):
    text = Outcome(report=REPORT, failure=FAILURE).model_dump_json(exclude_none=True)
    cause = running(FakeCluster().step(truncated(text, containers)))
    assert cause.reason == "DataInvalid"
    assert cause.message.startswith("Line 3 is very")
    assert Reason.DATA_INVALID.fix in cause.message


def test_a_cause_from_an_image_of_the_first_release_survives_truncation():
    text = json.dumps({"report": REPORT.plain(), "failure": FAILURE.plain()})
    status = FakeCluster().step(truncated(text, 12))
    assert running(status).reason == "DataInvalid"
    assert status.checkpoint.step == 120


def test_a_result_survives_the_kubelets_truncation():
    artifact = Artifact(uri="s3://bucket/out/final", digest="sha256:" + "0" * 64)
    report = REPORT.model_copy(update={"artifact": artifact, "notices": shortened(["long " * 50] * 8)})
    text = Outcome(report=report).model_dump_json(exclude_none=True)
    assert FakeCluster().step(truncated(text, 12, code=0)).artifact == artifact


def test_no_truncation_yields_a_wrong_figure_or_reason():
    report = REPORT.model_copy(update={"trainable_parameters": 123456, "resumed_from_step": 100})
    text = Outcome(report=report, failure=FAILURE).model_dump_json(exclude_none=True)
    for length in range(len(text) + 1):
        outcome = outcome_of(pod(0, ended(5, message=text[:length])), "trainer") or Outcome()
        assert outcome.failure is None or outcome.failure.reason == "DataInvalid"
        assert all(value == report.plain()[name] for name, value in outcome.report.plain().items())
    assert outcome == Outcome(report=report, failure=FAILURE)


@pytest.mark.parametrize("text", ["Killed", "[1, 2", "{", '{"failure": 3, "report": {', '{"report": "x'])
def test_a_termination_message_that_is_not_an_outcome_is_a_crash(text):
    assert running(FakeCluster().step(truncated(text, 3))).reason == "Crashed"


def test_control_characters_reach_no_status():
    report = {"notices": [HOSTILE], "checkpoint": {"step": 1, "uri": HOSTILE}}
    text = json.dumps({"failure": {"reason": HOSTILE, "message": HOSTILE}, "report": report})
    status = FakeCluster().step(truncated(text, 3))
    assert running(status).reason == ESCAPED
    assert running(status).message == ESCAPED
    assert status.notices == [ESCAPED]
    assert status.checkpoint.uri == ESCAPED
    assert shortened([HOSTILE]) == [ESCAPED]

    waiting = {"waiting": {"reason": "CreateContainerConfigError", "message": HOSTILE}}
    assert running(FakeCluster().step(staging(0, waiting))).message.isprintable()


def test_notices_that_do_not_fit_are_not_dropped_silently():
    notices = [f"Notice {number}" for number in range(9)]
    assert shortened(notices[:8]) == notices[:8]
    assert shortened(notices) == [*notices[:7], "More notices are in the log of the first pod"]
