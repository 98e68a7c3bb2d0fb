"""The routed experts' Triton kernels: their values, and jobs that use them, against plain torch and peft."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from tests.kit import gang, gpus, reference, results, triton
from tests.kit.gang import TRAINING
from tests.kit.train_model import gradient_of, load_train_model, log_of, perturb, probe
from tunelet_data.example import Example
from tunelet_model import routing
from tunelet_model.grouped_matmul import matmul_by_expert
from tunelet_trainer.kernels import experts, self_check

GPU = torch.device("cuda", 0)
KERNELS = [self_check.ROUTING, self_check.EXPERT_SWIGLU, self_check.TRITON_MATMUL]
EXAMPLES = [Example(np.arange(6, 6 + size, dtype=np.int32) * 7, np.arange(size) > 0) for size in (9, 4)]


def small_integers(*shape, dtype):
    """Their products and sums are exact in float32, so a right kernel has exactly the reference's result."""
    return torch.randint(-3, 4, shape).to(GPU, dtype).requires_grad_()


def with_gradients(function, inputs):
    output = function(*inputs)
    grad_output = torch.arange(output.numel(), device=GPU).view(output.shape) % 5 - 2
    return output, *torch.autograd.grad(output, inputs, grad_output.to(output.dtype))


def assert_exact(fused, plain, inputs):
    expected = with_gradients(plain, [tensor.detach().float().requires_grad_() for tensor in inputs])
    for ours, theirs in zip(with_gradients(fused, inputs), expected, strict=True):
        assert ours.equal(theirs.to(ours.dtype))


@pytest.mark.usefixtures("with_triton")
@pytest.mark.parametrize(
    ("dtype", "counts", "in_features", "out_features", "is_transposed"),
    [
        (torch.bfloat16, [0, 129, 0, 0, 1, 128, 0], 72, 136, False),
        (torch.float16, [3, 0, 70], 130, 3, True),
        (torch.float32, [700], 8, 65, False),
    ],
    ids=str,
)
def test_the_grouped_matmul(dtype, counts, in_features, out_features, is_transposed):
    ends = torch.tensor(counts, device=GPU).cumsum(0, dtype=torch.int32)
    inputs = small_integers(sum(counts), in_features, dtype=dtype)
    weights = small_integers(len(counts), out_features, in_features, dtype=dtype)
    if is_transposed:
        weights = weights.mT.contiguous().mT
    assert_exact(partial(experts.triton_matmul, ends=ends), partial(matmul_by_expert, ends=ends), [inputs, weights])


@pytest.mark.usefixtures("with_triton")
@pytest.mark.parametrize(
    ("dtype", "weights_dtype", "top_k", "width"),
    [(torch.bfloat16, torch.float32, 6, 1100), (torch.float16, torch.float16, 1, 24)],
    ids=str,
)
def test_the_gather_and_the_weighted_sum(dtype, weights_dtype, top_k, width):
    tokens = 7
    by_expert = routing.Permutation.sorting(torch.randint(5, (tokens * top_k,)).to(GPU) * 2)
    kernels = experts.triton_routing_kernels()
    assert_exact(
        lambda hidden: routing.gather(hidden, by_expert, kernels),
        lambda hidden: hidden.repeat_interleave(top_k, 0)[by_expert.order],
        [small_integers(tokens, width, dtype=dtype)],
    )
    assert_exact(
        lambda rows, weights: routing.combine(rows, weights, by_expert, kernels),
        lambda rows, weights: (rows[by_expert.inverse].view(tokens, top_k, -1) * weights[..., None]).sum(1),
        [small_integers(tokens * top_k, width, dtype=dtype), small_integers(tokens, top_k, dtype=weights_dtype)],
    )


@pytest.mark.usefixtures("with_triton")
@pytest.mark.parametrize(
    ("sm", "dtype", "sections"),
    [(80, "bfloat16", {"lora": {"experts": True}}), (89, "bfloat16", {"method": "full"}), (90, "float16", {})],
)
def test_a_pass_never_waits_for_the_device(sm, dtype, sections, saved, capability):
    capability(sm)
    train_model = load_train_model(saved("mixtral", num_hidden_layers=1), GPU, model={"dtype": dtype}, **sections)
    plan = probe(train_model)
    assert not plan.notices
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradient = gradient_of(train_model, plan, EXAMPLES)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gradient.isfinite().all()


