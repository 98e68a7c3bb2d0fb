"""Scores of generated answers, step 0, the gate and early stopping, through `tunelet run` and against plain peft."""

import json
import math
import shutil
import signal
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.kit import gang, preferences, reference, results, scoring
from tests.kit.forked import Run, run_job
from tests.kit.gang import layout
from tests.kit.local import tunelet, write_job
from tests.kit.scoring import TEST, TRAIN, TRAINING, chat
from tunelet_api.reasons import JobError
from tunelet_sidecar.export.program import ExportPod

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

# Its loss falls while the model learns the form of an answer, and then rises.
VALIDATION = [chat("a", "a"), chat("b", "f"), chat("c", "de"), chat("e", "b"), chat("f", "a")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    splits = {"train": TRAIN, "test": TEST, "validation": VALIDATION}
    return {name: [scoring.save(folder / f"{name}.jsonl", chats)] for name, chats in splits.items()}


@pytest.fixture
def job(tiny_model, files, tmp_path):
    def write(model=tiny_model, evaluation=(), **sections):
        defaults = {
            "data": {"test": files["test"], "validation": files["validation"]},
            "training": TRAINING,
            "evaluation": {"maxNewTokens": scoring.MAX_NEW_TOKENS, "everySteps": 2, **dict(evaluation)},
            "checkpoint": {"export": "final", "keep": 1},
        }
        return write_job(tmp_path, model, files["train"][0], **defaults | sections)

    return write


def loss_of(model):
    return model(**reference.inputs(model, VALIDATION)).loss.item()


def assert_scores_are_those_of(folder, **models):
    lines = scoring.predictions(folder)
    scores = scoring.scores(folder)
    for whose, model in models.items():
        expected = scoring.answers(model)
        assert [line[whose]["answer"] for line in lines] == expected
        assert scores["exact"][whose] == pytest.approx(scoring.accuracy(expected))
        assert scores["evalLoss"][whose] == pytest.approx(loss_of(model), rel=1e-4)


def step_of(folder):
    return json.loads((folder / "manifest.json").read_text())["step"]


@pytest.mark.parametrize(
    ("name", "family", "method"),
    [("ddp", "llama", "lora"), ("zero3", "llama", "lora"), ("fsdp", "llama", "full"), ("fsdp+ep2", "mixtral", "lora")],
)
def test_the_scores_are_those_of_the_base_and_of_the_best_step(name, family, method, job, saved, tmp_path):
    model_dir = saved(family)
    parallel = layout(name, 1, nodes=2) if name == "ddp" else layout(name, 2)
    run_job(job(model_dir, {"keepBest": True}, method=method, parallel=parallel))

    final = tmp_path / "out/final"
    tuned = reference.base(final) if method == "full" else results.load_strictly(model_dir, final)
    assert step_of(final) < TRAINING["maxSteps"]
    assert_scores_are_those_of(final, base=reference.base(model_dir), tuned=tuned)
    assert [line["step"] for line in results.metrics(final)] == list(range(1, 25))
    results.assert_complete(final)
    assert not (tmp_path / "out/scores").exists()
    exact = scoring.scores(final)["exact"]
    assert f"| exact    | {exact['base']:.3f} | {exact['tuned']:.3f} |" in (final / "README.md").read_text()


def test_a_failed_gate_releases_nothing_and_an_edit_judges_again_without_training(job, tiny_model, tmp_path):
    out = tmp_path / "out"

    def gated(at_least, **more):
        gate = [{"metric": "exact", "atLeast": at_least}, {"metric": "exact", "overBase": 0.1}]
        return job(evaluation={"gate": gate, **more}, output={"uri": "out", "merged": True})

    failed = run_job(gated(0.9), code=1)
    assert "error: GateFailed: Step 24 is not released: exact is 0.6667, and must be at least 0.9." in failed.log
    assert not (out / "final").exists()
    assert not (out / "merged").exists()
    assert "9 of the base's 9 answers were cut off" in failed.log
    assert "rejected the model. It is in " in tunelet("pull", out, tmp_path / "pulled", code=1).stderr
    tuned = results.load_strictly(tiny_model, out / "exports/step-00000024")
    assert_scores_are_those_of(out / "rejected", base=reference.base(tiny_model), tuned=tuned)
    rejected = scoring.scores(out / "rejected")

    regraded = run_job(gated(0.9, graders=[{"type": "exact", "name": "same"}]), code=1)
    assert regraded.last_step == 0
    assert "Generating the base's" not in regraded.log
    assert scoring.scores(out / "rejected") == rejected | {"same": rejected["exact"]}

    passed = run_job(gated(0.6, graders=[{"type": "exact", "name": "same"}]))
    assert "Training " not in passed.log
    assert scoring.scores(out / "final") == rejected | {"same": rejected["exact"]}
    assert (out / "merged/manifest.json").exists()
    assert not (out / "rejected").exists()

    manifest = (out / "final/manifest.json").read_bytes()
    assert "was released under an earlier gate" in run_job(gated(0.7), code=1).log
    assert "Its graders or test data were others" in run_job(gated(0.6), code=1).log
    (out / "checkpoints").rename(out / "moved")
    assert "final/ was released before these graders" in run_job(job(output={"uri": "out", "overwrite": True})).log
    (out / "moved").rename(out / "checkpoints")
    assert (out / "final/manifest.json").read_bytes() == manifest
    assert run_job(job(output={"uri": "out", "overwrite": True})).last_step == 0
    assert scoring.scores(out / "final") == rejected


def test_a_grader_that_fails_on_the_result_loses_no_step(job, tmp_path):
    def graded(body):
        graders = [{"type": "python", "code": f"def grade(answer):\n    return {body}"}]
        return job(evaluation={"graders": graders}, parallel=layout("ddp", 1, nodes=2))

    failed = run_job(graded("1 / (answer != 'ddd')"), code=1)
    assert "error: GraderFailed: The grader python fails on " in failed.log
    assert "line 2: ZeroDivisionError" in failed.log
    assert run_job(graded("answer == 'ddd'")).last_step == 0
    assert scoring.scores(tmp_path / "out/final")["python"]["tuned"] >= 1 / len(TEST)


def test_a_stop_interrupts_a_slow_grader(job):
    code = "import time\ndef grade(answer):\n    print('grading', flush=True)\n    time.sleep(600)"
    with Run(job(evaluation={"graders": [{"type": "python", "code": code, "timeoutSeconds": 600}]})) as run:
        run.wait_for("grading")
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 128 + signal.SIGINT
    assert run.last_step == 0


def test_an_export_pod_judges_the_gate(job, tmp_path):
    def gated(at_most):
        evaluation = {"gate": [{"metric": "evalLoss", "atMost": at_most}], "keepBest": True}
        training = TRAINING | {"reportTo": ["tensorboard"]}
        return job(evaluation=evaluation, training=training, exportPod={"when": "always"})

    assert "error: GateFailed" in run_job(gated(0), code=1).log
    assert not (tmp_path / "out/final").exists()
    board = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload()
    for metric, score in scoring.scores(tmp_path / "out/rejected").items():
        assert board.Scalars(f"scores/{metric}/tuned")[-1].value == pytest.approx(score["tuned"])
    assert run_job(gated(100)).last_step == 0
    assert scoring.scores(tmp_path / "out/final").keys() == {"exact", "evalLoss"}


def test_a_job_that_ruins_its_starting_adapter_says_so_also_with_graders_added_midway(job, tiny_model, files, tmp_path):
    start = gang.train(tmp_path / "start", tiny_model, files["train"][0], training=TRAINING | {"maxSteps": 8})
    sections = {
        "lora": {"initFrom": str(start / "final")},
        "training": TRAINING | {"maxSteps": 4, "learningRate": 1.0},
        "parallel": layout("fsdp", 2),
    }
    ungraded = {"data": {"validation": files["validation"]}, "evaluation": {"keepBest": True, "everySteps": 2}}
    gang.run(tmp_path, tiny_model, files["train"][0], partial(gang.stop_after, 1), **sections | ungraded)
    run = run_job(job(evaluation={"keepBest": True}, **sections))

    final = tmp_path / "out/final"
    assert "Resuming from step 1" in run.log
    base = results.load_strictly(tiny_model, start / "final")
    assert_scores_are_those_of(final, base=base, tuned=results.load_strictly(tiny_model, final))
    loss = scoring.scores(final)["evalLoss"]
    assert f"Training made the model worse: evalLoss went from {loss['base']:.4g} to {loss['tuned']:.4g}" in run.log


def test_early_stopping_ends_at_the_same_step_on_two_pods_and_after_a_restart(job, tiny_model, files, tmp_path):
    evaluation = {"earlyStopping": {"patience": 2}, "keepBest": True, "exactMatch": True}
    training = TRAINING | {"maxSteps": 200}
    run = run_job(job(evaluation=evaluation, training=training, parallel=layout("ddp", 1, nodes=2)))

    final = tmp_path / "out/final"
    lines = results.metrics(final)
    best = min(lines, key=lambda line: line.get("evalLoss", 99))
    assert lines[-1]["step"] == best["step"] + 4
    assert step_of(final) == best["step"]
    assert f"Stopped early, after step {len(lines)} of 200" in run.log
    assert_scores_are_those_of(final, tuned=results.load_strictly(tiny_model, final))
    assert scoring.scores(final)["exactMatch"]["tuned"] == best["exactMatch"]

    scores = scoring.scores(final)
    shutil.rmtree(final)
    again = run_job(job(evaluation=evaluation, training=training))
    assert again.last_step == 0
    assert f"Stopped early, after step {len(lines)} of 200" in again.log
    assert scoring.scores(final) == scores


def test_a_preference_job_is_scored_on_its_chosen_answers(tiny_model, tmp_path):
    evaluation = {"graders": [{"type": "exact"}], "maxNewTokens": scoring.MAX_NEW_TOKENS}
    final = preferences.run(tmp_path, tiny_model, "dpo", evaluation=evaluation) / "final"
    chats = [row["prompt"] + row["chosen"] for row in preferences.pairs()]
    lines = scoring.predictions(final)
    assert [line["reference"] for line in lines] == [turns[-1]["content"] for turns in chats]
    expected = scoring.answers(results.load_strictly(tiny_model, final), chats)
    assert [line["tuned"]["answer"] for line in lines] == expected
    scores = scoring.scores(final)
    assert scores["evalLoss"]["base"] == pytest.approx(math.log(2), abs=1e-4)
    assert scores["evalRewardAccuracy"] == {"tuned": results.metrics(final)[-1]["evalRewardAccuracy"]}


def test_an_export_pod_does_not_judge_scores_of_test_data_that_has_changed(tiny_model, files, tmp_path):
    sections = {
        "data": {"test": [scoring.save(tmp_path / "test.jsonl", TEST)]},
        "training": TRAINING | {"maxSteps": 1},
        "evaluation": {"maxNewTokens": 2, "gate": [{"metric": "exact", "atLeast": 1}]},
    }
    pods = gang.work_dirs(tmp_path, tiny_model, files["train"][0], sections)
    gang.stage_and_launch(pods)
    with pytest.raises(JobError, match="is not released"):
        gang.publish(pods)
    with pytest.raises(JobError, match="is not released"):
        ExportPod(pods[0]).run()
    scoring.save(tmp_path / "test.jsonl", TEST[1:])
    with pytest.raises(JobError, match="has not been scored with these graders and this data"):
        ExportPod(pods[0]).run()
