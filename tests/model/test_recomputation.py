from itertools import count

import torch
from torch import nn

from tunelet_model.activation_checkpointing import checkpoint_activations
from tunelet_model.recomputation import without_recomputation


class Scaled(nn.Module):
    """Multiplies by the next of 2, 3, 4 and so on, twice, so a result that is computed again shows in the gradient."""

    def __init__(self):
        super().__init__()
        self.factors = count(2)
        self.passes = 0

    def forward(self, value):
        self.passes += 1
        for _ in range(2):
            value = value * without_recomputation(lambda: torch.tensor(next(self.factors)))
        return value


def test_each_recomputation_gets_the_results_of_its_own_forward_pass():
    module = Scaled()
    checkpoint_activations(module)
    values = torch.ones(2, requires_grad=True)
    (module(values[0]) + module(values[1])).backward()
    assert module.passes == 4
    assert values.grad.tolist() == [2 * 3, 4 * 5]


def test_nested_checkpoints_compute_a_result_once():
    inner = Scaled()
    outer = nn.Sequential(inner, Scaled())
    checkpoint_activations(inner)
    checkpoint_activations(outer)
    value = torch.ones((), requires_grad=True)
    outer(value).backward()
    assert inner.passes == 3
    assert value.grad == 6 * 6
