"""Each optimization against plain transformers and peft, which get one example at a time."""

from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.kit.train_model import (
    batch_of,
    export,
    gradient_of,
    load_train_model,
    log_of,
    loss_of,
    perturb,
    probe,
    saved_families,
    scores_of,
)
from tunelet_api.reasons import JobError
from tunelet_data.example import Example
from tunelet_model.compat.transformers import attention_implementation
from tunelet_trainer.kernels import attention, blockwise_attention, cross_entropy

ALL = "Optimizations: variable-length attention, shared prefixes, chunked cross-entropy"
FAMILIES = {
    "llama": ({"attention_bias": True}, f"{ALL}, fused RMSNorm"),
    "qwen3": ({"head_dim": 8}, ALL),
    "mistral": ({"sliding_window": 6}, ALL),
    "gemma3_text": ({"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}, ALL),
    "granite": ({"logits_scaling": 4.0}, ALL),
    "cohere": ({"logit_scale": 0.5}, ALL),
    "gpt2": ({}, ALL),
    "olmo": ({"clip_qkv": 1.0}, ALL),
    "mixtral": ({}, ALL),
    "deepseek_v3": ({}, ALL),
    "gemma2": ({"head_dim": 8, "final_logit_softcapping": 2.0}, "the model's attention has softcap"),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
    "mamba2": ({"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 8, "chunk_size": 16}, "padded instead"),
    "bloom": ({}, "padded instead"),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved_families(tmp_path_factory, {family: settings for family, (settings, _) in FAMILIES.items()})


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(cross_entropy._CHUNK_LOGITS, "cpu", 1)
    monkeypatch.setattr(cross_entropy, "_CACHED_LOGITS", 2000)


def examples():
    """Six share a prefix and three a longer one. One is long, one a duplicate, and one a prefix of another."""
    rng = np.random.RandomState(0)
    prefix, more, a, b, c, long = (rng.randint(6, 262, size) for size in (9, 5, 7, 3, 11, 150))
    pieces = [(prefix, more, a), (prefix, c), (prefix, long), (prefix, more, b), (prefix, c), (prefix, more), (b, a)]
    token_ids = [np.concatenate(parts).astype(np.int32) for parts in pieces]
    return [Example(ids, np.arange(len(ids)) >= 4) for ids in token_ids]


def perturbed(model_dir, **sections):
    return perturb(load_train_model(model_dir, **sections), 0.05)


def reference_of(train_model, model_dir, folder):
    """Returns the same weights in plain transformers and peft."""
    exported = export(train_model, folder)
    if train_model.adapter is None:
        return AutoModelForCausalLM.from_pretrained(exported)
    return PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model_dir), exported, is_trainable=True
    ).eval()


def gradients_by_name(model):
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {name.removeprefix("base_model.model."): parameter.grad for name, parameter in trainable.items()}


def assert_same_gradients(train_model, plan, reference, rel=1e-4):
    """Returns, for each supervised token, whether it is the reference's likeliest."""
    loss = loss_of(train_model, plan, examples())
    loss.backward()
    expected = 0
    is_top1 = []
    for example in examples():
        ids = torch.tensor(example.ids).long()[None]
        loss_mask = torch.tensor(example.loss_mask)
        output = reference(input_ids=ids, labels=ids.masked_fill(~loss_mask, -100))
        (output.loss * loss_mask.sum()).backward()
        expected += output.loss.item() * loss_mask.sum().item()
        is_top1 += (output.logits[0, :-1].argmax(-1) == ids[0, 1:])[loss_mask[1:]].tolist()
    assert loss.item() == pytest.approx(expected, rel=rel / 10)
    ours = gradients_by_name(train_model.model)
    theirs = gradients_by_name(reference)
    assert ours.keys() == theirs.keys()
    floor = 1e-3 * max(gradient.norm() for gradient in theirs.values())  # That of a key's bias is only rounding.
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() < rel * max(gradient.norm(), floor), name
    return is_top1


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_learns_the_same_on_the_path_that_the_log_names(family, method, base, tmp_path):
    train_model = perturbed(base(family), method=method)
    reference = reference_of(train_model, base(family), tmp_path)
    plan = probe(train_model)
    notes = log_of(plan)
    assert FAMILIES[family][1] in notes
    assert ("fused LoRA" in notes) == (method == "lora" and family != "gpt2")
    assert "chunked cross-entropy" in notes
    is_top1 = assert_same_gradients(train_model, plan, reference)
    with train_model.evaluating():
        assert scores_of(train_model, plan, examples()).is_top1.tolist() == is_top1


@pytest.fixture
def blockwise_calls(monkeypatch):
    """Has every CPU use blockwise attention, in several blocks and for short examples too."""
    monkeypatch.setattr(blockwise_attention, "is_faster", lambda _device: True)
    monkeypatch.setattr(blockwise_attention, "_MIN_SCORES", 0)
    monkeypatch.setattr(blockwise_attention, "_BLOCK_ROWS", 64)
    monkeypatch.setattr(attention, "blockwise_attention", Mock(wraps=attention.blockwise_attention))
    return attention.blockwise_attention


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3"])
def test_blockwise_attention_learns_the_same(family, packing, base, tmp_path, blockwise_calls):
    train_model = perturbed(base(family), method="full", model={"attention": "flash"}, data={"packing": packing})
    reference = reference_of(train_model, base(family), tmp_path)
    plan = probe(train_model)
    assert "blockwise attention" in log_of(plan)
    assert_same_gradients(train_model, plan, reference)
    assert blockwise_calls.called


@pytest.mark.parametrize("kernels", ["auto", "none"])
def test_torchs_kernel_stands_in_for_blockwise_attention_that_is_wrong_or_turned_off(
    kernels, base, tmp_path, blockwise_calls, monkeypatch
):
    monkeypatch.setattr(blockwise_attention, "matmul", lambda inputs, weight: 1.1 * inputs @ weight.T)
    train_model = perturbed(base("llama"), model={"attention": "flash"}, training={"kernels": kernels})
    reference = reference_of(train_model, base("llama"), tmp_path)
    plan = probe(train_model)
    assert plan.varlen_attention
    assert ("Turned off blockwise attention" in str(plan.notices)) == (kernels == "auto")
    assert_same_gradients(train_model, plan, reference)
    assert not blockwise_calls.called


@pytest.mark.parametrize(
    ("sections", "note"),
    [
        ({"lora": {"bias": "all", "rslora": True}}, ALL),
        ({"lora": {"modulesToSave": ["lm_head", "norm"], "targets": ["v_proj"]}}, ALL),
        ({"lora": {"dora": True}}, ALL),
        ({"training": {"gradientCheckpointing": True}}, ALL),
        ({"data": {"packing": False}}, "data.packing is off"),
        ({"model": {"attention": "eager"}}, "model.attention is eager"),
        ({"training": {"kernels": "none"}}, "No optimizations"),
    ],
)
def test_an_option_learns_the_same(sections, note, base, tmp_path):
    train_model = perturbed(base("llama"), **sections)
    reference = reference_of(train_model, base("llama"), tmp_path)
    plan = probe(train_model)
    assert note in log_of(plan)
    assert_same_gradients(train_model, plan, reference)


def test_bfloat16_is_as_near_to_float32_as_without_optimizations(base):
    def gradient(dtype, kernels):
        train_model = perturbed(base("llama"), model={"dtype": dtype}, training={"kernels": kernels})
        return gradient_of(train_model, probe(train_model), examples())

    exact = gradient("float32", "none")
    unoptimized = gradient("bfloat16", "none")
    assert (gradient("bfloat16", "auto") - exact).norm() < 1.5 * (unoptimized - exact).norm()


def test_dropout_draws_as_peft_does_and_for_each_example(base):
    def plan_and_gradient(kernels):
        train_model = perturbed(base("llama"), lora={"dropout": 0.3}, training={"kernels": kernels})
        plan = probe(train_model)
        torch.manual_seed(0)
        return plan, gradient_of(train_model, plan, examples())

    plan, ours = plan_and_gradient("auto")
    _, theirs = plan_and_gradient("none")
    assert "No prefix is shared: lora.dropout" in log_of(plan)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_none_leaves_the_model_as_transformers_and_peft_made_it(base):
    train_model = perturbed(base("llama"), training={"kernels": "none"})
    plan = probe(train_model)
    assert not [module for module in train_model.modules() if "forward" in vars(module)]
    assert attention_implementation(train_model.model) == "sdpa"
    assert plan.logit_transform is None
    assert not plan.shared_prefixes


def test_a_head_that_does_more_than_its_config_says_is_not_replaced(base):
    def clamp_logits(_model, _inputs, output):
        output.logits = output.logits.clamp(max=60)

    train_model = perturbed(base("llama"))
    train_model.model.register_forward_hook(clamp_logits)
    assert "The head is the model's own" in log_of(probe(train_model))


@pytest.fixture(scope="module")
def profiled(base):
    """Returns a function from the method to the micro-batch, and the profiler's events of a pass over it."""

    @cache
    def profile_pass(method):
        train_model = perturbed(base("llama"), method=method)
        plan = probe(train_model)
        with torch.profiler.profile(record_shapes=True) as profile:
            loss_of(train_model, plan, examples()).backward()
        return batch_of(train_model, plan, examples()), profile.events()

    return profile_pass


def test_no_tensor_holds_all_logits_or_all_pairs_of_tokens(profiled):
    batch, events = profiled("lora")
    tokens = batch.input_ids.shape[1]
    shapes = {tuple(shape) for event in events for shape in event.input_shapes if shape}
    assert tokens == 9 + 5 + 6 + 10 + 149 + 2 + 1 + 9
    assert len(batch.targets) > 64
    assert max(shape[0] for shape in shapes if shape[1:] == (262,)) == 64
    assert (tokens, tokens) not in {shape[-2:] for shape in shapes}


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_pass_reads_no_value_back_to_the_host(method, profiled):
    _, events = profiled(method)
    operators = {event.name for event in events}
    assert "aten::_local_scalar_dense" not in operators
    assert "aten::nonzero" not in operators


def varlen_attn_on_cpu(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa=False):
    """Follows FlashAttention's rule for sequences of several lengths, which torch has only for GPUs."""
    query_lengths = cu_q.diff().tolist()
    key_lengths = cu_k.diff().tolist()
    left_window, right_window = window_size
    assert max(query_lengths) == max_q
    assert max(key_lengths) == max_k
    assert cu_q.dtype == torch.int32
    assert right_window == 0
    outputs = []
    for q, k, v in zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True):
        distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        mask = (distance >= 0) & ((distance <= left_window) | (left_window < 0))
        by_head = (tensor.transpose(0, 1) for tensor in (q, k, v))
        output = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=enable_gqa)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3"])
def test_flash_attention_is_passed_the_right_boundaries(family, base, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "has_flash_attention", lambda *_: True)
    monkeypatch.setattr(attention, "varlen_attn", varlen_attn_on_cpu)
    train_model = perturbed(base(family))
    reference = reference_of(train_model, base(family), tmp_path)
    plan = probe(train_model)
    assert ALL in log_of(plan)
    assert_same_gradients(train_model, plan, reference)


def test_liger_is_refused_on_a_cpu(tiny_model):
    with pytest.raises(JobError, match="liger needs a GPU"):
        probe(load_train_model(tiny_model, training={"kernels": "liger"}))