@pytest.mark.usefixtures("with_triton")
@pytest.mark.parametrize(
    ("family", "sections", "used"),
    [
        ("llama4_text", {"lora": {"experts": True, "rank": 3}}, KERNELS),
        ("gpt_oss", {"method": "full"}, [self_check.ROUTING, self_check.TRITON_MATMUL]),  # Its gate is clamped.
        ("mixtral", {"parallel": {"expertsOnCpu": True}}, [self_check.ROUTING]),
    ],
)
def test_each_layout_of_experts_gets_the_gradient_of_plain_torch(family, sections, used, saved):
    folder = saved(family, num_hidden_layers=1, num_local_experts=4, num_experts_per_tok=2, head_dim=8)

    def gradient(kernels):
        settings = sections | {"model": {"dtype": "float32"}, "training": {"kernels": kernels}}
        train_model = load_train_model(folder, GPU, **settings)
        plan = probe(perturb(train_model, 0.05))
        return gradient_of(train_model, plan, EXAMPLES), [name for name in KERNELS if name in log_of(plan)]

    exact, used_by_none = gradient("none")
    fused, used_by_auto = gradient("auto")
    assert not used_by_none
    assert used_by_auto == used
    assert (fused - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.usefixtures("with_triton")
def test_wrong_kernels_are_turned_off(saved, monkeypatch):
    from tunelet_trainer.kernels import triton_grouped_matmul, triton_routing

    def too_large(function):
        return lambda first, *others: function(first * 1.1, *others)

    monkeypatch.setattr(triton_routing, "weighted_sum_backward", too_large(triton_routing.weighted_sum_backward))
    monkeypatch.setattr(triton_grouped_matmul, "weight_gradient", too_large(triton_grouped_matmul.weight_gradient))
    monkeypatch.setattr(experts, "swiglu", too_large(experts.swiglu))

    def gradient(kernels):
        sections = {"method": "full", "model": {"dtype": "float32"}, "training": {"kernels": kernels}}
        train_model = load_train_model(saved("mixtral", num_hidden_layers=1), GPU, **sections)
        plan = probe(train_model)
        return gradient_of(train_model, plan, EXAMPLES), plan.notices

    exact, _ = gradient("none")
    found, notices = gradient("auto")
    assert [notice.partition(":")[0] for notice in notices] == [f"Turned off {name}" for name in KERNELS]
    assert (found - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.slow
def test_a_sharded_job_learns_what_plain_peft_learns(saved, tmp_path):
    model_dir = saved("mixtral", num_hidden_layers=1, initializer_range=0.05)
    targets = ["q_proj", "v_proj"]
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    start = tmp_path / "start"
    plain = reference.adapted(reference.base(model_dir), start, target_modules=targets, target_parameters=stacks)
    chats = [[{"role": "user", "content": "?"}, {"role": "assistant", "content": text}] for text in ("red", "north")]
    data = tmp_path / "train.jsonl"
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    training = TRAINING | {"maxSteps": 2, "globalBatchSize": 2}
    sections = {
        "model": {"dtype": "float32"},
        "lora": {"targets": targets, "experts": True, "initFrom": str(start)},
        "parallel": gpus.layout("fsdp+ep2", 2),
        "training": training | {"gradientCheckpointing": True},
    }
    report = gang.run(tmp_path, model_dir, data, use_triton, **sections)

    assert not report.notices
    final = tmp_path / "out/final"
    results.assert_same_steps(results.metrics(final), reference.fit(plain, chats, training))
    results.assert_same_adapter(results.tensors(final), reference.adapter_of(plain))


def use_triton():
    """In a worker: puts Triton on the path, and fails unless the experts' kernels are chosen."""

    def check(trainer):
        log = log_of(trainer.train_step.kernels)
        assert all(name in log for name in KERNELS), log

    triton.add_to_path()
    gang.before_step(1, check)
