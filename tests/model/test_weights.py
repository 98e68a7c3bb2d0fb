import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.kit import tiny
from tests.kit.train_model import export, load_train_model
from tunelet_api.reasons import JobError
from tunelet_model.base import meta_model


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def update_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("replacement", [{}, {"model.norm.weight": torch.ones(3)}], ids=["missing", "wrong shape"])
def test_a_model_that_lacks_a_weight_is_refused(method, replacement, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "base")
    tensors = tensors_of(folder)
    del tensors["model.norm.weight"]
    save_file(tensors | replacement, folder / "model.safetensors")
    with pytest.raises(JobError, match=r"lacks 1 of the weights .* model.norm.weight"):
        load_train_model(folder, method=method)


def test_weights_that_are_stored_apart_are_not_tied_whatever_the_config_says(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    update_config(base, tie_word_embeddings=True)
    exported = AutoModelForCausalLM.from_pretrained(export(load_train_model(base, method="full"), tmp_path))
    torch.testing.assert_close(exported.state_dict(), AutoModelForCausalLM.from_pretrained(base).state_dict())
    assert not exported.lm_head.weight.equal(exported.model.embed_tokens.weight)


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    """Returns the folder of an FP8 model, and a float32 model with the same values.

    It is stored as DeepSeek-V3 is published, with blocks that do not divide every matrix.
    """
    exact = tiny.save_model(tmp_path_factory.mktemp("exact"), "deepseek_v3")
    folder = shutil.copytree(exact, tmp_path_factory.mktemp("fp8"), dirs_exist_ok=True)
    plain = tensors_of(exact)
    stored = dict(plain)
    for name, weight in plain.items():
        if "proj" not in name:
            continue
        values = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
        scales = torch.empty([-(-size // 10) for size in weight.shape])
        for row, column in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
            block = slice(10 * row, 10 * row + 10), slice(10 * column, 10 * column + 10)
            scales[row, column] = weight[block].abs().max() / 448
            values[block] = (weight[block] / scales[row, column]).to(torch.float8_e4m3fn)
            weight[block] = values[block].float() * scales[row, column]
        stored[name] = values
        stored[f"{name}_scale_inv"] = scales
    save_file(plain, exact / "model.safetensors")
    save_file(stored, folder / "model.safetensors")
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [10, 10]}
    update_config(folder, quantization_config=method)
    return folder, AutoModelForCausalLM.from_pretrained(exact)


def test_fp8_weights_are_dequantized_on_load(fp8, tmp_path):
    folder, exact = fp8
    second_rank = load_train_model(folder, rank=1, parallel={"nodes": 2, "expertParallel": 2})
    stack = "model.layers.1.mlp.experts.gate_up_proj"
    assert second_rank.model.get_parameter(stack).equal(exact.get_parameter(stack)[2:])
    ids = torch.arange(20)[None]
    torch.testing.assert_close(load_train_model(folder).model(ids).logits, exact(ids).logits, rtol=1e-4, atol=1e-4)
    exported = AutoModelForCausalLM.from_pretrained(export(load_train_model(folder, method="full"), tmp_path))
    torch.testing.assert_close(exported.state_dict(), exact.state_dict(), rtol=0, atol=0)


def test_fp8_weights_without_their_scales_are_refused(fp8, tmp_path):
    folder = shutil.copytree(fp8[0], tmp_path / "base")
    tensors = {name: tensor for name, tensor in tensors_of(folder).items() if "o_proj.weight_" not in name}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(JobError, match=r"lacks the scales of .*o_proj\.weight"):
        load_train_model(folder)


@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_text"])
def test_a_model_on_the_meta_device_may_have_tensors_larger_than_the_machines_memory(family, tmp_path):
    experts = {"n_routed_experts": 2**16, "num_local_experts": 2**16, "first_k_dense_replace": 0}
    AutoConfig.for_model(family, num_hidden_layers=1, **experts).save_pretrained(tmp_path)
    parameters = list(meta_model(tmp_path).parameters())
    assert all(parameter.is_meta for parameter in parameters)
    assert max(parameter.nbytes for parameter in parameters) > 2**40
