import shutil
from functools import partial

import pytest

from tests.kit import gang, results
from tunelet_api.reasons import JobError
from tunelet_sidecar import stage
from tunelet_sidecar.output import Output
from tunelet_sidecar.publish import Publisher
from tunelet_sidecar.storage import open_store
from tunelet_sidecar.upload import upload_checkpoint
from tunelet_trainer import workdir

pytestmark = pytest.mark.slow

CONSTANT = gang.TRAINING | {"schedule": "constant"}
EACH_STEP = {"everySteps": 1, "keep": 9, "export": "final"}


@pytest.fixture(scope="module")
def first(tiny_model, tiny_data, tmp_path_factory):
    return gang.train(tmp_path_factory.mktemp("first"), tiny_model, tiny_data, training=CONSTANT, checkpoint=EACH_STEP)


@pytest.fixture
def staged(tiny_model, tiny_data, tmp_path):
    return partial(gang.staged, tmp_path, tiny_model, tiny_data, training=CONSTANT)


@pytest.fixture
def unfinished(first, tmp_path):
    return shutil.copytree(first, tmp_path / "out", ignore=shutil.ignore_patterns("final"))


def test_resuming_from_another_output_can_train_for_longer(first, tiny_model, tiny_data, tmp_path):
    longer = {"training": CONSTANT | {"maxSteps": 8}}
    expected = gang.train(tmp_path / "straight", tiny_model, tiny_data, **longer) / "final"
    source = shutil.copytree(first / "checkpoints/step-00000004", tmp_path / "a copy")
    sections = longer | {"checkpoint": {"resumeFrom": f"{source}/", "export": "final"}}
    report = gang.staged(tmp_path, tiny_model, tiny_data, **sections).report()
    assert (report.resumed_from_step, "another training.maxSteps" in report.notices[0]) == (4, True)

    shutil.rmtree(source)  # The output alone is enough from now on.
    final = gang.train(tmp_path, tiny_model, tiny_data, **sections) / "final"
    results.assert_same_adapter(results.tensors(final), results.tensors(expected))
    results.assert_same_steps(results.metrics(final), results.metrics(expected))
    assert results.metrics(final)[:4] == results.metrics(first / "final")[:4]


def test_a_checkpoint_that_would_mean_something_else_is_refused(first, staged, tiny_data, tmp_path):
    (tmp_path / "other.jsonl").write_text(tiny_data.read_text().replace("red", "tan"))
    last = "checkpoints/step-00000005"
    for folder, sections, message in (
        (last, {"lora": {"alpha": 1}}, "another lora.alpha"),
        (last, {"training": CONSTANT | {"globalBatchSize": 2}}, "another training.globalBatchSize"),
        (last, {"data": {"train": [str(tmp_path / "other.jsonl")]}}, "other data"),
        (last, {"training": CONSTANT | {"maxSteps": 4}}, "at step 5, beyond this job's 4"),
        (last, {"training": CONSTANT | {"maxSteps": 9}, "output": {"uri": str(first), "overwrite": True}}, "cleared"),
        ("final", {}, "no whole checkpoint"),
    ):
        with pytest.raises(JobError, match=message) as refusal:
            staged(checkpoint={"resumeFrom": str(first / folder)}, **sections)
        assert refusal.value.reason == "ResumeRefused"
    results.assert_whole(first / last)


@pytest.mark.parametrize("name", ["__0_adam_0.distcp", "manifest.json"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(unfinished, staged, name):
    with (unfinished / "checkpoints/step-00000005" / name).open("r+b") as file:
        file.write(b"damage")
    report = staged().report()
    assert (report.resumed_from_step, report.notices[0].startswith("Passing over step 5")) == (4, True)


def test_damage_that_shows_only_at_the_end_asks_for_another_attempt(unfinished, staged):
    work = staged(checkpoint=EACH_STEP)
    (unfinished / "checkpoints/step-00000005/__0_0.distcp").write_bytes(b"damage")
    output = Output(open_store(str(unfinished), work.job.spec.storage))
    with pytest.raises(JobError) as failure:
        Publisher(work, output).advance(output.steps("checkpoints"))
    assert (failure.value.reason, output.artifact()) == ("CheckpointDamaged", None)


def test_a_second_job_shuts_the_first_out_before_it_chooses_its_step(unfinished, staged, monkeypatch):
    running = staged()
    output, fetch = Output(open_store(str(unfinished), running.job.spec.storage)), stage.fetch_newest
    running.waiting_checkpoint(6).mkdir(parents=True)

    def fetch_while_the_first_goes_on(*arguments):
        with pytest.raises(JobError, match="has taken over"):
            upload_checkpoint(running, output, 6)
        return fetch(*arguments)

    monkeypatch.setattr(stage, "fetch_newest", fetch_while_the_first_goes_on)
    assert staged().report().resumed_from_step == 5


def any_two_fill_the_outbox():
    workdir._OUTBOX_BYTES = 0


BEST = {"data": {"validationFraction": 0.2}, "evaluation": {"everySteps": 1, "keepBest": True}}


@pytest.mark.parametrize(("sections", "waiting"), [({}, [1, 2, 5]), (BEST, [1, 5])], ids=["plain", "keepBest"])
def test_training_goes_on_in_bounded_space_while_nothing_is_stored(staged, sections, waiting):
    work = staged(checkpoint=EACH_STEP, **sections)
    gang.launch(work, any_two_fill_the_outbox)
    assert (work.waiting_checkpoints(), work.is_trained()) == (waiting, True)


def test_the_best_checkpoint_comes_along_from_another_output(tiny_model, tiny_data, tmp_path):
    diverging = BEST | {"training": CONSTANT | {"learningRate": 0.05}}
    first = gang.train(tmp_path / "first", tiny_model, tiny_data, checkpoint=EACH_STEP, **diverging)
    losses = [line["evalLoss"] for line in results.metrics(first / "final")]
    assert losses[-1] > min(losses)
    checkpoint = {"resumeFrom": str(first / "checkpoints/step-00000005"), "export": "final"}
    work = gang.staged(tmp_path, tiny_model, tiny_data, checkpoint=checkpoint, **diverging)
    output = Output(open_store(work.job.spec.output.uri, work.job.spec.storage))
    Publisher(work, output).advance(output.steps("checkpoints"))
    results.assert_same_adapter(results.tensors(tmp_path / "out/final"), results.tensors(first / "final"))
