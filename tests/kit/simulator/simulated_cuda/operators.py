"""Registers a kernel for each operator that has a CUDA kernel upstream. Any other fails here as it would on a GPU.

A kernel checks the devices of its arguments, counts the launch, runs the CPU kernel on host views of the same bytes,
and copies new results into device memory.
"""

import warnings
from functools import cached_property

import torch
from torch import Tensor

from simulated_cuda import build, device, host, kernels

_library = torch.library.Library("aten", "IMPL")
_allocate = torch.ops.simulated_cuda.allocate.default
_to_device = torch.ops.simulated_cuda.to_device.default
_CPU = torch.device("cpu")
_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_METADATA_ONLY = {"is_set_to", "resize_", "set_"}
# The host needs a value from these: the result itself, or its size.
_SYNCHRONIZING = {
    "_local_scalar_dense",
    "_unique",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
_INDEXING = {"index", "_index_put_impl_"}


def map_tensors(function, value):
    """Applies the function to each tensor in a nest of lists and tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_tensors(function, item) for item in value)
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def _traffic(values):
    """Returns the bytes of each tensor, as if an operator moved them all once. A broadcast one has fewer."""
    if not host.watchers:
        return []
    return [(tensor, min(tensor.nbytes, tensor.untyped_storage().nbytes())) for tensor in tensors_in(values)]


def _empty(size, stride=None, dtype=None, device=None, memory_format=None, **_options):
    if stride is None:
        stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _allocate(size, stride, dtype or torch.get_default_dtype(), device)


def _copy(target, source, non_blocking=False):
    source = torch.as_tensor(source)
    if target.is_cuda and source.is_cuda:
        host.launch("copy_", _traffic([target, source]))
    elif target.is_cuda and non_blocking:
        host.deliver_to(source)
    elif non_blocking and target.is_pinned():
        host.copy_later(target, source)
        return target
    else:
        host.synchronize(f"a copy to {target.device.type}")
    host.view(target).copy_(host.view(source))
    return target


def _foreach_copy(targets, sources, non_blocking=False):
    """Unlike the other foreach operators, it may cross devices."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


class _Kernel:
    def __init__(self, name):
        self._name, _, self._overload = name.partition(".")

    @cached_property
    def _operator(self):
        return getattr(getattr(torch.ops.aten, self._name), self._overload or "default")

    @cached_property
    def _parameters(self):
        return {parameter.name: parameter for parameter in self._operator._schema.arguments}

    @cached_property
    def _written(self):
        return [name for name, p in self._parameters.items() if p.alias_info and p.alias_info.is_write]

    @cached_property
    def _outputs(self):
        return {name for name, parameter in self._parameters.items() if parameter.is_out}

    @cached_property
    def _wrapped_scalars(self):
        """The parameters whose scalar tensor the dispatcher unwraps, though the operator takes no number there."""
        if torch._C._should_allow_numbers_as_tensors(self._name):
            return set()
        return {name for name, parameter in self._parameters.items() if parameter.type == torch.TensorType.get()}

    def __call__(self, *args, **kwargs):
        if self._operator.is_view or self._name in _METADATA_ONLY:
            return self._operator.redispatch(_CPU_KEYS, *args, **kwargs)
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        gpu = self._common_device(given)
        if self._synchronizes(given):
            host.synchronize(self._name)

        views = {name: self._on_host(name, value) for name, value in given.items()}
        positional = list(views.values())[: len(args)]
        compute = kernels.OWN.get(self._name, self._operator)
        result = compute(*positional, **{name: views[name] for name in kwargs})
        host.launch(self._name, _traffic([*views.values(), result]))

        originals = {}
        for name in self._written:
            if isinstance(given.get(name), Tensor):
                originals[id(views[name])] = given[name]
                if views[name].shape != given[name].shape:
                    host.view(given[name].resize_(views[name].shape)).copy_(views[name])
        return map_tensors(lambda t: originals[id(t)] if id(t) in originals else _to_device(t, gpu), result)

    def _on_host(self, name, value):
        if isinstance(value, Tensor):
            if name in self._outputs and not value.numel():
                return torch.empty(0, dtype=value.dtype)  # The kernel will resize it, which a view cannot be.
            return host.view(value)
        if name == "device":
            return "cpu"
        if name in self._wrapped_scalars and isinstance(value, int | float):
            return torch.tensor(value)
        return map_tensors(host.view, value)

    def _common_device(self, given):
        """Returns the one device of the arguments. As on a GPU, only scalars and indices may be on the host."""
        operands = given
        if self._name in _INDEXING:
            operands = given | {"indices": None}
        tensors = tensors_in(list(operands.values()))
        if not self._name.startswith("_fused_adam"):  # That kernel reads even its step count on the device.
            tensors = [tensor for tensor in tensors if tensor.is_cuda or tensor.ndim]
        devices = {tensor.device for tensor in tensors}
        if len(devices) > 1 or (_CPU in devices and not given.get("device")):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self._name} got cuda and {devices}"
            )
        return given.get("device") or devices.pop()

    def _synchronizes(self, given):
        if self._name in _INDEXING:
            return any(index.is_cpu or index.dtype == torch.bool for index in tensors_in(given["indices"]))
        if self._name == "repeat_interleave":
            return given.get("output_size") is None
        return self._name in _SYNCHRONIZING


def install():
    special = {
        "empty.memory_format": _empty,
        "empty_strided": _empty,
        "copy_": _copy,
        "_foreach_copy_": _foreach_copy,
        "record_stream": lambda _tensor, _stream: None,
    }
    names = (device.FOLDER / build.OPERATORS).read_text().split()
    registered = {name: _Kernel(name) for name in names} | special
    with warnings.catch_warnings(action="ignore"):  # Of the few kernels that torch has registered in Python.
        for name, kernel in registered.items():
            _library.impl(name, kernel, "CUDA", allow_override=True)
