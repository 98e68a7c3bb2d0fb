import pytest

from tests.kit.work import work_dir
from tunelet_api.reasons import JobError
from tunelet_api.stored import Manifest
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.stage import prepare, program
from tunelet_sidecar.stage.model_files import stage_model
from tunelet_sidecar.storage import open_store


def test_a_result_that_appears_during_the_download_is_not_deleted(tiny_model, tiny_data, tmp_path, monkeypatch):
    inputs = {"model": {"uri": str(tiny_model)}, "data": {"train": [str(tiny_data)]}}
    work = work_dir(tmp_path / "work", output={"uri": str(tmp_path / "out")}, **inputs)
    output = Output(open_store(str(tmp_path / "out"), work.job.spec.storage))
    program.stage(work)
    provenance = work.staged.provenance
    output.store.delete("claim.json")

    def fetch_while_another_job_finishes(*arguments):
        output.commit("final", Manifest(step=1, files={}, provenance=provenance))
        return stage_model(*arguments)

    monkeypatch.setattr(prepare, "stage_model", fetch_while_another_job_finishes)
    with pytest.raises(JobError, match="Another job wrote"):
        program.stage(work)
    assert output.artifact()
