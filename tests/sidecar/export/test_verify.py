"""A whole model's values are checked, also beyond the first piece that is read."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tunelet_api.reasons import JobError
from tunelet_sidecar.export import verify


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_a_model_whose_last_value_is_not_finite_is_refused(value, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "_PIECE_BYTES", 1000)
    export = shutil.copytree(tiny_model, tmp_path / "export")
    tensors = load_file(tiny_model / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"].clone()
    embedding[-1, -1] = float(value)
    save_file(tensors | {"model.embed_tokens.weight": embedding}, export / "model.safetensors")
    with pytest.raises(JobError, match=r"embed_tokens\.weight has values that are not finite"):
        verify.verify(export, tiny_model)
