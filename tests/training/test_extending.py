"""Training a finished job for longer, in its own output."""

import json
import shutil
from functools import partial

import pytest

from tests.kit import gang, results
from tests.kit.local import tunelet
from tunelet_api.reasons import JobError
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.format_folders import is_job_file_name
from tunelet_sidecar.stage.program import stage

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

# With a constant learning rate, an extended run must equal one that had its length from the start.
ONE_EPOCH = gang.TRAINING | {"schedule": "constant", "maxSteps": None, "globalBatchSize": 8}
TWO_EPOCHS = ONE_EPOCH | {"epochs": 2}
MERGED = {"merged": True}
PREVIOUS = "previous/step-00000003"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def first(tiny_model, tiny_data, tmp_path_factory):
    return gang.train(tmp_path_factory.mktemp("first"), tiny_model, tiny_data, training=ONE_EPOCH, output=MERGED)


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first, tmp_path / "out")


@pytest.fixture
def staged(tiny_model, tiny_data, tmp_path):
    return partial(gang.staged, tmp_path, tiny_model, tiny_data, training=TWO_EPOCHS)


def test_raising_the_epochs_trains_only_the_new_steps_and_keeps_the_earlier_result(first, out, tiny_model, tiny_data):
    straight = gang.train(out.parent / "straight", tiny_model, tiny_data, training=TWO_EPOCHS)
    gang.train(out.parent, tiny_model, tiny_data, training=TWO_EPOCHS, output=MERGED, parallel={"nodes": 2})

    results.assert_same_adapter(results.tensors(out / "final"), results.tensors(straight / "final"))
    assert results.metrics(out / "final")[:3] == results.metrics(first / "final")
    assert json.loads((out / "merged/manifest.json").read_text())["step"] == 6
    assert "extendedAfterSteps: [3]" in (out / "final/README.md").read_text()
    for folder in ("final", "merged"):
        assert contents(out / PREVIOUS / folder) == contents(first / folder)
    assert [name for name in contents(out) if not is_job_file_name(name)] == []

    tunelet("pull", out / PREVIOUS, out.parent / "pulled")
    assert contents(out.parent / "pulled") == contents(first / "final")
    again = gang.staged(out.parent, tiny_model, tiny_data, training=TWO_EPOCHS, output=MERGED)
    assert again.report().artifact


@pytest.mark.parametrize(("method", "calls"), [("upload", 2), ("commit", 1), ("_delete_keys", 0), ("_delete_keys", 2)])
def test_an_interrupted_extension_loses_nothing(first, out, staged, method, calls, monkeypatch):
    original = getattr(Output, method)
    remaining = iter(range(calls))

    def killed(*arguments):
        if next(remaining, None) is None:
            raise InterruptedError
        return original(*arguments)

    with monkeypatch.context() as patching:
        patching.setattr(Output, method, killed)
        with pytest.raises(InterruptedError):
            staged()
    assert staged().report().resumed_from_step == 3
    assert not (out / "final/manifest.json").exists()
    for folder in ("final", "merged"):
        assert contents(out / PREVIOUS / folder) == contents(first / folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 0.5}, "raise its training.epochs above 1 and change nothing else"),
        ({"maxSteps": 9}, "raise its training.epochs above 1 and change nothing else"),
        ({"epochs": 2, "learningRate": 0.5}, "another training.epochs, training.learningRate"),
        ({"epochs": 1 + 1e-9}, "it has 3 steps, and the new length adds none"),
    ],
)
def test_any_other_change_is_refused_and_writes_nothing(first, out, staged, change, message):
    with pytest.raises(JobError, match=message):
        staged(training=ONE_EPOCH | change)
    assert contents(out) == contents(first)


def test_a_run_without_its_last_checkpoint_is_not_trained_again_from_the_start(out, staged):
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(JobError, match="it has lost checkpoints/step-00000003"):
        staged()
    results.assert_complete(out / "final")


def test_a_run_that_has_stopped_early_is_not_extended(tiny_model, tiny_data, staged, tmp_path):
    stopping = {"everySteps": 1, "earlyStopping": {"patience": 1, "minDelta": 100}}
    sections = {"data": {"validationFraction": 0.2}, "evaluation": stopping}
    out = gang.train(tmp_path, tiny_model, tiny_data, training=ONE_EPOCH, **sections)
    with pytest.raises(JobError, match="earlyStopping has ended it at step 1"):
        staged(**sections)
    results.assert_complete(out / "final")


def test_a_result_that_the_user_has_changed_is_not_replaced(out, staged):
    (out / "final/README.md").write_text("mine")
    with pytest.raises(JobError, match=r"README\.md has been changed"):
        staged()
    assert (out / "final/README.md").read_text() == "mine"


def test_with_overwrite_a_longer_job_starts_over(out, staged):
    assert staged(output={"overwrite": True}).report().progress.step == 0
    assert not (out / "previous").exists()


def test_a_job_that_is_edited_before_its_first_checkpoint_is_not_refused_by_its_own_lock(
    staged, tiny_model, tiny_data, tmp_path
):
    earlier = staged().placement
    (edited,) = gang.work_dirs(tmp_path, tiny_model, tiny_data, {"lora": {"rank": 2}})
    with pytest.raises(JobError, match="belongs to a job with another"):
        stage(WorkDir(edited.placement.model_copy(update={"owner": "another"})))
    assert stage(WorkDir(edited.placement.model_copy(update={"owner": earlier.owner, "attempt": 1}))).progress.step == 0
