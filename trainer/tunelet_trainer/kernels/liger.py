"""Liger's Triton kernels: SwiGLU, RoPE, RMSNorm and the head's cross-entropy. Liger is imported at their first use."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Training
from tunelet_model.compat.torch import patch_forward
from tunelet_trainer.kernels.installed import has_liger
from tunelet_trainer.kernels.norm import Float32Norm, modules_like, rms_norms

_MAX_BLOCK = 32768
# The kernel's other features are off.
_PLAIN_CROSS_ENTROPY = {
    "reduction": "none",
    "ignore_index": -100,
    "n_non_ignore": 1,
    "label_smoothing": 0.0,
    "HAS_WEIGHT": False,
    "weight_ptr": None,
    "weight_sum": 0.0,
    "sum_non_ignore_weight": 1,
    "RETURN_Z_LOSS": False,
    "z_loss_ptr": None,
    "lse_square_scale": 0.0,
    "RETURN_TOKEN_ACCURACY": False,
    "token_accuracy_ptr": None,
    "token_accuracy_stride": 0,
    "RETURN_PREDICTED_TOKENS": False,
    "predicted_tokens_ptr": None,
    "predicted_tokens_stride": 0,
}


def norm_forward(module: Any, hidden: Tensor) -> Tensor:
    """Computes an RMSNorm module's forward pass on `hidden`, [..., width]."""
    from liger_kernel.ops import LigerRMSNormFunction

    # Not in place: its incoming gradient may be the residual's too.
    normed: Tensor = LigerRMSNormFunction.apply(hidden, module.weight, module.variance_epsilon, 0.0, "llama", False)
    return normed


def float32_norm(hidden: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Normalizes `hidden`, [..., width], multiplies it by `offset + weight`, and only then rounds it."""
    from liger_kernel.ops import LigerRMSNormFunction

    normed: Tensor = LigerRMSNormFunction.apply(hidden, weight, epsilon, offset, "gemma", False)
    return normed


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int) -> tuple[Tensor, Tensor]:
    """Returns the rotated query and key, [batch, heads, tokens, head dim]. A table is [batch or 1, tokens, ...]."""
    from liger_kernel.ops import LigerStridedRopeFunction

    batch, _, tokens, _ = query.shape
    # The kernel has one table for all rows of a batch, so the batch becomes one row.
    tables = [table.expand(batch, -1, -1).flatten(0, 1) for table in (cos, sin)]
    rows = [states.transpose(1, 2).flatten(0, 1)[None] for states in (query, key)]
    rotated = LigerStridedRopeFunction.apply(*rows, *tables, rotary_dim, 1)
    query, key = (row.view(batch, tokens, *row.shape[2:]).transpose(1, 2) for row in rotated)
    return query, key


def cross_entropy(logits: Tensor, targets: Tensor, cap: float | None, with_grad: bool) -> Tensor:
    """Returns each token's float32 loss, [tokens], from `logits` before soft-capping, [tokens, vocabulary].

    `with_grad` overwrites the logits with their gradient. Liger's own function for this kernel waits for the device.
    """
    from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel

    tokens, vocabulary = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    is_blackwell = torch.cuda.get_device_capability(logits.device)[0] >= 10
    liger_cross_entropy_kernel[(tokens,)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=targets,
        Y_stride=targets.stride(0),
        loss_ptr=losses,
        loss_stride=1,
        n_cols=vocabulary,
        softcap=float(cap) if cap else None,
        HAS_SOFTCAPPING=bool(cap),
        HAS_GRADIENTS=with_grad,
        BLOCK_SIZE=min(_MAX_BLOCK, 1 << (vocabulary - 1).bit_length()),
        num_warps=8 if is_blackwell and logits.element_size() == 2 else 32,  # As Liger chooses.
        **_PLAIN_CROSS_ENTROPY,
    )
    return losses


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


def require() -> None:
    """Refuses `kernels: liger` if Liger is not installed."""
    if not has_liger():
        raise JobError(Reason.INVALID_SPEC, "training.kernels: liger needs tunelet[liger]")


def patch_norms(model: nn.Module) -> None:
    """Switches the model's RMSNorms to Liger's kernel."""
    for module in rms_norms(model):
        patch_forward(module, partial(norm_forward, module))


def _float32_norm_forward(norm: Float32Norm, hidden: Tensor) -> Tensor:
    return float32_norm(hidden, norm.module.weight, norm.epsilon, norm.offset)


def patch_float32_norms(norms: list[Float32Norm]) -> None:
    """Switches these RMSNorms to Liger's kernel."""
    for norm in norms:
        patch_forward(norm.module, partial(_float32_norm_forward, norm))


def patch_mlps(model: nn.Module) -> None:
    """Switches the model's gated MLPs to Liger's SwiGLU."""
    for module in gated_mlps(model):
        patch_forward(module, partial(_mlp_forward, module))
