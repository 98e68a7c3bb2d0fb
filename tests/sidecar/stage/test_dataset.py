import hashlib

import pytest

from tests.kit import gang, mixes, tiny
from tests.kit.work import work_dir
from tunelet_api import identity
from tunelet_data.token_store import open_examples
from tunelet_sidecar.stage.dataset import DatasetPipeline


@pytest.fixture
def work(tiny_model, tiny_data, tmp_path):
    return work_dir(tmp_path / "work", model={"uri": str(tiny_model)}, data={"train": [str(tiny_data)]})


def test_the_digest_is_that_of_the_files_contents_and_is_what_stage_stores(work, tiny_model, tiny_data, tmp_path):
    dataset = DatasetPipeline(work.job.spec, work.inputs).write(work)
    assert dataset.digest == identity.digest([hashlib.sha256(tiny_data.read_bytes()).hexdigest()])
    assert dataset.digest == gang.staged(tmp_path, tiny_model, tiny_data).staged.provenance.data_digest


def test_the_streamed_examples_are_those_that_are_written(work):
    pipeline = DatasetPipeline(work.job.spec, work.inputs)
    (streamed,) = map(list, pipeline.train_streams())
    written, _ = open_examples(work, pipeline.write(work).counts)
    assert len(written) == tiny.ROWS
    for example, stored in zip(streamed, written, strict=True):
        assert example.ids.tolist() == stored.ids.tolist()
        assert example.loss_mask.tolist() == stored.loss_mask.tolist()


@pytest.mark.parametrize(
    ("settings", "noticed"),
    [({}, True), ({"maxLength": 64}, False), ({"maxLength": 100, "overlong": "drop"}, False)],
)
def test_only_examples_that_stay_longer_than_the_models_context_give_a_notice(saved, settings, noticed, tmp_path):
    file = mixes.write_pairs(tmp_path / "a.jsonl", [("a", "b"), ("a", "b" * 200)])
    work = gang.staged(tmp_path, saved("llama", max_position_embeddings=64), file, data=settings)
    assert any("the model's context is 64" in notice for notice in work.report().notices or ()) == noticed
