"""Resuming from the job's own output or from another, and saving while uploads lag."""

import errno
import shutil
import threading
from functools import partial
from unittest.mock import patch

import pytest

from tests.kit import gang, results, tiny
from tests.kit.parts import until
from tunelet_api.reasons import JobError
from tunelet_pod import workdir
from tunelet_sidecar.export.exporter import Exporter
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.sidecar.program import Sidecar
from tunelet_sidecar.sidecar.publish import Publisher
from tunelet_sidecar.sidecar.upload import upload_checkpoint
from tunelet_sidecar.stage import coordination
from tunelet_sidecar.stage.resuming import adopt
from tunelet_sidecar.storage import open_store

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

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
    assert report.resumed_from_step == 4
    assert "another training.maxSteps" in report.notices[0]

    shutil.rmtree(source)  # The output alone is enough from now on.
    final = gang.train(tmp_path, tiny_model, tiny_data, **sections) / "final"
    results.assert_same_adapter(results.tensors(final), results.tensors(expected))
    results.assert_same_steps(results.metrics(final), results.metrics(expected))
    assert results.metrics(final)[:4] == results.metrics(first / "final")[:4]


@pytest.mark.parametrize("folder", ["", "/final/"])
def test_an_output_or_its_final_means_its_last_checkpoint(first, staged, folder):
    work = staged(checkpoint={"resumeFrom": f"{first}{folder}"}, training=CONSTANT | {"maxSteps": 8})
    assert work.report().resumed_from_step == 5


def test_a_checkpoint_that_would_mean_something_else_is_refused(first, staged, tiny_data, tmp_path):
    (tmp_path / "other.jsonl").write_text(tiny_data.read_text().replace("red", "tan"))
    last = "checkpoints/step-00000005"
    for folder, sections, message in (
        (last, {"lora": {"alpha": 1}}, "another lora.alpha"),
        (last, {"training": CONSTANT | {"globalBatchSize": 2}}, "another training.globalBatchSize"),
        (last, {"data": {"train": [str(tmp_path / "other.jsonl")]}}, "other data"),
        (last, {"training": CONSTANT | {"maxSteps": 4}}, "at step 5, beyond this job's 4"),
        (last, {"training": CONSTANT | {"maxSteps": 9}, "output": {"uri": str(first), "overwrite": True}}, "cleared"),
        ("exports", {}, "not a complete checkpoint"),
    ):
        with pytest.raises(JobError, match=message) as refusal:
            staged(checkpoint={"resumeFrom": str(first / folder)}, **sections)
        assert refusal.value.reason == "ResumeRefused"
    results.assert_complete(first / last)


@pytest.mark.parametrize("name", ["__0_adam_0.distcp", "manifest.json"])
def test_a_damaged_newest_checkpoint_is_skipped_for_the_one_before(unfinished, staged, name):
    with (unfinished / "checkpoints/step-00000005" / name).open("r+b") as file:
        file.write(b"damage")
    report = staged().report()
    assert report.resumed_from_step == 4
    assert report.notices[0].startswith("Skipping step 5")


def test_damage_that_shows_only_at_the_end_asks_for_another_attempt(unfinished, staged):
    work = staged(checkpoint=EACH_STEP)
    (unfinished / "checkpoints/step-00000005/__0_0.distcp").write_bytes(b"damage")
    output = Output(open_store(str(unfinished), work.job.spec.storage))
    with pytest.raises(JobError) as failure:
        Publisher(work, output).advance(output.steps("checkpoints"))
    assert failure.value.reason == "CheckpointDamaged"
    assert output.artifact() is None


def test_a_half_written_result_never_counts_and_is_completed_by_the_restarted_sidecar(unfinished, staged, monkeypatch):
    work = staged(checkpoint=EACH_STEP)
    output = Output(open_store(str(unfinished), work.job.spec.storage))
    upload = output.store.upload

    def die_halfway(source, key, hooks):
        if key.endswith(".safetensors"):
            raise InterruptedError
        return upload(source, key, hooks)

    with monkeypatch.context() as patching:
        patching.setattr(output.store, "upload", die_halfway)
        with pytest.raises(InterruptedError):
            Publisher(work, output).advance(output.steps("checkpoints"))
    assert output.store.sizes("final")
    assert output.artifact() is None
    Publisher(work, output).advance(output.steps("checkpoints"))
    results.assert_complete(unfinished / "final")


def test_a_second_job_locks_the_first_out_before_it_chooses_its_step(unfinished, staged, monkeypatch):
    running = staged()
    output = Output(open_store(str(unfinished), running.job.spec.storage))
    fetch = coordination.fetch_newest
    running.waiting_checkpoint(6).mkdir(parents=True)

    def fetch_while_the_first_continues(*arguments):
        with pytest.raises(JobError, match="has taken over"):
            upload_checkpoint(running, output, 6)
        return fetch(*arguments)

    monkeypatch.setattr(coordination, "fetch_newest", fetch_while_the_first_continues)
    assert staged().report().resumed_from_step == 5


