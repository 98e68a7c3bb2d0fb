"""A kernel that is wrong on this device is turned off before the first step, and the job learns what it should."""

import os
from functools import partial

import numpy as np
import pytest
import torch

from tests.kit import gang, gpus, reference, results, tiny
from tests.kit.gang import TRAINING
from tests.kit.train_model import load_train_model, loss_of, probe
from tunelet_data.example import Example
from tunelet_model import grouped_matmul, moe
from tunelet_trainer.kernels import attention, lora, self_check

GPU = torch.device("cuda", 0)
WIDTHS = self_check.Widths(hidden=256, intermediate=512) if gpus.IS_SIMULATED else self_check.Widths()
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize("dtype", self_check.TOLERANCES, ids=str)
def test_correct_kernels_stay_under_half_the_tolerance(dtype):
    for name in self_check.applicable(GPU, dtype):
        assert self_check.difference(name, WIDTHS, GPU, dtype) < self_check.TOLERANCES[dtype] / 2, name


def with_wrong_gradient(function):
    """Returns the function with the same values, and a gradient for its first argument that is 10% too large."""
    return lambda first, *others, **options: function(first * 1.1 - first.detach() * 0.1, *others, **options)


def break_a_kernel(name):
    """Makes the kernel wrong on the last rank only."""
    if int(os.environ["RANK"]) != int(os.environ["WORLD_SIZE"]) - 1:
        return

    def refuse(*_):
        raise RuntimeError("ptxas fatal: Unsupported .version")

    if name == self_check.ATTENTION:
        attention.scaled_dot_product_attention = with_wrong_gradient(attention.scaled_dot_product_attention)
    elif name == self_check.GROUPED_MATMUL:
        grouped_matmul.grouped_mm = with_wrong_gradient(grouped_matmul.grouped_mm)
    elif name == self_check.NORMS:
        torch.rms_norm = refuse
    elif name == self_check.LORA:
        lora.add_matmul = lambda total, _inputs, _weight: total
    else:
        torch.Tensor.expm1 = torch.Tensor.exp


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "name", "ranks", "notice"),
    [
        (self_check.ATTENTION, "ddp", 1, "it differs from plain torch by 10.0%"),
        (self_check.GROUPED_MATMUL, "fsdp+ep2", 2, "it fails the self-check on another rank"),
        (self_check.NORMS, "ddp", 1, "it fails with RuntimeError: ptxas fatal"),
        (self_check.LORA, "ddp", 1, "it differs from plain torch"),
        (self_check.HEAD, "zero3", 1, "it differs from plain torch"),
    ],
)
def test_a_wrong_kernel_is_turned_off(kernel, name, ranks, notice, saved, tiny_data, tmp_path):
    model_dir = saved("mixtral", initializer_range=0.05)
    targets = ["q_proj", "v_proj"]
    plain = reference.adapted(
        reference.base(model_dir), tmp_path / "start", target_modules=targets, target_parameters=STACKS
    )
    sections = {
        "model": {"dtype": "float32", "attention": "flash"},
        "lora": {"targets": targets, "experts": True, "initFrom": str(tmp_path / "start")},
        "parallel": gpus.layout(name, ranks),
    }
    report = gang.run(tmp_path, model_dir, tiny_data, partial(break_a_kernel, kernel), **sections)

    (found,) = report.notices
    assert found.startswith(f"Turned off {kernel}: ")
    assert notice in found
    final = tmp_path / "out/final"
    results.assert_same_steps(results.metrics(final), reference.fit(plain, tiny.conversations(), TRAINING))
    results.assert_same_adapter(results.tensors(final), reference.adapter_of(plain))


@gpus.simulated_only
def test_flash_attention_with_a_wrong_backward_pass_is_caught(monkeypatch):
    from simulated_cuda import kernels

    correct = kernels.OWN["_flash_attention_backward"]

    def without_the_window(*arguments, **options):
        return correct(*arguments, **options | {"window_size_left": -1})

    monkeypatch.setitem(kernels.OWN, "_flash_attention_backward", without_the_window)
    assert "differs from plain torch" in self_check.fault(self_check.ATTENTION, WIDTHS, GPU, torch.bfloat16)


@gpus.simulated_only
def test_on_blackwell_an_expert_without_tokens_gets_a_gradient_of_zero(capability):
    capability(100)
    inputs = torch.randn(8, 16, device=GPU, dtype=torch.bfloat16)
    weights = torch.randn(3, 16, 16, device=GPU, dtype=torch.bfloat16, requires_grad=True)
    ends = torch.tensor([3, 3, 8], device=GPU, dtype=torch.int32)

    def gradient(output):
        return torch.autograd.grad(output, weights, torch.ones_like(output))[0]

    assert gradient(torch._grouped_mm(inputs, weights.mT, ends))[1].isnan().all()
    expected = gradient(grouped_matmul.matmul_by_expert(inputs, weights, ends))
    assert gradient(grouped_matmul.grouped_matmul(inputs, weights, ends)).equal(expected)


@gpus.simulated_only
@pytest.mark.parametrize("compute_capability", [90, 100])
def test_experts_that_transformers_computes_get_finite_gradients(compute_capability, saved, capability, monkeypatch):
    monkeypatch.setattr(moe, "plain_experts", lambda _model: {})  # As if they had a layout that we do not know.
    capability(compute_capability)
    model_dir = saved("gpt_oss", num_local_experts=32, num_experts_per_tok=1, head_dim=8, initializer_range=0.05)
    train_model = load_train_model(model_dir, GPU, method="full").bfloat16()
    plan = probe(train_model)
    loss_of(train_model, plan, [Example(np.arange(6, 16, dtype=np.int32), np.arange(10) > 0)]).backward()
    for name, parameter in train_model.named_parameters():
        assert parameter.grad.isfinite().all(), name
