"""The optimizations that only a GPU uses, against transformers and peft on the same GPU."""

import numpy as np
import pytest
import torch

from tests.kit import tiny
from tests.kit.train_model import gradient_of, load_train_model, perturb, probe
from tunelet_data.example import Example
from tunelet_trainer.kernels.installed import has_liger, has_triton

GPU = torch.device("cuda", 0)
FAMILIES = {"llama": {}, "mistral": {"sliding_window": 6}, "mixtral": {}, "deepseek_v3": {"qk_rope_head_dim": 8}}


def examples():
    rng = np.random.RandomState(0)
    prefix, more, a, b, long = (rng.randint(6, 262, size) for size in (9, 5, 7, 3, 150))
    pieces = [(prefix, more, a), (prefix, long), (prefix, more, b), (b, a)]
    token_ids = [np.concatenate(parts).astype(np.int32) for parts in pieces]
    return [Example(ids, np.arange(len(ids)) >= 4) for ids in token_ids]


def probed(folder, dtype, kernels):
    train_model = load_train_model(folder, GPU, model={"dtype": dtype}, training={"kernels": kernels})
    perturb(train_model, 0.05)
    return train_model, probe(train_model)


def gradient(folder, dtype, kernels):
    return gradient_of(*probed(folder, dtype, kernels), examples())


@pytest.mark.parametrize("kernels", ["auto", "liger"] if has_liger() else ["auto"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_as_near_to_the_exact_one_as_without_optimizations(family, kernels, tmp_path):
    settings = {"initializer_range": 0.1, **FAMILIES[family]}
    folder = tiny.save_model(tmp_path / "float32", family, **settings)
    exact = gradient(folder, "float32", "none")
    assert (gradient(folder, "float32", kernels) - exact).norm() < 1e-4 * exact.norm()

    # Every token goes to every expert, or one routing decision that rounding flips would outweigh all else.
    if family in tiny.MIXTURES:
        folder = tiny.save_model(tmp_path / "bfloat16", family, num_experts_per_tok=4, **settings)
        exact = gradient(folder, "float32", "none")
    unoptimized = gradient(folder, "bfloat16", "none")
    assert (gradient(folder, "bfloat16", kernels) - exact).norm() < 1.5 * (unoptimized - exact).norm()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_pass_calls_flash_attention_once_a_layer_and_never_synchronizes(family, saved):
    if family == "mixtral" and torch.cuda.get_device_capability()[0] not in (9, 10) and not has_triton():
        pytest.skip("on this GPU, torch's grouped matmul is a loop on the host")
    train_model, plan = probed(saved(family), "bfloat16", "auto")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            gradient_of(train_model, plan, examples())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum(event.name == "aten::_flash_attention_forward" for event in profile.events()) == 2
