"""Calls the functions that launch Triton kernels, and compiles each kernel instead of launching it. Needs no GPU.

    python compile_triton.py REPORT.json 80 90

The arguments are tensors on the meta device, so Triton specializes a kernel on real dtypes, sizes and strides.
test_triton.py runs this in a process of its own, as torch and DeepSpeed behave differently once triton is importable.
"""

import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from liger_kernel.utils import infer_device_arch
from torch._native.ops.bmm_outer_product.triton_kernels import bmm_outer_product
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tunelet_model import routing
from tunelet_trainer.kernels import experts, liger

TOKENS = 2001


class CompileOnlyDriver:
    """What Triton asks of the driver before a launch."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, warp_size=32)

    def get_current_device(self):
        """Triton keeps its target and its compiled kernels by device, so each capability is a device of its own."""
        return self.capability

    def get_current_stream(self, device):
        return None


def tensor(*shape, dtype=torch.bfloat16, requires_grad=True):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad)


def rms_norm(*shape, trainable):
    weight = tensor(shape[-1], requires_grad=trainable)
    return liger.norm_forward(SimpleNamespace(weight=weight, variance_epsilon=1e-6), tensor(*shape))


def swiglu(*shape):
    return liger.swiglu(tensor(*shape), tensor(*shape))


def float32_norm(*shape):
    return liger.float32_norm(tensor(*shape), tensor(shape[-1], requires_grad=False), 1e-6, offset=1.0)


def rope(heads, key_heads, head_dim):
    query, key = (tensor(1, TOKENS, count, head_dim).transpose(1, 2) for count in (heads, key_heads))
    table = tensor(1, TOKENS, head_dim, requires_grad=False)
    return liger.rope(query, key, table, table, head_dim)[0]


def cross_entropy(vocabulary, cap):
    targets = tensor(TOKENS, dtype=torch.int64, requires_grad=False)
    return liger.cross_entropy(tensor(TOKENS, vocabulary), targets, cap, with_grad=True)


def outer_product(batch, rows, columns, dtype):
    """torch's own kernel for a CUDA `bmm` whose inner dimension is 1. Its backward is plain `bmm`."""
    return bmm_outer_product(tensor(batch, rows, 1, dtype=dtype), tensor(batch, 1, columns, dtype=dtype))


def grouped_matmul(inputs, outputs, dtype):
    ends = tensor(128, dtype=torch.int32, requires_grad=False)
    return experts.triton_matmul(tensor(TOKENS, inputs, dtype=dtype), tensor(128, outputs, inputs, dtype=dtype), ends)


def route(width, top_k):
    order = tensor(TOKENS * top_k, dtype=torch.int64, requires_grad=False)
    by_expert = routing.Permutation(order, order)
    kernels = experts.triton_routing_kernels()
    rows = routing.gather(tensor(TOKENS, width), by_expert, kernels)
    return routing.combine(rows, tensor(TOKENS, top_k), by_expert, kernels)


# Liger has other kernels for a narrow norm of 32,768 rows or more, and on Blackwell for a SwiGLU wider than 8,192.
CALLS = {
    "RMSNorm, frozen": partial(rms_norm, 1, TOKENS, 4096, trainable=False),
    "RMSNorm, trainable": partial(rms_norm, 1, TOKENS, 4096, trainable=True),
    "per-head RMSNorm, frozen": partial(rms_norm, 1, TOKENS, 32, 128, trainable=False),
    "per-head RMSNorm, trainable": partial(rms_norm, 1, TOKENS, 32, 128, trainable=True),
    "per-head RMSNorm, few heads": partial(rms_norm, 1, TOKENS, 8, 128, trainable=False),
    "SwiGLU, narrow": partial(swiglu, 1, TOKENS, 3072),
    "SwiGLU, wide": partial(swiglu, 1, TOKENS, 14336),
    "float32 RMSNorm": partial(float32_norm, 1, TOKENS, 2560),
    "RoPE": partial(rope, 32, 8, 128),
    "cross-entropy, capped": partial(cross_entropy, 256000, 30.0),
    "outer product, bfloat16": partial(outer_product, 32, 64, 128, torch.bfloat16),
    "outer product, float32": partial(outer_product, 32, 64, 128, torch.float32),
    "grouped matmul, a stack": partial(grouped_matmul, 2048, 1536, torch.bfloat16),
    "grouped matmul, a LoRA factor": partial(grouped_matmul, 2048, 8, torch.float16),
    "expert routing": partial(route, 2048, 8),
    "expert SwiGLU": lambda: experts.swiglu(tensor(TOKENS, 1536)),
}


def compile_launches(function, *arguments):
    """Calls `function`. Returns its result, and a record of each kernel that it would have launched."""
    records = []
    run = JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        compiled = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        records.append(
            {
                "kernel": compiled.name,
                "ptx": compiled.asm["ptx"],
                "cubin_bytes": len(compiled.asm["cubin"]),
                "shared_bytes": compiled.metadata.shared,
                "threads": compiled.metadata.num_warps * compiled.metadata.target.warp_size,
            }
        )
        return compiled

    with mock.patch.object(JITFunction, "run", compile_only):
        return function(*arguments), records


def compile_for(capability):
    """Returns the kernels of each call by pass: forward, and backward if the call is an autograd function."""
    triton.runtime.driver.set_active(CompileOnlyDriver(capability))
    torch.cuda.get_device_capability = lambda device: divmod(capability, 10)
    # Liger asks torch for the GPU's architecture once, and chooses kernels by it.
    with mock.patch.object(torch.cuda, "is_available", return_value=True):
        infer_device_arch.cache_clear()
        infer_device_arch()
    report = {}
    for name, call in CALLS.items():
        output, forward = compile_launches(call)
        report[name] = {"forward": forward}
        if output.requires_grad:
            _, backward = compile_launches(output.backward, torch.empty_like(output))
            report[name]["backward"] = backward
    return report


if __name__ == "__main__":
    reports = {capability: compile_for(int(capability)) for capability in sys.argv[2:]}
    Path(sys.argv[1]).write_text(json.dumps(reports))
