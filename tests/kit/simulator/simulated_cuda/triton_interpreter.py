"""Runs Triton's kernels on the device's memory, through Triton's own interpreter. It is slow: about 2 ms a program.

A launch is counted once, under the kernel's name, with the bytes that its loads and stores have moved. The interpreter
keeps bfloat16 as integers, which it would add and multiply as such, so its arithmetic is replaced here.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from simulated_cuda import host
from simulated_cuda.operators import tensors_in

_launch = GridExecutor.__call__
_argument = interpreter._implicit_cvt
_patch_language = interpreter._patch_lang
_original = dict(vars(InterpreterBuilder))
_patched_modules = {}


class _Memory:
    """The tensors of the running kernel, and the bytes that it has read from each and written to each."""

    def __init__(self):
        self.tensors = []
        self.moved = Counter()

    def access(self, direction, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        first, last = int(addresses.min()), int(addresses.max())
        owners = [index for index, tensor in enumerate(self.tensors) if _holds(tensor, first, last)]
        if not owners:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        owner = max(owners, key=lambda index: self.tensors[index].data_ptr())
        self.moved[owner, direction] += addresses.size * self.tensors[owner].element_size()


def _holds(tensor, first, last):
    storage = tensor.untyped_storage()
    return tensor.data_ptr() <= first and last < storage.data_ptr() + storage.nbytes()


_memory = _Memory()


def _counted_launch(executor, *args, **kwargs):
    tensors = tensors_in([*args, *kwargs.values()])
    if not all(tensor.is_cuda for tensor in tensors):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    _memory.tensors = tensors
    _memory.moved.clear()
    _patched_modules.clear()
    with np.errstate(all="ignore"):
        _launch(executor, *args, **kwargs)
    host.launch(executor.fn.__name__, [(tensors[index], size) for (index, _), size in _memory.moved.items()])


def _load(builder, pointers, mask, *others):
    _memory.access("read", pointers, mask)
    return _original["create_masked_load"](builder, pointers, mask, *others)


def _store(builder, pointers, value, mask, *others):
    _memory.access("written", pointers, mask)
    return _original["create_masked_store"](builder, pointers, value, mask, *others)


def _atomic(builder, operation, pointers, value, mask, *others):
    _memory.access("read", pointers, mask)
    _memory.access("written", pointers, mask)
    return _original["create_atomic_rmw"](builder, operation, pointers, value, mask, *others)


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(values):
    """Returns the nearest bfloat16 values, as a GPU does. The interpreter would truncate."""
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _cast(builder, source, dtype):
    if dtype.scalar == tl.bfloat16:
        return _rounded(_widened(source).data)
    return _original["cast_impl"](builder, _widened(source), dtype)


def _binary(builder, left, right, operation):
    result = _original["binary_op"](builder, _widened(left), _widened(right), operation)
    return _rounded(result.data) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result


def _dot(builder, left, right, *others):
    return _original["create_dot"](builder, _widened(left), _widened(right), *others)


def _scalar_or_argument(value):
    """The compiler makes a float32 of a Python float, and the interpreter does not."""
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.float32([value]), tl.float32), tl.float32)
    return _argument(value)


def _patch_language_once(function):
    """The interpreter would patch `triton.language` again at each call of a function from a kernel."""
    if function.__module__ not in _patched_modules:
        _patched_modules[function.__module__] = _patch_language(function)
    return _patched_modules[function.__module__]


def _elementwise(function):
    return lambda x: tl.tensor(TensorHandle(function(x.handle.data), x.handle.dtype), x.type)


def install():
    GridExecutor.__call__ = _counted_launch
    # Device memory is host memory, so nothing is copied in or out.
    GridExecutor._init_args_hst = lambda _executor, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None
    InterpreterBuilder.create_masked_load = _load
    InterpreterBuilder.create_masked_store = _store
    InterpreterBuilder.create_atomic_rmw = _atomic
    InterpreterBuilder.cast_impl = _cast
    InterpreterBuilder.binary_op = _binary
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.get_bf16 = lambda _builder, value: _rounded([value])
    interpreter._implicit_cvt = _scalar_or_argument
    interpreter._patch_lang = _patch_language_once
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # Only a debug build reads those checks.
    libdevice.rsqrt = _elementwise(lambda x: 1 / np.sqrt(x))
    libdevice.tanh = _elementwise(np.tanh)
    libdevice.log1p = _elementwise(np.log1p)
