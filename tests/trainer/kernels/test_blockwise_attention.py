"""Blockwise attention against torch's attention with an explicit mask, in float64."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from tunelet_trainer.kernels import blockwise_attention as blockwise
from tunelet_trainer.kernels import self_check


def plain(query, key, value, scale, window):
    positions = torch.arange(key.shape[1])
    distances = positions[-query.shape[1] :, None] - positions
    visible = (distances >= 0) & (distances < (window or torch.inf))
    by_head = (states.double().transpose(1, 2) for states in (query, key, value))
    return scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True).transpose(1, 2).float()


def results(attention, shapes):
    """Returns the output and the gradients, and checks that the inputs are left as they were."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    inputs = [random(shape, requires_grad=True) for shape in shapes]
    before = [tensor.detach().clone() for tensor in inputs]
    output = attention(*inputs)
    gradients = torch.autograd.grad(output, inputs, random(output.shape))
    assert all(map(torch.equal, inputs, before))
    return [output, *gradients]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    batch=st.integers(1, 2),
    queries=st.integers(1, 400),
    shared=st.integers(0, 150),
    key_heads=st.integers(1, 2),
    heads_per_key=st.sampled_from([1, 3, 16]),
    scale=st.sampled_from([None, 1.0]),
    window=st.none() | st.integers(1, 300),
)
def test_output_and_gradients_are_torchs(batch, queries, shared, key_heads, heads_per_key, scale, window):
    key_shape = (batch, shared + queries, key_heads, 8)
    shapes = [(batch, queries, key_heads * heads_per_key, 8), key_shape, key_shape]
    ours = results(partial(blockwise.blockwise_attention, scale=scale, window=window), shapes)
    theirs = results(partial(plain, scale=scale, window=window), shapes)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [None, 100])
def test_what_is_saved_grows_with_the_length_and_not_with_its_square(window):
    def saved_elements(tokens):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            blockwise.blockwise_attention(*torch.randn(3, 1, tokens, 2, 8, requires_grad=True), None, window)
        return sum(sizes)

    assert saved_elements(1000) == 2 * saved_elements(500) > 0


def test_the_self_check_finds_a_wrong_result_although_its_examples_are_short(monkeypatch):
    monkeypatch.setattr(blockwise, "is_available", lambda _device: True)
    arguments = self_check.ATTENTION, self_check.Widths(head=8, heads_per_key=1), torch.device("cpu"), torch.float32
    assert self_check.fault(*arguments) is None
    monkeypatch.setattr(blockwise, "matmul", lambda inputs, weight: 1.1 * inputs @ weight.T)
    assert "differs from plain torch" in self_check.fault(*arguments)
