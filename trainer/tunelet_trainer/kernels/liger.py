"""`kernels: liger`: Liger's Triton kernels for RMSNorm and SwiGLU, in the families that have Llama's."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Training
from tunelet_model.compat.torch import patch_forward
from tunelet_trainer.kernels.installed import has_liger
from tunelet_trainer.kernels.norm import modules_like, rms_norms


def norm_forward(module: Any, hidden: Tensor) -> Tensor:
    """Computes an RMSNorm module's forward pass on `hidden`, [..., width]."""
    from liger_kernel.ops import LigerRMSNormFunction

    # Not in place: its incoming gradient may be the residual's too.
    normed: Tensor = LigerRMSNormFunction.apply(hidden, module.weight, module.variance_epsilon, 0.0, "llama", False)
    return normed


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`. All three are [..., intermediate]."""
    from liger_kernel.ops import LigerSiLUMulFunction

    gated: Tensor = LigerSiLUMulFunction.apply(gate, up)
    return gated


def _mlp_forward(module: Any, hidden: Tensor) -> Tensor:
    output: Tensor = module.down_proj(swiglu(module.gate_proj(hidden), module.up_proj(hidden)))
    return output


def require_gpu(training: Training, device: str) -> None:
    """Refuses `kernels: liger` unless the device type is `cuda`."""
    if training.kernels == "liger" and device != "cuda":
        raise JobError(Reason.INVALID_SPEC, "training.kernels: liger needs a GPU; use auto")


def gated_mlps(model: nn.Module) -> list[Any]:
    """Returns the modules that compute what `LlamaMLP` does with SiLU."""
    return [mlp for mlp in modules_like(LlamaMLP, model) if isinstance(mlp.act_fn, nn.SiLU | SiLUActivation)]


def require(model: nn.Module) -> None:
    """Refuses `kernels: liger` where it could do nothing."""
    if not has_liger():
        raise JobError(Reason.INVALID_SPEC, "training.kernels: liger needs tunelet[liger]")
    if not (rms_norms(model) or gated_mlps(model)):
        raise JobError(Reason.INVALID_SPEC, "training.kernels: liger has no kernel for this model's layers; use auto")


def patch_norms(model: nn.Module) -> None:
    """Switches the model's RMSNorms to Liger's kernel."""
    for module in rms_norms(model):
        patch_forward(module, partial(norm_forward, module))


def patch_mlps(model: nn.Module) -> None:
    """Switches the model's gated MLPs to Liger's SwiGLU."""
    for module in gated_mlps(model):
        patch_forward(module, partial(_mlp_forward, module))
