"""torch's private names and undocumented behaviour.

The distributed packages are slow to import, so the functions that need one import it themselves.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from subprocess import Popen
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet

CHECKPOINT_INDEX_GLOBALS = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "bfloat16", "bool", "float16", "float32", "int32", "int64", "uint8"},
}
"""The names, by module, that the pickled index of a checkpoint of tensors refers to."""

COLLECTIVES = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_",
    "allgather_coalesced_",
    "allgather_into_tensor_coalesced_",
    "allreduce_",
    "allreduce_coalesced_",
    "alltoall_",
    "alltoall_base_",
    "barrier",
    "broadcast_",
    "reduce_",
    "reduce_scatter_",
    "reduce_scatter_tensor_coalesced_",
)
"""The operators of `torch.ops.c10d` that `intercept_collectives` covers."""


def patch_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Replaces the forward pass of this one module. `forward` is not passed the module.

    The module keeps its class, its parameters' names and its hooks, which peft, FSDP and DeepSpeed all rely on.
    """
    module.forward = forward


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target in one call, without waiting for the device."""
    torch._foreach_copy_(targets, sources, non_blocking=True)


def set_grad_scale(optimizer: torch.optim.Optimizer, grad_scale: Tensor, found_inf: Tensor) -> None:
    """Makes a fused optimizer divide the gradients by `grad_scale`, and skip its step if `found_inf` is 1.

    Both are float32 scalars on the parameters' device. `torch.amp.GradScaler` passes them in the same way.
    """
    vars(optimizer).update(grad_scale=grad_scale, found_inf=found_inf)


def onednn_supports_bfloat16() -> bool:
    """Returns whether oneDNN runs bfloat16 matmuls on this CPU, natively or emulated."""
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `inputs @ weight.T + bias`, computed by oneDNN. It has no gradient."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


def onednn_linear_add(total: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """Returns `total + inputs @ weight.T`, computed by oneDNN in one pass. It has no gradient."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.binary(inputs, total, weight, None, "add")
    return outputs


class FileRange(Protocol):
    """The bytes of a checkpoint's file that hold one chunk."""

    relative_path: str
    offset: int
    length: int


def file_range(relative_path: str, offset: int, length: int) -> FileRange:
    """Returns an entry of `Metadata.storage_data`, of the class that torch's checkpoint reader expects."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(relative_path, offset, length)


def discard_unreduced_gradients(root: Any) -> None:
    """Drops the gradients that FSDP has not yet reduced, and reshards every parameter under the FSDP module `root`.

    Call it after `reset_iter_state`, which leaves those gradients for the next backward pass to add to.
    """
    for state in root._get_fsdp_state()._state_ctx.all_states:
        group = state._fsdp_param_group
        if not group:
            continue
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter.unsharded_param.grad = None
            parameter.to_sharded()  # It may have run out of memory half way through an all-gather.


def intercept_collectives(around: Callable[[Callable[[], object], bool], object]) -> torch.library.Library:
    """Routes every collective through `around(issue, is_cuda)`, for as long as the returned library is referenced.

    `around` must return the result of `issue()`, or raise. The dispatcher is the only point that FSDP's, DeepSpeed's
    and our collectives all pass.
    """

    def intercept(operator: Any, keys: DispatchKeySet, *args: object, **kwargs: object) -> object:
        issue = partial(operator.redispatch, keys.remove(DispatchKey.BackendSelect), *args, **kwargs)
        return around(issue, keys.has(DispatchKey.CUDA))

    library = torch.library.Library("c10d", "IMPL")
    for name in COLLECTIVES:
        operator = getattr(torch.ops.c10d, name).default
        library.impl(name, partial(intercept, operator), "BackendSelect", with_keyset=True)
    return library


@contextmanager
def starting_workers_with(start: Callable[[dict[str, str]], Popen[bytes]]) -> Iterator[None]:
    """Has torchrun's agent call `start` with each worker's environment, where it would start a process.

    The agent signals a worker's process group, so the process must lead a session.
    """
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    original = SubprocessHandler._popen
    SubprocessHandler._popen = lambda self, args, env: start(env)  # type: ignore[method-assign]
    try:
        yield
    finally:
        SubprocessHandler._popen = original  # type: ignore[method-assign]


def disable_exit_barrier() -> None:
    """Makes torchrun's agent exit without waiting for the agents of the other nodes."""
    from torch.distributed.elastic.agent.server.api import SimpleElasticAgent

    SimpleElasticAgent._exit_barrier = lambda self: None  # type: ignore[method-assign]
