"""The kernels' matmuls through oneDNN, also on a CPU where a job would leave them to MKL."""

import pytest
import torch

from tests.kit import tiny
from tunelet_model import onednn
from tunelet_model.grouped_matmul import matmul_by_expert
from tunelet_trainer.kernels import experts, self_check

CPU = torch.device("cpu")

pytestmark = pytest.mark.skipif(not onednn.supports(CPU, torch.float32), reason="needs oneDNN")


@pytest.mark.parametrize(("capability", "is_faster"), [("AVX2", False), ("AVX512", True)])
def test_float32_goes_through_onednn_only_with_avx512(capability, is_faster, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert onednn.is_faster.__wrapped__(CPU, torch.float32) == is_faster


@pytest.mark.parametrize("name", [self_check.ONEDNN, self_check.LORA, self_check.HEAD])
def test_a_kernel_matches_plain_torch(name, monkeypatch):
    monkeypatch.setattr(onednn, "is_faster", onednn.supports)
    assert self_check.fault(name, self_check.Widths(hidden=64, intermediate=128), CPU, torch.float32) is None


def test_the_experts_match_plain_torch(monkeypatch):
    monkeypatch.setattr(onednn, "is_faster", onednn.supports)
    model = tiny.model("mixtral")
    experts.patch_onednn(model)
    inputs = torch.randn(9, 32, requires_grad=True)
    weights = torch.randn(3, 16, 32, requires_grad=True)
    ends = torch.tensor([4, 4, 9], dtype=torch.int32)
    results = []
    for multiply in (model.model.layers[0].mlp.experts.stack_matmul, matmul_by_expert):
        outputs = multiply(inputs, weights, ends)
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), (inputs, weights))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
