"""`model.ropeScaling` on each kind of config, compared with a config.json that was edited by hand."""

import json
import shutil

import pytest
import torch
import transformers
from pydantic import ValidationError

from tests.kit import families, tiny
from tests.kit.manifests import spec_of
from tunelet_api import identity
from tunelet_api.reasons import JobError
from tunelet_data.chat.tokenizer import context_length, context_notices
from tunelet_model.base import load_base, save_configuration, trainable_meta_model

TOKENS = torch.arange(10, 110)[None]
YARN = {"rope_type": "yarn", "factor": 4}
LINEAR = {"rope_type": "linear", "factor": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 64, "low_freq_factor": 1, "high_freq_factor": 4}
LONGROPE = {"rope_type": "longrope", "factor": 8, "short_factor": [2] * 6, "long_factor": [4] * 6}


def scaled_spec(scaling):
    return spec_of(model={"ropeScaling": scaling, "dtype": "float32"})


def edit_by_hand(folder, path, scaling):
    config = json.loads((folder / "config.json").read_text())
    parameters = config
    for key in path.split("."):
        parameters = parameters[key]
    parameters |= scaling
    (folder / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def plain_logits(family, folder):
    model_class = getattr(transformers, families.SERVED_AS[family])
    return model_class.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits


@pytest.mark.parametrize(
    ("family", "path", "scaling", "context"),
    [
        ("qwen3", "rope_parameters", YARN, 16384),
        ("qwen3", "rope_parameters", YARN | {"original_max_position_embeddings": 2048, "beta_fast": 16}, 8192),
        ("qwen2.5", "rope_parameters", LINEAR | {"rope_theta": 5e4}, 16384),
        ("llama3.2", "rope_parameters", {"rope_type": "llama3", "factor": 64}, 8192),
        ("phi4-mini", "rope_parameters", LONGROPE, 8192),
        ("gpt-oss-bf16", "rope_parameters", YARN | {"factor": 64}, 262144),
        ("olmo3", "rope_parameters.full_attention", YARN, 16384),
        ("qwen3-vl", "text_config.rope_parameters", YARN, 16384),
        ("gemma3-4b", "text_config.rope_parameters.full_attention", LINEAR, 16384),
    ],
)
def test_the_model_and_its_saved_config_compute_as_transformers_does(family, path, scaling, context, tmp_path):
    folder = families.build(family, tmp_path / "base")
    spec = scaled_spec(scaling)
    model, _ = load_base(folder, spec, torch.device("cpu"))
    saved = shutil.copytree(folder, tmp_path / "saved")
    save_configuration(model, torch.float32, saved)
    edited = shutil.copytree(folder, tmp_path / "edited")
    edit_by_hand(edited, path, scaling)

    expected = plain_logits(family, edited)
    assert not torch.allclose(plain_logits(family, folder), expected, atol=1e-3)
    torch.testing.assert_close(model(TOKENS).logits, expected)
    torch.testing.assert_close(plain_logits(family, saved), expected)
    assert context_length(folder, spec.model.rope_scaling) == context
    assert context_length(saved, spec.model.rope_scaling) == context


@pytest.mark.parametrize("rope_type", ["yarn", "linear", "dynamic"])
def test_the_notice_about_long_rows_follows_the_scaled_context(rope_type, tmp_path):
    tiny.model(max_position_embeddings=64).config.save_pretrained(tmp_path)
    scaling = scaled_spec({"rope_type": rope_type, "factor": 4}).model.rope_scaling
    assert "or model.ropeScaling" in context_notices(tmp_path, 256)[0]
    assert context_notices(tmp_path, 256, scaling) == []
    assert "the model's context is 256" in context_notices(tmp_path, 257, scaling)[0]
    assert "or a higher model.ropeScaling.factor" in context_notices(tmp_path, 257, scaling)[0]


@pytest.mark.parametrize(
    ("family", "scaling", "problem"),
    [
        ("nemotron-h", YARN, "it has no rotary position embeddings"),
        ("granite4-h", YARN, "none of its layers uses rotary position embeddings"),
        ("llama3.2", YARN, "it has learned with rope_type llama3, which yarn would discard"),
        ("phi4", LINEAR, r"type field must be one of \['longrope'\]"),
        ("phi4-mini", LONGROPE | {"original_max_position_embeddings": 64}, "sets original_max_.* to 1024"),
        ("qwen3", LONGROPE, "short_factor and long_factor must have 8 values"),
        ("qwen3", {"rope_type": "llama3", "factor": 8}, "rope_type llama3 needs low_freq_factor"),
        ("llama3.2", LLAMA3 | {"factor": 2}, "factor replaces its own of .* would shorten"),
        ("qwen3", YARN | {"beta_slow": 40}, "beta_fast must be above beta_slow"),
        ("qwen3", LLAMA3 | {"low_freq_factor": 4}, "high_freq_factor must be above low_freq_factor"),
    ],
)
def test_a_scaling_that_the_model_would_not_obey_is_refused(family, scaling, problem, tmp_path):
    class_name, settings = families.FAMILIES[family]
    getattr(transformers, class_name).config_class(**json.loads(json.dumps(settings))).save_pretrained(tmp_path)
    with pytest.raises(JobError, match=rf"model\.ropeScaling does not fit this model: .*{problem}") as failure:
        trainable_meta_model(tmp_path, scaled_spec(scaling))
    assert failure.value.reason == "InvalidSpec"


@pytest.mark.parametrize("scaling", [{"factor": 4}, YARN | {"factor": 0.5}, YARN | {"betaFast": 8}])
def test_malformed_parameters_are_refused_without_the_model(scaling):
    with pytest.raises(ValidationError, match="ropeScaling"):
        scaled_spec(scaling)


def test_the_scaling_is_part_of_the_identity_only_when_set():
    assert "model.ropeScaling" not in identity.settings(spec_of())
    spec = scaled_spec(YARN)
    assert identity.spec_from(identity.settings(spec)).model.rope_scaling == spec.model.rope_scaling
