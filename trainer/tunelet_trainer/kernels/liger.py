"""`kernels: liger`: Liger's Triton kernels for the RMS norms and the SwiGLU of the families that have Llama's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Training
from tunelet_trainer.kernels.norm import computing_like


def _norm(kernel: Any, module: Any, hidden: Tensor) -> Tensor:
    # Not in place: the gradient that it is given may be the residual's too.
    normed: Tensor = kernel.apply(hidden, module.weight, module.variance_epsilon, 0.0, "llama", False)
    return normed


def _swiglu(kernel: Any, module: Any, hidden: Tensor) -> Tensor:
    output: Tensor = module.down_proj(kernel.apply(module.gate_proj(hidden), module.up_proj(hidden)))
    return output


def need_gpu(training: Training, device: str) -> None:
    if training.kernels == "liger" and device != "cuda":
        raise JobError(Reason.INVALID_SPEC, "training.kernels: liger needs a GPU; use auto")


def take_over(model: nn.Module) -> Iterator[str]:
    """Names what it took."""
    try:
        from liger_kernel.ops import LigerRMSNormFunction, LigerSiLUMulFunction
    except ImportError as error:
        raise JobError(Reason.INVALID_SPEC, f"training.kernels: liger needs tunelet[liger]: {error}") from error
    norms = [module for module in computing_like(LlamaRMSNorm, model) if module.weight.ndim == 1]
    gated = [
        module for module in computing_like(LlamaMLP, model) if isinstance(module.act_fn, nn.SiLU | SiLUActivation)
    ]
    if not (norms or gated):
        raise JobError(Reason.INVALID_SPEC, "training.kernels: liger has no kernel for this model's layers; use auto")
    for module in norms:
        module.forward = partial(_norm, LigerRMSNormFunction, module)
    for module in gated:
        module.forward = partial(_swiglu, LigerSiLUMulFunction, module)
    yield from ["Liger's norms"] * bool(norms) + ["Liger's SwiGLU"] * bool(gated)
