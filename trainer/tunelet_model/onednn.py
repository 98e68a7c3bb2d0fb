"""Matmuls on a CPU through oneDNN.

torch sends float32 matmuls to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN reads a weight in place,
also a transposed one, so no second copy of the model is made.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

from tunelet_model.compat.torch import onednn_linear, onednn_linear_add, onednn_supports_bfloat16


@cache
def supports(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether oneDNN can multiply in this dtype on this device."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and onednn_supports_bfloat16())


@cache
def is_faster(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether matmuls in this dtype on this device go through oneDNN. Without AVX-512, MKL is the faster."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return supports(device, dtype) and (has_avx512 or dtype != torch.float32)


def replaces_mkl(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether calling oneDNN gains over torch's own matmuls. In 16 bits, those go through oneDNN anyway."""
    return dtype == torch.float32 and is_faster(device, dtype)


def matmul(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `inputs @ weight.T + bias` on any device, without a gradient. `weight` is [outputs, inputs]."""
    if inputs.numel() and is_faster(inputs.device, inputs.dtype):
        return onednn_linear(inputs, weight, bias)
    return linear(inputs, weight, bias)


def add_matmul(total: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Returns `total + inputs @ weight.T`, [tokens, outputs], in one pass. It may overwrite `total`."""
    if inputs.numel() and replaces_mkl(inputs.device, inputs.dtype):
        return onednn_linear_add(total, inputs, weight)
    return total.addmm_(inputs, weight.T)
