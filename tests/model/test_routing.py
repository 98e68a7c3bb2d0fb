import torch

from tunelet_model.routing import Permutation, RoutingKernels, combine, gather, permute

TOP_K_INDEX = torch.tensor([[4, 0, 2], [2, 4, 0], [0, 2, 5], [5, 4, 2]])
BY_EXPERT = Permutation.sorting(TOP_K_INDEX.flatten())


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_a_token_gets_the_weighted_sum_of_its_experts_outputs():
    tokens = random(4, 5)
    weights = random(4, 3)
    expert_of_row = TOP_K_INDEX.flatten().sort().values
    rows = gather(tokens, BY_EXPERT, RoutingKernels()) * expert_of_row[:, None]  # Expert n multiplies by n.
    expected = tokens * (weights * TOP_K_INDEX).sum(1, keepdim=True)
    torch.testing.assert_close(combine(rows, weights, BY_EXPERT, RoutingKernels()), expected)


def test_the_backward_passes_agree_with_finite_differences():
    assert torch.autograd.gradcheck(gather, (random(4, 5), BY_EXPERT, RoutingKernels()))
    assert torch.autograd.gradcheck(combine, (random(12, 5), random(4, 3), BY_EXPERT, RoutingKernels()))
    assert torch.autograd.gradcheck(permute, (random(12, 5), BY_EXPERT))
