"""Liger's kernels, which `kernels: auto` uses on a GPU. On the simulated one, Triton's interpreter runs them."""

import json
from functools import cache

import numpy as np
import pytest
import torch

from tests.kit import gang, gpus, reference, results, tiny, triton
from tests.kit.train_model import gradient_of, load_train_model, log_of, perturb, probe, scores_of
from tunelet_data.example import Example
from tunelet_model.tiled_mlp import tile_mlps
from tunelet_trainer.kernels import liger, self_check
from tunelet_trainer.kernels.installed import has_liger
from tunelet_trainer.kernels.self_check import LIGER_FLOAT32_NORMS, LIGER_HEAD, LIGER_NORMS, LIGER_ROPE, LIGER_SWIGLU

GPU = torch.device("cuda", 0)
KERNELS = [LIGER_HEAD, LIGER_NORMS, LIGER_FLOAT32_NORMS, LIGER_SWIGLU, LIGER_ROPE]
EXAMPLES = [Example(np.array(ids, np.int32), np.arange(len(ids)) > 0) for ids in ([0, 9, 8, 7, 30], [0, 9, 50, 60])]
fault = cache(self_check.fault)


@pytest.fixture
def with_liger(with_triton, monkeypatch):
    if not has_liger():
        pytest.skip("needs tunelet[liger]")
    monkeypatch.setattr(self_check, "fault", fault)
    if gpus.IS_SIMULATED:
        monkeypatch.setattr(self_check, "_MANY_VECTORS", 3)  # The interpreter needs 13 s for them.


def probed(folder, dtype="float32", kernels="auto", training=None, **sections):
    training = {"kernels": kernels} | (training or {})
    train_model = perturb(load_train_model(folder, GPU, model={"dtype": dtype}, training=training, **sections), 0.05)
    return train_model, probe(train_model)


def liger_kernels(plan):
    return {name for name in KERNELS if name in plan.log_lines[0]}


@pytest.mark.usefixtures("with_liger")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_kernel_stays_under_half_the_tolerance(dtype):
    widths = self_check.Widths(hidden=96, intermediate=200, head=24, heads_per_key=3)
    for name in KERNELS:
        assert self_check.difference(name, widths, GPU, dtype) < self_check.TOLERANCES[dtype] / 2, name


@pytest.mark.usefixtures("with_liger")
@pytest.mark.parametrize(
    ("family", "settings", "sections", "expected"),
    [
        ("llama", {}, {"data": {"packing": False}}, {LIGER_SWIGLU, LIGER_ROPE}),
        ("llama", {}, {"kernels": "liger", "method": "full"}, {LIGER_NORMS, LIGER_SWIGLU, LIGER_ROPE}),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 2.0}, {}, {LIGER_FLOAT32_NORMS, LIGER_ROPE}),
        ("phi3", {"partial_rotary_factor": 0.5}, {}, {LIGER_ROPE}),
        ("cohere", {"logit_scale": 0.5}, {}, {LIGER_SWIGLU}),  # Its RoPE pairs neighbouring channels.
    ],
)
def test_a_family_gets_the_kernels_that_compute_what_it_does(family, settings, sections, expected, tmp_path):
    folder = tiny.save_model(tmp_path, family, num_hidden_layers=1, **settings)
    fused = probed(folder, **sections)
    plain = probed(folder, **sections | {"kernels": "none"})
    assert liger_kernels(fused[1]) == {LIGER_HEAD, *expected}
    assert not liger_kernels(plain[1])
    exact = gradient_of(*plain, EXAMPLES)
    assert (gradient_of(*fused, EXAMPLES) - exact).norm() < 1e-4 * exact.norm()
    with torch.no_grad():
        torch.testing.assert_close(scores_of(*fused, EXAMPLES), scores_of(*plain, EXAMPLES))


