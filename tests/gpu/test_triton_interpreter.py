"""Triton's kernels on the simulated GPU: their values, their counts, and what a real GPU would refuse."""

import pytest
import torch

from tests.kit import gpus

pytestmark = [gpus.simulated_only, pytest.mark.usefixtures("with_triton")]


def multiply(left, right, product, size=100):
    from tests.kit.triton_example import multiply_kernel

    multiply_kernel[(4,)](left, right, product, size, block=32)


def test_a_kernel_rounds_as_torch_does_and_counts_as_one_launch_with_its_bytes(monkeypatch):
    from simulated_cuda import host

    left, right = torch.randn(2, 100, device="cuda", dtype=torch.bfloat16)
    expected = left * right
    seen = []
    monkeypatch.setattr(host, "watchers", [lambda name, moved: seen.append((name, sum(size for _, size in moved)))])
    multiply(left, right, left)
    assert seen == [("multiply_kernel", 3 * 200)]
    assert left.equal(expected)


def test_a_kernel_cannot_reach_the_host_or_beyond_its_tensors():
    values = torch.ones(100, device="cuda")
    with pytest.raises(ValueError, match="cpu tensor"):
        multiply(values, values.cpu(), values)
    with pytest.raises(Exception, match="illegal memory access"):
        multiply(values, values, values, size=101)
