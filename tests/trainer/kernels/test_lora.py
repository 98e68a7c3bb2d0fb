"""Fused LoRA: which layers share a product, and how long a cast factor is kept. test_plan.py compares it with peft."""

import numpy as np
import pytest
import torch

from tests.kit.train_model import gradient_of, load_train_model, perturb, probe
from tunelet_data.example import Example
from tunelet_trainer.kernels import lora

EXAMPLES = [Example(np.arange(6, 20, dtype=np.int32), np.arange(14) > 3)]


def probed(folder, **sections):
    train_model = perturb(load_train_model(folder, **sections), 0.05)
    return train_model, probe(train_model)


@pytest.fixture
def casts(monkeypatch):
    """Receives the number of layers in each call of `cast_factors`."""
    sizes = []
    cast_factors = lora.cast_factors

    def counted(layers, dtype):
        sizes.append(len(layers))
        return cast_factors(layers, dtype)

    monkeypatch.setattr(lora, "cast_factors", counted)
    return sizes


@pytest.mark.parametrize(
    ("settings", "layer"),
    [({}, [3, 1, 2, 1]), ({"targets": ["q_proj", "v_proj", "up_proj"]}, [2, 1]), ({"dropout": 0.1}, [1] * 7)],
)
def test_layers_with_one_input_are_computed_together_unless_each_has_its_dropout(settings, layer, tiny_model, casts):
    model_and_plan = probed(tiny_model, lora=settings)
    casts.clear()
    gradient_of(*model_and_plan, EXAMPLES)
    assert casts == 2 * layer


def test_a_layer_that_gets_another_input_than_expected_computes_its_own_output(tiny_model):
    train_model, _ = probed(tiny_model)
    mlp = train_model.model.model.layers[0].mlp
    first, second = torch.randn(2, 1, 3, 32)
    mlp.gate_proj(first)
    torch.testing.assert_close(mlp.up_proj(second), type(mlp.up_proj).forward(mlp.up_proj, second))


def test_a_factor_is_cast_once_in_a_step_and_again_in_the_next(tiny_model, casts):
    sections = {"model": {"dtype": "bfloat16"}, "training": {"gradientCheckpointing": True}}
    train_model, plan = probed(tiny_model, **sections)
    for _ in range(2):
        casts.clear()
        with lora.keeping_casts(train_model.model):
            gradient_of(train_model, plan, EXAMPLES)
            train_model.zero_grad()
            kept = gradient_of(train_model, plan, EXAMPLES)
        assert sum(casts) == 14
        train_model.zero_grad()
        assert gradient_of(train_model, plan, EXAMPLES).equal(kept)
        perturb(train_model, 0.05)
