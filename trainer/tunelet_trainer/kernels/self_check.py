"""Compares each fused kernel with plain torch, forward and backward, on the device that is about to run it.

No release can be tried on every GPU and driver, and a wrong gradient shows only as a worse model. The inputs are small,
but have the model's widths, since those decide which kernel a library picks.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, silu

from tunelet_model import onednn, routing
from tunelet_model.grouped_matmul import GroupedMatmul, grouped_matmul, matmul_by_expert
from tunelet_trainer.kernels import attention, cross_entropy, experts, fused_rope, liger, lora, norm
from tunelet_trainer.kernels import blockwise_attention as blockwise
from tunelet_trainer.kernels.installed import has_liger, has_triton
from tunelet_trainer.kernels.linear import onednn_linear
from tunelet_trainer.kernels.packing import pack
from tunelet_trainer.launch.failures import is_gpu_out_of_memory

# Their names in the log.
ATTENTION = "variable-length attention"
BLOCKWISE = "blockwise attention"
HEAD = "chunked cross-entropy"
NORMS = "fused RMSNorm"
LORA = "fused LoRA"
ONEDNN = "oneDNN"
GROUPED_MATMUL = "grouped matmul"
TRITON_MATMUL = "Triton grouped matmul"
ROUTING = "fused expert routing"
EXPERT_SWIGLU = "Liger expert SwiGLU"
LIGER_NORMS = "Liger RMSNorm"
LIGER_FLOAT32_NORMS = "Liger float32 RMSNorm"
LIGER_SWIGLU = "Liger SwiGLU"
LIGER_ROPE = "Liger RoPE"
LIGER_HEAD = "Liger cross-entropy"

# Relative to the norm of a result. Rounding alone stays under half of this.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_TOKENS = 37
_MANY_VECTORS = 32_768
_OUTPUTS = 136
_VOCABULARY = 33_003
_EPSILON = 1e-5


@dataclass(frozen=True)
class Widths:
    """The sizes that the kernels are checked at. The defaults are those of Llama 3 8B."""

    hidden: int = 4096
    intermediate: int = 14336
    head: int = 128
    heads_per_key: int = 4
    rank: int = 8
    expert: int = 768
    """The intermediate size of a routed expert, as in Qwen3-30B-A3B."""
    top_k: int = 8

    @classmethod
    def of(cls, config: Any, hidden: int, rank: int) -> Self:
        """Reads the sizes from a text model's config."""

        def size(name: str, default: int) -> int:
            value = getattr(config, name, None)
            return value if isinstance(value, int) and value > 0 else default

        heads = size("num_attention_heads", 1)
        head_width = size("qk_head_dim", size("head_dim", hidden // heads))
        heads_per_key = max(1, heads // size("num_key_value_heads", heads))
        intermediate = size("intermediate_size", hidden)
        expert = size("moe_intermediate_size", intermediate)
        return cls(hidden, intermediate, head_width, heads_per_key, rank, expert, size("num_experts_per_tok", 2))


@dataclass(frozen=True)
class _Case:
    """A fused kernel, its reference in plain torch, and the shapes of their random inputs."""

    fused: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    """It gets the same values in float32."""
    shapes: list[tuple[int, ...]]
    """The inputs whose gradients are compared."""
    frozen: tuple[tuple[int, ...], ...] = ()
    """The inputs that follow those, and have no gradient."""


def _plain_attention(
    distances: NDArray[np.int64], window: int | None, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """`distances`, [queries, keys], says how far each key is behind each query, and is negative if it is not."""
    is_masked = torch.from_numpy((distances < 0) | (distances >= (window or np.inf))).to(query.device)
    heads_per_key = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(heads_per_key, 1)
    value = value.repeat_interleave(heads_per_key, 1)
    scores = (query @ key.mT * query.shape[-1] ** -0.5).masked_fill(is_masked, -torch.inf)
    output: Tensor = scores.softmax(-1) @ value
    return output.transpose(1, 2)


def _attention_cases(widths: Widths, device: torch.device) -> Iterator[_Case]:
    """Examples longer and shorter than a kernel's tile, two of them with a shared prefix; with a window and without."""
    examples = [np.r_[:20, 100:230], np.r_[:20, 300:317], np.r_[400:403]]
    sequences = pack([example.astype(np.int32) for example in examples], share=True)
    tokens = sum(len(sequence.unshared) for sequence in sequences)
    distances = np.full((tokens, tokens), -1)
    for sequence in sequences:
        positions = np.arange(len(sequence.indices))
        distances[np.ix_(sequence.indices, sequence.indices)] = positions[:, None] - positions

    def fused(window: int | None, *qkv: Tensor) -> Tensor:
        packed_batch = attention.PackedBatch(sequences, device)
        output, _ = attention.attend(torch.nn.Module(), *qkv, packed_batch=packed_batch, sliding_window=window)
        return output

    query_shape = (1, 2 * widths.heads_per_key, tokens, widths.head)
    key_shape = (1, 2, tokens, widths.head)
    for window in (None, 48):
        plain = partial(_plain_attention, distances, window)
        yield _Case(partial(fused, window), plain, [query_shape, key_shape, key_shape])


def _blockwise_cases(widths: Widths, _device: torch.device) -> Iterator[_Case]:
    """Two blocks of queries, after a shared prefix."""
    queries = blockwise.block_size(widths.heads_per_key) + 5
    keys = queries + 20
    distances = np.arange(20, keys)[:, None] - np.arange(keys)

    def fused(*qkv: Tensor) -> Tensor:
        query, key, value = (states.transpose(1, 2).float() for states in qkv)
        return blockwise.blockwise_attention(query, key, value, scale=None, window=None)

    key_shape = (1, 1, keys, widths.head)
    shapes: list[tuple[int, ...]] = [(1, widths.heads_per_key, queries, widths.head), key_shape, key_shape]
    yield _Case(fused, partial(_plain_attention, distances, None), shapes)


def _head_cases(widths: Widths, device: torch.device) -> Iterator[_Case]:
    targets = torch.arange(_TOKENS, device=device) * 3
    scale = widths.hidden**-0.5  # Logits of about 1.
    transform = cross_entropy.LogitTransform(scale, None)

    def fused(equal_weights: bool, hidden: Tensor, weight: Tensor) -> Tensor:
        log_probs, _ = cross_entropy.chunked_cross_entropy(hidden, weight, None, targets, transform, equal_weights)
        return log_probs.sum() if equal_weights else log_probs

    def plain(equal_weights: bool, hidden: Tensor, weight: Tensor) -> Tensor:
        reduction = "sum" if equal_weights else "none"
        return -torch.nn.functional.cross_entropy(linear(hidden, weight) * scale, targets, reduction=reduction)

    shapes: list[tuple[int, ...]] = [(_TOKENS, widths.hidden), (_OUTPUTS, widths.hidden)]
    for equal_weights in (True, False):
        yield _Case(partial(fused, equal_weights), partial(plain, equal_weights), shapes)


def _liger_head_cases(_widths: Widths, device: torch.device) -> Iterator[_Case]:
    """The vocabulary is larger than the kernel's block, and no multiple of it. With soft-capping and without."""
    targets = torch.tensor([0, 20_000, _VOCABULARY - 1], device=device)

    def fused(cap: float | None, hidden: Tensor, weight: Tensor) -> Tensor:
        transform = cross_entropy.LogitTransform(0.25, cap, uses_liger=True)
        return cross_entropy.chunked_cross_entropy(hidden, weight, None, targets, transform, False).log_probs

    def plain(cap: float | None, hidden: Tensor, weight: Tensor) -> Tensor:
        logits = cross_entropy.LogitTransform(0.25, cap)(linear(hidden, weight))
        return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")

    for cap in (None, 3.0):
        yield _Case(partial(fused, cap), partial(plain, cap), [(len(targets), 16), (_VOCABULARY, 16)])


def _rope_cases(widths: Widths, _device: torch.device) -> Iterator[_Case]:
    """Whole heads are rotated, and half of each."""

    def fused(rotary_dim: int, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return torch.cat(liger.rope(query.transpose(1, 2), key.transpose(1, 2), cos, sin, rotary_dim), 1)

    def plain(rotary_dim: int, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return fused_rope.rotate(torch.cat([query, key], 2).transpose(1, 2), cos, sin, rotary_dim)

    shapes: list[tuple[int, ...]] = [(2, 3, 2 * widths.heads_per_key, widths.head), (2, 3, 2, widths.head)]
    for rotary_dim in (widths.head // 2 * 2, widths.head // 4 * 2):
        table = (2, 3, rotary_dim)
        yield _Case(partial(fused, rotary_dim), partial(plain, rotary_dim), shapes, frozen=(table, table))


def _norm_cases(forward: Callable[[Any, Tensor], Tensor], widths: Widths, offset: float = 0) -> Iterator[_Case]:
    def fused(hidden: Tensor, weight: Tensor) -> Tensor:
        return forward(SimpleNamespace(weight=weight, variance_epsilon=_EPSILON), hidden)

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + _EPSILON) * (offset + weight)

    for width in (widths.hidden, widths.head):  # Some families normalize each head too.
        yield _Case(fused, plain, [(1, _TOKENS, width), (width,)])


def _liger_norm_cases(forward: Callable[[Any, Tensor], Tensor], widths: Widths, offset: float = 0) -> Iterator[_Case]:
    cases = list(_norm_cases(forward, widths, offset))
    yield from cases
    # For so many narrow vectors, Liger uses another kernel.
    yield replace(cases[-1], shapes=[(1, _MANY_VECTORS, widths.head), (widths.head,)])


def _float32_norm_forward(module: Any, hidden: Tensor) -> Tensor:
    return liger.float32_norm(hidden, module.weight, module.variance_epsilon, offset=1.0)


def _lora_cases(widths: Widths, _device: torch.device) -> Iterator[_Case]:
    """Two layers share an input. As in a job, their factors are float32."""
    scale = widths.rank**-0.5  # The update is as large as the base layer's output.

    def layers_of(tensors: tuple[Tensor, ...]) -> list[lora.LoraWeights]:
        by_layer = zip(tensors[4:], tensors[0:4:2], tensors[1:4:2], strict=True)
        return [lora.LoraWeights(weight, None, lora_a.float(), lora_b.float()) for weight, lora_a, lora_b in by_layer]

    def fused(inputs: Tensor, *tensors: Tensor) -> Tensor:
        layers = layers_of(tensors)
        return torch.cat(lora.fused_lora(inputs, None, layers, scale, lora.cast_factors(layers, inputs.dtype)), -1)

    def plain(inputs: Tensor, *tensors: Tensor) -> Tensor:
        weights = [layer.weight + scale * layer.lora_b @ layer.lora_a for layer in layers_of(tensors)]
        return linear(inputs, torch.cat(weights))

    factors = [(widths.rank, widths.hidden), (_OUTPUTS, widths.rank)]
    weight = (_OUTPUTS, widths.hidden)
    yield _Case(fused, plain, [(1, _TOKENS, widths.hidden), *factors, *factors], frozen=(weight, weight))


def _onednn_cases(widths: Widths, _device: torch.device) -> Iterator[_Case]:
    yield _Case(onednn_linear, linear, [(_TOKENS, widths.hidden), (_OUTPUTS, widths.hidden), (_OUTPUTS,)])


def _grouped_matmul_cases(matmul: GroupedMatmul, tokens: int, widths: Widths, device: torch.device) -> Iterator[_Case]:
    """The experts' token counts are no multiples of 8, and one expert has none."""
    ends = torch.tensor([5, 5, 6, tokens], dtype=torch.int32, device=device)
    plain = partial(matmul_by_expert, ends=ends)

    def fused(inputs: Tensor, weights: Tensor) -> Tensor:
        return matmul(inputs, weights, ends)

    rank = widths.rank + -widths.rank % 8  # As the experts pad it.
    # Triton compiles another kernel for sizes that are multiples of 16, as a model's are.
    for inputs, outputs in ((widths.hidden, 144), (widths.expert, rank), (rank, widths.hidden)):
        yield _Case(fused, plain, [(tokens, inputs), (len(ends), outputs, inputs)])


def _routing_cases(widths: Widths, device: torch.device) -> Iterator[_Case]:
    """Each row is scaled on its way, as its expert would change it."""
    rows = _TOKENS * widths.top_k
    by_expert = routing.Permutation.sorting(torch.arange(rows, device=device) % 11)

    def fused(tokens: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
        kernels = experts.triton_routing_kernels()
        return routing.combine(routing.gather(tokens, by_expert, kernels) * scales, weights, by_expert, kernels)

    def plain(tokens: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
        return tokens * (weights * scales[by_expert.inverse].view_as(weights)).sum(1, keepdim=True)

    yield _Case(fused, plain, [(_TOKENS, widths.hidden), (_TOKENS, widths.top_k)], frozen=((rows, 1),))


def _expert_swiglu_cases(widths: Widths, _device: torch.device) -> Iterator[_Case]:
    def plain(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return silu(gate) * up

    yield _Case(experts.swiglu, plain, [(_TOKENS, 2 * widths.expert)])


def _swiglu_cases(widths: Widths, _device: torch.device) -> Iterator[_Case]:
    def fused(gate: Tensor, up: Tensor) -> Tensor:
        return liger.swiglu(gate.clone(), up.clone())  # It writes its gradients over its inputs.

    def plain(gate: Tensor, up: Tensor) -> Tensor:
        return silu(gate) * up

    shape = (1, 5, widths.intermediate)
    yield _Case(fused, plain, [shape, shape])


_CASES: dict[str, Callable[[Widths, torch.device], Iterator[_Case]]] = {
    ATTENTION: _attention_cases,
    BLOCKWISE: _blockwise_cases,
    HEAD: _head_cases,
    NORMS: lambda widths, device: _norm_cases(norm.forward_on(device), widths),
    LORA: _lora_cases,
    ONEDNN: _onednn_cases,
    GROUPED_MATMUL: partial(_grouped_matmul_cases, grouped_matmul, _TOKENS),
    TRITON_MATMUL: partial(_grouped_matmul_cases, experts.triton_matmul, 4 * _TOKENS),  # More than a tile has.
    ROUTING: _routing_cases,
    EXPERT_SWIGLU: _expert_swiglu_cases,
    LIGER_NORMS: lambda widths, _device: _liger_norm_cases(liger.norm_forward, widths),
    LIGER_FLOAT32_NORMS: lambda widths, _device: _liger_norm_cases(_float32_norm_forward, widths, offset=1),
    LIGER_ROPE: _rope_cases,
    LIGER_HEAD: _liger_head_cases,
    LIGER_SWIGLU: _swiglu_cases,
}


def applicable(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Returns the kernels that a job could pick here."""
    names = [ATTENTION, HEAD, NORMS, LORA, GROUPED_MATMUL]
    if onednn.replaces_mkl(device, dtype):
        names.append(ONEDNN)
    if blockwise.is_faster(device):
        names.append(BLOCKWISE)
    if device.type == "cuda" and has_triton():
        names.append(ROUTING)
        if experts.needs_triton_matmul(device, dtype):
            names.append(TRITON_MATMUL)
    if device.type == "cuda" and has_liger():
        names.append(EXPERT_SWIGLU)
        names += [LIGER_NORMS, LIGER_FLOAT32_NORMS, LIGER_SWIGLU, LIGER_ROPE, LIGER_HEAD]
    return names


def _results(function: Callable[..., Tensor], case: _Case, dtype: torch.dtype, like: Tensor) -> list[Tensor]:
    """Returns the output and the gradients. The inputs are rounded to the dtype of `like`, and on its device."""
    generator = torch.Generator().manual_seed(0)

    def random(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator).to(like).to(dtype)

    inputs = [random(shape).requires_grad_() for shape in case.shapes]
    output = function(*inputs, *map(random, case.frozen))
    gradients = torch.autograd.grad(output, inputs, random(output.shape).to(output.dtype))
    return [tensor.detach().float() for tensor in (output, *gradients)]


def difference(name: str, widths: Widths, device: torch.device, dtype: torch.dtype) -> float:
    """Returns the kernel's largest relative error, over its output and its gradients. NaN counts as infinite."""
    like = torch.empty(0, device=device, dtype=dtype)
    errors = []
    for case in _CASES[name](widths, device):
        fused = _results(case.fused, case, dtype, like)
        exact = _results(case.plain, case, torch.float32, like)
        errors += [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(fused, exact, strict=True)]
    return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())


def fault(name: str, widths: Widths, device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns what is wrong with the kernel, as the end of a sentence that begins with "it"."""
    try:
        error = difference(name, widths, device, dtype)
    except Exception as raised:  # A compiler can raise anything.
        if is_gpu_out_of_memory(raised):
            raise
        one_line = " ".join(str(raised).split())
        return f"fails with {type(raised).__name__}: {one_line[:100]}"
    if error <= TOLERANCES[dtype]:
        return None
    if error == np.inf:
        return "returns values that are not finite"
    return f"differs from plain torch by {error:.1%}"
