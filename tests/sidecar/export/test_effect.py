"""An export whose tensors have the right names and shapes must also change what the published class computes."""

import json

import pytest
from safetensors.torch import load_file, save_file

from tests.kit import families
from tests.kit.train_model import export, load_train_model, perturb
from tunelet_api.reasons import JobError, Reason
from tunelet_sidecar.export.verify import verify


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return families.build("qwen3.5", tmp_path_factory.mktemp("qwen3.5"))


@pytest.fixture
def adapter(base, tmp_path):
    folder = export(perturb(load_train_model(base), std=0.02), tmp_path)
    verify(folder, base)
    return folder


def assert_refused(adapter, base, problem):
    with pytest.raises(JobError, match=problem) as refusal:
        verify(adapter, base)
    assert refusal.value.reason == Reason.EXPORT_INVALID


def test_an_adapter_with_the_keys_of_the_text_only_class_is_refused(adapter, base):
    file = adapter / "adapter_model.safetensors"
    save_file({key.replace("language_model.", ""): tensor.clone() for key, tensor in load_file(file).items()}, file)
    assert_refused(adapter, base, "is missing")


def test_an_adapter_that_loads_and_then_does_nothing_is_refused(adapter, base):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_alpha": 0}))
    assert_refused(adapter, base, "computes just what the base model does")


def test_an_adapter_whose_finite_weights_overflow_is_refused(adapter, base):
    file = adapter / "adapter_model.safetensors"
    save_file({key: tensor * 1e30 for key, tensor in load_file(file).items()}, file)
    assert_refused(adapter, base, "the output of .* is not finite")
