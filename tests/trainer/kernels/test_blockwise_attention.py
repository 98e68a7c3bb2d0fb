"""Blockwise attention against torch's attention with an explicit mask, in float64."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from tunelet_pod.environment import ONEDNN_CACHE_CAPACITY
from tunelet_trainer.kernels import blockwise_attention as blockwise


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
def test_what_is_kept_for_the_backward_pass_grows_with_the_length_and_activation_checkpointing_drops_it(window):
    def kept_elements(tokens):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            output = blockwise.blockwise_attention(*torch.randn(3, 1, tokens, 2, 8, requires_grad=True), None, window)
        assert all(isinstance(value, float | int | None) for value in vars(output.grad_fn).values())
        return sum(sizes)

    assert kept_elements(1000) == 2 * kept_elements(500) > 0


def test_the_shapes_of_a_long_row_leave_room_in_the_cache_of_onednn(monkeypatch):
    shapes = set()

    def matmul(inputs, weight):
        shapes.add((inputs.flatten(0, -2).shape, weight.shape, weight.is_contiguous()))
        return inputs @ weight.T

    monkeypatch.setattr(blockwise, "matmul", matmul)
    key_shape = (1, 2000, 1, 8)
    results(partial(blockwise.blockwise_attention, scale=None, window=None), [(1, 1970, 16, 8), key_shape, key_shape])
    assert len(shapes) < ONEDNN_CACHE_CAPACITY
