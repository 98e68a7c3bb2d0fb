"""Preference jobs under every layout, stopped and resumed, and after an SFT job."""

import math
from functools import cache, partial
from xml.etree import ElementTree

import pytest

from tests.kit import gang, preferences, results, tiny
from tests.kit.gang import layout
from tests.kit.preferences import TRAINING, assert_same_curves
from tunelet_api.reasons import JobError, Reason

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def sft(model, tiny_data, tmp_path_factory):
    return gang.train(tmp_path_factory.mktemp("sft"), model, tiny_data)


@pytest.fixture(scope="module")
def run(model, sft):
    """Runs a job that starts from the SFT job's output."""
    return partial(preferences.run, base=model, lora={"initFrom": str(sft)})


@pytest.fixture(scope="module")
def alone(run, tmp_path_factory):
    return cache(lambda kind: run(tmp_path_factory.mktemp(kind), kind=kind))


def assert_same_result(out, expected):
    assert_same_curves(results.metrics(out / "final"), results.metrics(expected / "final"))
    results.assert_same_adapter(results.tensors(out / "final"), results.tensors(expected / "final"))


@pytest.mark.parametrize(("kind", "first_loss"), [("dpo", math.log(2)), ("kto", 0.5)])
def test_the_reference_is_the_sft_model_and_the_job_learns_to_prefer(kind, first_loss, alone):
    first, *_, last = results.metrics(alone(kind) / "final")
    assert first["loss"] == pytest.approx(first_loss, abs=1e-6)
    assert last["evalLoss"] < first_loss - 0.1
    assert last["evalRewardMargin"] == pytest.approx(last["evalRewardChosen"] - last["evalRewardRejected"], abs=1e-5)
    assert last["evalRewardAccuracy"] > 0.8


@pytest.mark.parametrize("kind", ["dpo", "kto"])
@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 3), ("zero3", 2), ("fsdp+ep2", 2), ("ddp+cp2", 2)])
def test_every_layout_learns_the_same(kind, strategy, ranks, run, alone, tmp_path):
    assert_same_result(run(tmp_path, kind=kind, parallel=layout(strategy, ranks)), alone(kind))


@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_a_job_resumes_on_two_pods_with_the_reference_that_it_began_with(kind, run, alone, tmp_path):
    assert not (run(tmp_path, kind=kind, before=partial(gang.stop_after, 2)) / "final").exists()
    assert_same_result(run(tmp_path, kind=kind, parallel=layout("fsdp", 1, nodes=2)), alone(kind))


def test_a_mean_over_tokens_is_that_of_the_global_batch_and_of_all_validation_data(model, tmp_path):
    job = partial(preferences.run, base=model, kind="orpo", method="full")
    sharded = job(tmp_path / "sharded", parallel=layout("zero2", 2), training=TRAINING | {"microBatchTokens": 1})
    assert_same_curves(results.metrics(sharded / "final"), results.metrics(job(tmp_path / "alone") / "final"))


def test_qlora_begins_at_its_quantized_self(tiny_model, tmp_path):
    sections = {"lora": {"modulesToSave": ["lm_head"]}, "training": TRAINING | {"gradientCheckpointing": True}}
    rows = preferences.save(tmp_path / "rows.jsonl", preferences.pairs())
    model = {"quantization": {"bits": 4}}
    out = gang.train(tmp_path, tiny_model, rows, model=model, objective={"type": "dpo"}, **sections)
    first, _, third, _ = results.metrics(out / "final")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert third["loss"] < 0.5


def test_the_card_and_the_plot_show_the_rewards(alone):
    final = alone("dpo") / "final"
    last = results.metrics(final)[-1]
    row = f"| validation at step 4 | {last['evalRewardAccuracy']:.1%} | {last['evalRewardMargin']:.3g} |"
    assert row in (final / "README.md").read_text()
    plot = ElementTree.parse(final / "loss.svg")
    assert len(plot.findall(".//{*}polyline")) == 6
    assert {"rewardAccuracy", "evalRewardMargin"} <= {text.text for text in plot.findall(".//{*}text")}


def test_a_checkpoint_is_not_resumed_for_more_steps_than_it_has_a_reference_for(tiny_model, tmp_path):
    first = preferences.run(tmp_path / "first", tiny_model, "dpo", training=TRAINING | {"maxSteps": 1})
    checkpoint = {"resumeFrom": str(first / "checkpoints/step-00000001")}
    with pytest.raises(JobError, match="log-probabilities for 1 steps, and this job has 4") as refusal:
        preferences.run(tmp_path / "second", tiny_model, "dpo", checkpoint=checkpoint)
    assert refusal.value.reason == Reason.RESUME_REFUSED
    with pytest.raises(JobError, match="log-probabilities for 1 steps only"):
        preferences.run(tmp_path / "first", tiny_model, "dpo")
    results.assert_complete(first / "final")


def test_a_job_that_has_seen_all_its_data_can_be_extended(run, alone, tmp_path):
    checkpoint = {"resumeFrom": str(alone("dpo"))}
    run(tmp_path, kind="dpo", checkpoint=checkpoint, training=TRAINING | {"maxSteps": 5})
    out = run(tmp_path, kind="dpo", checkpoint=checkpoint, training=TRAINING | {"maxSteps": 6})
    assert results.metrics(out / "final")[:5] == results.metrics(out / "previous/step-00000005/final")
    *_, fourth, _, sixth = results.metrics(out / "final")
    assert sixth["evalRewardMargin"] > fourth["evalRewardMargin"]


def test_kto_refuses_data_with_one_label_before_it_trains(tiny_model, tmp_path):
    rows = preferences.save(tmp_path / "rows.jsonl", [row | {"label": True} for row in preferences.labelled()])
    with pytest.raises(JobError, match=r"is labelled desirable, and objective\.type: kto needs both"):
        gang.staged(tmp_path, tiny_model, rows, objective={"type": "kto"})