def test_a_stage_that_has_been_replaced_deletes_nothing_more(unfinished, first, staged, monkeypatch):
    def overtaken(*_):
        monkeypatch.undo()
        staged()
        shutil.copytree(first / "final", unfinished / "final")

    monkeypatch.setattr(Output, "abort_uploads", overtaken)
    with pytest.raises(JobError, match="has taken over"):
        staged()
    results.assert_complete(unfinished / "final")


def test_an_adapter_does_not_resume_on_other_weights(tiny_data, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    gang.train(tmp_path, model, tiny_data, before=partial(gang.stop_after, 2))
    (model / "model.safetensors").unlink()
    tiny.model().save_pretrained(model, max_shard_size="50KB")
    assert gang.staged(tmp_path, model, tiny_data, training=gang.TRAINING).report().resumed_from_step == 2
    tiny.model(initializer_range=0.1).save_pretrained(model, max_shard_size="50KB")
    with pytest.raises(JobError, match="other weights than those that the adapter learned on"):
        gang.staged(tmp_path, model, tiny_data, training=gang.TRAINING)


def any_two_fill_the_outbox():
    patch.object(workdir, "_OUTBOX_BYTES", 0).start()


BEST = {"data": {"validationFraction": 0.2}, "evaluation": {"everySteps": 1, "keepBest": True}}


@pytest.mark.parametrize("sections", [{}, BEST], ids=["plain", "keepBest"])
def test_training_continues_in_bounded_space_while_nothing_is_stored(staged, sections):
    work = staged(checkpoint=EACH_STEP, **sections)
    gang.launch(work, any_two_fill_the_outbox)
    assert work.waiting_checkpoints() == [1, 2, 5]
    assert work.is_trained()


DIVERGING = BEST | {"training": CONSTANT | {"learningRate": 0.05}}


def test_a_best_step_that_was_held_back_is_released_before_the_last(staged):
    work = staged(checkpoint=EACH_STEP, **DIVERGING)
    gang.launch(work, any_two_fill_the_outbox)
    best = min(results.metrics(work.placement.work_dir), key=lambda line: line["evalLoss"])["step"]
    assert 2 < best < 5
    assert work.waiting_checkpoints() == [1, 2, best, 5]


def test_the_best_checkpoint_comes_along_from_another_output_or_neither_counts(
    tiny_model, tiny_data, staged, tmp_path, monkeypatch
):
    first = gang.train(tmp_path / "first", tiny_model, tiny_data, checkpoint=EACH_STEP, **DIVERGING)
    checkpoint = {"resumeFrom": str(first / "checkpoints/step-00000005"), "export": "final"}

    def killed_after_the_best(checkpoints, *arguments):
        assert len(checkpoints) == 2
        adopt(dict([min(checkpoints.items())]), *arguments)
        raise InterruptedError

    with monkeypatch.context() as patching:
        patching.setattr(coordination, "adopt", killed_after_the_best)
        with pytest.raises(InterruptedError):
            staged(checkpoint=checkpoint, **DIVERGING)
    work = staged(checkpoint=checkpoint, **DIVERGING)
    assert work.report().resumed_from_step == 5
    output = Output(open_store(work.job.spec.output.uri, work.job.spec.storage))
    Publisher(work, output).advance(output.steps("checkpoints"))
    results.assert_same_adapter(results.tensors(tmp_path / "out/final"), results.tensors(first / "final"))


def test_an_export_that_fails_costs_a_notice_and_not_the_job(staged, tmp_path, monkeypatch):
    work = staged(checkpoint=EACH_STEP | {"export": "every"})
    stop = threading.Event()
    gang.launch(work)
    export = Exporter.export

    def find_no_space_for_step_2(exporter, checkpoint, target, **options):
        if checkpoint.name == "step-00000002":
            raise OSError(errno.ENOSPC, "No space left on device")
        export(exporter, checkpoint, target, **options)

    monkeypatch.setattr(Exporter, "export", find_no_space_for_step_2)
    output = Output(open_store(work.job.spec.output.uri, work.job.spec.storage))
    for step in work.waiting_checkpoints():
        upload_checkpoint(work, output, step)
    threading.Thread(target=Sidecar(work, stop).run, daemon=True).start()
    until(lambda: work.report().artifact or work.first_failure(), "the end", 60)
    stop.set()
    assert work.first_failure() is None
    assert output.complete_steps("exports") == [1, 3, 4, 5]
    assert any(notice.startswith("Step 2 gets no export (OutOfDisk)") for notice in work.report().notices)