@pytest.mark.usefixtures("with_liger")
def test_in_bfloat16_a_tiled_pass_is_as_near_to_the_exact_one_and_never_synchronizes(saved):
    folder = saved("llama", initializer_range=0.1)
    exact = gradient_of(*probed(folder, kernels="none"), EXAMPLES)
    unoptimized = gradient_of(*probed(folder, "bfloat16", "none"), EXAMPLES)
    fused = probed(folder, "bfloat16", training={"gradientCheckpointing": True})
    tile_mlps(fused[0].model, fixed_tiles=2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradient = gradient_of(*fused, EXAMPLES)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (gradient - exact).norm() < 1.5 * (unoptimized - exact).norm()


@gpus.simulated_only
@pytest.mark.usefixtures("with_liger")
def test_only_the_patched_model_launches_the_kernels_also_when_it_generates(tiny_model):
    from simulated_cuda import host

    def generate(train_model):
        host.reset_counters()
        prompts = torch.tensor([[0, 9, 8], [1, 0, 50]], device=GPU)
        with train_model.evaluating():
            tokens = train_model.model.generate(prompts, attention_mask=prompts != 1, max_new_tokens=3, do_sample=False)
        return tokens.tolist(), host.launches["_triton_rope_strided"], host.launches["_swiglu_forward_kernel"]

    fused, _ = probed(tiny_model, data={"packing": False})
    plain, _ = probed(tiny_model, kernels="none")
    tokens, *launches = generate(fused)
    assert launches == [6, 6]
    assert generate(plain) == (tokens, 0, 0)


@pytest.mark.usefixtures("with_liger")
@pytest.mark.parametrize(("kernel", "function"), [(LIGER_ROPE, "rope"), (LIGER_HEAD, "cross_entropy")])
def test_a_wrong_kernel_is_turned_off_alone(kernel, function, tiny_model, monkeypatch):
    correct = getattr(liger, function)
    monkeypatch.setattr(liger, function, lambda first, *others: correct(first * 1.1, *others))
    monkeypatch.setattr(self_check, "fault", fault.__wrapped__)
    train_model, plan = probed(tiny_model)
    assert f"Turned off {kernel}: " in log_of(plan)
    assert liger_kernels(plan) == {LIGER_HEAD, LIGER_SWIGLU, LIGER_ROPE} - {kernel}
    exact = gradient_of(*probed(tiny_model, kernels="none"), EXAMPLES)
    assert (gradient_of(train_model, plan, EXAMPLES) - exact).norm() < 1e-4 * exact.norm()


def with_ligers_kernels():
    """In a worker: has the job fail unless it uses them."""
    triton.add_to_path()

    def check(trainer):
        assert liger_kernels(trainer.train_step.kernels) == {LIGER_HEAD, LIGER_SWIGLU, LIGER_ROPE}

    gang.before_step(1, check)


@pytest.mark.slow
def test_a_sharded_job_with_activation_checkpointing_learns_what_peft_does(tmp_path):
    if not (gpus.IS_SIMULATED or has_liger()):
        pytest.skip("needs tunelet[liger]")
    model_dir = tiny.save_model(tmp_path / "model", num_hidden_layers=1)
    targets = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"]
    plain = reference.adapted(reference.base(model_dir), tmp_path / "start", target_modules=targets)
    chats = [[{"role": "user", "content": word}, {"role": "assistant", "content": word.upper()}] for word in "abc"]
    training = gang.TRAINING | {"maxSteps": 2, "globalBatchSize": 3, "microBatchTokens": 16}
    sections = {
        "model": {"dtype": "float32"},
        "lora": {"targets": targets, "initFrom": str(tmp_path / "start")},
        "training": training | {"gradientCheckpointing": True},
        "parallel": gpus.layout("fsdp", 2),
    }
    data = tmp_path / "train.jsonl"
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    final = gang.train(tmp_path, model_dir, data, with_ligers_kernels, **sections) / "final"
    results.assert_same_steps(results.metrics(final), reference.fit(plain, chats, training))
    results.assert_same_adapter(results.tensors(final), reference.adapter_of(plain))
