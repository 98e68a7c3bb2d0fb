import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Mxfp4Config

from tests.kit import families, tiny
from tests.kit.manifests import spec_of
from tests.kit.quantized import dequantized_copy
from tests.kit.train_model import CPU, load_train_model, perturb
from tunelet_api.reasons import JobError
from tunelet_model import dequantization
from tunelet_model.base import meta_model, trainable_meta_model
from tunelet_model.weights import StoredWeights
from tunelet_model.whole import load_whole

IDS = torch.arange(3, 40)[None]
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return cache(lambda name: families.build(name, tmp_path_factory.mktemp(name)))


def edited(folder, target, edit=None, **settings):
    """Copies a model, lets `edit` change its tensors, and updates its `quantization_config`."""
    shutil.copytree(folder, target)
    tensors = load_file(folder / "model.safetensors")
    if edit:
        edit(tensors)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (target / "config.json").write_text(json.dumps(config))
    return target


def stored_weights(folder):
    return StoredWeights(folder, meta_model(folder), "the model")


def assert_reads(folder, expected):
    weights = stored_weights(folder)
    assert not weights.unused
    for name, tensor in expected.state_dict().items():
        torch.testing.assert_close(weights.read(name, torch.float32), tensor.float(), rtol=0, atol=0, msg=name)


def assert_reads_as_the_twin(folder, tmp_path):
    twin = dequantized_copy(folder, tmp_path / "twin")
    assert_reads(folder, AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32))


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-fp8", "llama-ct-fp8", "qwen-awq", "qwen-gptq", "llama-bnb4"])
def test_a_release_has_the_values_that_its_format_defines(name, built, tmp_path):
    assert_reads_as_the_twin(built(name), tmp_path)


def test_mxfp4_has_the_values_that_transformers_loads_and_a_rank_reads_its_experts(built):
    plain = AutoModelForCausalLM.from_pretrained(built("gpt-oss"), quantization_config=Mxfp4Config(dequantize=True))
    assert_reads(built("gpt-oss"), plain)
    stack = "model.layers.1.mlp.experts.gate_up_proj"
    assert stored_weights(built("gpt-oss")).read(stack, plain.dtype, slice(1, 3)).equal(plain.get_parameter(stack)[1:3])


def random_words(*shape):
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)


def test_awq_has_a_scale_and_a_zero_point_for_each_group_and_output(built, tmp_path):
    def randomize(tensors):
        torch.manual_seed(0)
        for key, tensor in tensors.items():
            if key.endswith("qzeros"):
                tensors[key] = random_words(*tensor.shape)
            elif key.endswith("scales"):
                tensor.uniform_(0.01, 0.03)

    assert_reads_as_the_twin(edited(built("qwen-awq"), tmp_path / "base", randomize), tmp_path)


