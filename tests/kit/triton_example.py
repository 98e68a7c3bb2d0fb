"""A small kernel, to test how the simulated GPU runs one."""

import triton
import triton.language as tl


@triton.jit
def multiply_kernel(left, right, product, size, block: tl.constexpr):
    indices = tl.program_id(0) * block + tl.arange(0, block)
    inside = indices < size
    tl.store(product + indices, tl.load(left + indices, inside) * tl.load(right + indices, inside), inside)