@pytest.mark.parametrize(("bits", "layout"), [(2, "gptq"), (3, "gptq"), (4, "gptq"), (4, "gptq_v2"), (8, "gptq")])
def test_gptq_of_any_width_follows_its_activation_order(bits, layout, built, tmp_path):
    def randomize(tensors):
        torch.manual_seed(0)
        for stem in [key.removesuffix("g_idx") for key in tensors if key.endswith("g_idx")]:
            groups, outputs = tensors[f"{stem}scales"].uniform_(0.01, 0.03).shape
            inputs = len(tensors[f"{stem}g_idx"])
            tensors[f"{stem}g_idx"] = tensors[f"{stem}g_idx"][torch.randperm(inputs)]
            tensors[f"{stem}qweight"] = random_words(inputs * bits // 32, outputs)
            tensors[f"{stem}qzeros"] = random_words(groups, outputs * bits // 32)

    settings = {"bits": bits, "checkpoint_format": layout, "desc_act": True, "sym": False}
    assert_reads_as_the_twin(edited(built("qwen-gptq"), tmp_path / "base", randomize, **settings), tmp_path)


@pytest.mark.parametrize("preset", ["FP8", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM", "NVFP4A16"])
def test_compressed_tensors_gives_back_what_its_library_has_rounded(preset, tmp_path):
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config, fake_quantize

    model = tiny.model("llama", hidden_size=256, intermediate_size=128, num_hidden_layers=1)
    expected = tiny.model("llama", hidden_size=256, intermediate_size=128, num_hidden_layers=1)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if not hasattr(module, "weight_scale"):
            continue
        # Powers of two, which every dtype of scales holds exactly.
        module.weight_scale.data = 2.0 ** torch.randint(-6, -3, module.weight_scale.shape)
        zero_point = getattr(module, "weight_zero_point", None)
        if preset.endswith("ASYM"):
            zero_point.data.random_(-3, 3)
        global_scale = getattr(module, "weight_global_scale", None)
        if global_scale is not None:
            global_scale.data.fill_(0.5)
        arguments = module.quantization_scheme.weights
        rounded = fake_quantize(module.weight, module.weight_scale, zero_point, arguments, global_scale=global_scale)
        expected.get_submodule(name).weight.data = rounded
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_reads(tmp_path, expected)


def test_stacks_that_a_release_has_split_into_linear_layers_are_stacked_again(tmp_path):
    """transformers has its own module for such files, which says what they mean."""
    from transformers.quantizers.base import SequentialLlama4TextExperts

    model = tiny.model("llama4_text", num_local_experts=4, head_dim=8)
    for layer in model.model.layers:
        layer.feed_forward.experts = SequentialLlama4TextExperts(model.config)
    model.save_pretrained(tmp_path / "split")

    def quantize(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key] = (tensors[key] * 64).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale"] = torch.full((1,), 1 / 64)
            model.get_parameter(key).data = tensors[key].float() / 64

    folder = edited(tmp_path / "split", tmp_path / "base", quantize, quant_method="fp8")
    assert not stored_weights(folder).unused
    whole = load_train_model(folder).model
    torch.testing.assert_close(whole(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)
    stack = "model.layers.1.feed_forward.experts.gate_up_proj"
    assert stored_weights(folder).read(stack, torch.float32, slice(2, 4)).equal(whole.get_parameter(stack)[2:])


def bitsandbytes_release(family, folder, **options):
    # On a CPU, bitsandbytes misreads a matrix whose rows are not whole blocks of 64 values.
    plain = folder / "plain"
    tiny.model(family, hidden_size=64).bfloat16().save_pretrained(plain)
    packed = AutoModelForCausalLM.from_pretrained(plain, quantization_config=BitsAndBytesConfig(**options))
    packed.save_pretrained(folder / "packed")
    return folder / "packed"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [{"load_in_4bit": True, "bnb_4bit_compute_dtype": "bfloat16"}, {"load_in_8bit": True}],
    ids=["fp4", "int8"],
)
def test_a_bitsandbytes_release_stays_packed_unless_it_is_sharded_and_computes_the_same(family, options, tmp_path):
    folder = bitsandbytes_release(family, tmp_path, **options)
    packed = perturb(load_train_model(folder), 0.02)
    unpacked = perturb(load_train_model(folder, parallel={"strategy": "fsdp"}), 0.02)
    assert any(parameter.element_size() == 1 for parameter in packed.parameters())
    assert all(parameter.dtype == torch.float32 for parameter in unpacked.parameters())
    for train_model in (packed, unpacked):
        train_model.model(IDS, labels=IDS).loss.backward()
    for trainable in packed.trainable.values():
        gradients = [train_model.get_parameter(trainable.path).grad for train_model in (packed, unpacked)]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    assert not dequantization.notices(packed.model, packed.spec)
    assert "dequantized as it loads" in dequantization.notices(unpacked.model, unpacked.spec)[0]


@pytest.mark.parametrize("sections", [{}, {"model": {"quantization": {}}}], ids=["plain", "QLoRA"])
def test_a_model_loaded_whole_is_the_one_that_is_trained(sections, built):
    folder = built("qwen-awq")
    model = meta_model(folder)
    load_whole(model, StoredWeights(folder, model, "it"), CPU, spec_of(**sections).model.quantization)
    torch.testing.assert_close(model(IDS).logits, load_train_model(folder, **sections).model(IDS).logits)


def test_weights_that_the_model_does_not_use_are_dequantized_and_scales_are_no_weights(built, tmp_path):
    def add(tensors):
        tensors["mtp.q_proj.weight"] = tensors[f"{Q_PROJ}.weight"].clone()
        tensors["mtp.q_proj.weight_scale"] = tensors[f"{Q_PROJ}.weight_scale"].clone()
        tensors["mtp.norm.weight"] = torch.ones(4, dtype=torch.float16)
        for key in (f"{Q_PROJ}.input_scale", "mtp.q_proj.input_scale", "model.layers.0.self_attn.k_scale"):
            tensors[key] = torch.ones(1)

    weights = stored_weights(edited(built("llama-ct-fp8"), tmp_path / "base", add))
    assert weights.unused == ["mtp.norm.weight", "mtp.q_proj.weight"]
    assert weights.read_unused("mtp.norm.weight", torch.float32).dtype == torch.float16
    assert weights.read_unused("mtp.q_proj.weight", torch.float32).equal(
        weights.read(f"{Q_PROJ}.weight", torch.float32)
    )


GROUP_ORDER = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "actorder": "group"}}


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("qwen-awq", {"quant_method": "hqq"}, "hqq"),
        ("qwen-awq", {"quant_method": "modelopt"}, "modelopt"),
        ("qwen-awq", {"version": "GEMV"}, "awq with the version gemv"),
        ("qwen-gptq", {"checkpoint_format": "marlin"}, "gptq with the format marlin"),
        ("qwen3-fp8", {"expert_dtype": "fp4"}, "fp8 with fp4 experts"),
        ("llama-ct-fp8", {"format": "marlin-24"}, "compressed-tensors with the format marlin-24"),
        ("llama-ct-fp8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("llama-ct-fp8", {"transform_config": {"config_groups": {"R4": {}}}}, "rotated weights"),
        ("llama-ct-fp8", {"config_groups": {"group_0": GROUP_ORDER}}, "actorder"),
    ],
)
def test_another_format_is_refused_by_name_without_its_weights(name, settings, named, built, tmp_path):
    folder = edited(built(name), tmp_path / "base", **settings)
    (folder / "model.safetensors").unlink()
    with pytest.raises(JobError, match=rf"is stored quantized \(.*{named}.*\), which cannot be dequantized"):
        trainable_meta_model(folder, spec_of())


@pytest.mark.parametrize(
    ("name", "key", "replacement", "message"),
    [
        ("qwen-awq", f"{Q_PROJ}.qzeros", None, r"lacks 1 of the weights .*q_proj\.qzeros"),
        ("qwen-awq", f"{Q_PROJ}.scales", torch.ones(3, 5), r"the parts of the quantized weight .*q_proj\.weight"),
        ("qwen-awq", "model.layers.0.mlp.act.scales", torch.ones(128), "a scaled activation function"),
        ("gpt-oss", "model.layers.0.mlp.experts.down_proj_scales", None, r"lacks 1 of .*down_proj_scales"),
        ("llama-ct-fp8", f"{Q_PROJ}.weight_scale", None, r"lacks the scales of .*q_proj\.weight"),
    ],
)
def test_a_quantized_weight_whose_parts_do_not_fit_is_refused(name, key, replacement, message, built, tmp_path):
    def damage(tensors):
        tensors.pop(key, None)
        if replacement is not None:
            tensors[key] = replacement

    with pytest.raises(JobError, match=message):
        load_train_model(edited(built(name), tmp_path / "base", damage))
