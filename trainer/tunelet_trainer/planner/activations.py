"""The memory that one micro-batch takes: what it saves for the backward pass, and what the passes hold for a moment."""

import math
from typing import NamedTuple

from tunelet_trainer.kernels.cross_entropy import chunk_rows
from tunelet_trainer.parallel.context_parallel import split_heads
from tunelet_trainer.planner.long_rows import LongRows
from tunelet_trainer.planner.rank import Rank
from tunelet_trainer.planner.sizes import Block

Step = list[tuple[int, int]]
"""For each example of a batch, its tokens and its supervised tokens."""


class Activations(NamedTuple):
    """One rank's bytes."""

    forward: float
    """While the head computes the loss."""
    backward: float
    """In the backward pass of the last layer."""
    offloaded: float


def _is_fused(rank: Rank) -> bool:
    """Whether the norms and LoRA are. Liger's kernels, which save more, are not counted on."""
    return rank.spec.training.kernels != "none" and rank.zero_stage != 3


def _saved_per_token(rank: Rank, block: Block) -> float:
    """What a block saves for the backward pass, apart from attention's scores and masks."""
    spec = rank.spec
    is_fused = _is_fused(rank)
    is_plain_lora = not (rank.is_full or spec.lora.dora or spec.model.quantization or rank.sizes.stored_bits)
    inputs = block.inputs * rank.dtype_bytes
    if rank.zero_stage == 3 and rank.autocasts:
        # DeepSpeed's linear layer saves its input even if it is frozen, and an adapter's as peft has upcast it.
        inputs += block.copied_inputs * 4
    elif spec.lora.dropout or (rank.autocasts and not (is_fused and is_plain_lora)):
        # Autocast copies an input for each layer that reads it, unless LoRA is fused. Dropout does so too.
        inputs = block.copied_inputs * rank.dtype_bytes
    elements = block.activations
    if spec.lora.dora:
        elements += 2 * block.adapted_outputs
    if is_fused:
        norm_bytes = rank.residual_bytes
    elif rank.is_full:
        norm_bytes = 4 + rank.residual_bytes
    else:
        norm_bytes = 4
    return inputs + elements * rank.dtype_bytes + block.norms * norm_bytes


def _attention_per_token(rank: Rank, layer: Block, keys: int, is_masked: bool) -> float:
    """What attention saves where each query is scored against `keys` keys without a fused kernel or with a mask."""
    sizes = rank.sizes
    has_no_kernel = sizes.narrow_values and rank.device == "cpu" and not sizes.kernels.varlen_attention
    if has_no_kernel or rank.spec.model.attention == "eager":
        score_bytes = 4 if rank.dtype_bytes == 4 else 6  # The softmax in float32, and its cast.
        return layer.repeated_kv * rank.dtype_bytes + keys * sizes.heads * score_bytes
    return (layer.repeated_kv + keys) * rank.dtype_bytes if is_masked else 0


def _exchanged_per_token(rank: Rank, layer: Block) -> float:
    """What context parallelism adds: heads that are repeated or filled up, and attention's output as it came back."""
    sizes = rank.sizes
    cp = rank.dims.cp
    if cp == 1 or not sizes.heads:
        return 0
    per_rank, key_heads = split_heads(sizes.heads, sizes.kv_heads, cp)
    added_heads = 2 * (per_rank * cp - sizes.heads) + 2 * (len(key_heads) - sizes.kv_heads)
    return layer.attention_width * (1 + added_heads / sizes.heads) * rank.dtype_bytes


def _cast_weights(rank: Rank, block: Block) -> float:
    """The half-precision copies of float32 weights, which are saved for the backward pass too."""
    dense = block.dense.trainable if rank.autocasts else 0
    is_cast_by_strategy = rank.dims.ep == 1 and not rank.autocasts
    experts = 0 if rank.dtype_bytes == 4 or is_cast_by_strategy else block.experts.trainable / rank.dims.ep
    return (dense + experts) * rank.dtype_bytes


def _saved_by_tiling(rank: Rank, layer: Block, tokens: int) -> float:
    """A tiled MLP saves its input, and the activations of one tile."""
    if not layer.mlps:
        return 0
    per_token = _saved_per_token(rank, layer.mlps) - rank.sizes.width * rank.residual_bytes
    return per_token * max(0, tokens - rank.sizes.width)


def _gradients(rank: Rank, layer: Block, tokens: int, is_tiled: bool) -> float:
    """The most that a layer's backward pass holds beyond what was saved: the gradients in its widest part."""
    mlp_tokens = min(tokens, rank.sizes.width) if is_tiled and layer.mlps else tokens
    mlp = 2 * layer.mlp_width * mlp_tokens
    attention = 4 * layer.attention_width * tokens
    return max(mlp, attention, layer.expert_gradients * tokens) * rank.dtype_bytes


def _head(rank: Rank, supervised: int) -> float:
    """The logits and what is computed from them, and of a trainable head its gradient and its cast."""
    sizes = rank.sizes
    weight = sizes.vocabulary * sizes.width
    is_trainable = sizes.rest.dense.largest_trainable >= weight
    cast = weight * rank.dtype_bytes if is_trainable and rank.autocasts else 0
    if not sizes.kernels.logit_transform:
        # The log-probabilities, and the gradients before and after them, all in float32.
        return cast + 12 * supervised * sizes.vocabulary
    rows = min(supervised, chunk_rows(sizes.vocabulary, rank.device))
    logits = rows * sizes.vocabulary
    softmax_bytes = rank.dtype_bytes
    # The logits' upcast and their log-softmax, in float32. A CPU's thread has these for only a few tokens at a time.
    if rank.device != "cpu":
        softmax_bytes += 4 if rank.dtype_bytes == 4 else 8
    if supervised > rows:  # The last chunk's gradient is still there.
        softmax_bytes += rank.dtype_bytes
    hidden_states = 2 * supervised * sizes.width * rank.dtype_bytes  # And their gradient.
    if not is_trainable:
        return hidden_states + logits * softmax_bytes
    # A chunk's part of the weight's gradient is added to the sum, which is float32.
    accumulating = (2 * logits + weight) * rank.dtype_bytes
    return hidden_states + 4 * weight + cast + max(logits * softmax_bytes, accumulating)


def activations_of(rank: Rank, micro_batch: Step, shared_prefix: int, long_rows: LongRows) -> Activations:
    """Counts a rank's part of a micro-batch, whose examples all begin with the same `shared_prefix` tokens."""
    sizes = rank.sizes
    lengths = [length for length, _ in micro_batch]
    if sizes.kernels.packing:
        tokens = keys = sum(lengths)
    else:
        keys = max(lengths)
        tokens = len(lengths) * keys
    if sizes.kernels.shared_prefixes:
        tokens -= shared_prefix * (len(lengths) - 1)
    tokens = math.ceil(tokens / rank.dims.cp)
    is_masked = sizes.kernels.packing and len(lengths) > 1 and not sizes.kernels.varlen_attention

    layers = []
    for layer in sizes.layers:
        per_token = _saved_per_token(rank, layer) + _exchanged_per_token(rank, layer)
        per_token += _attention_per_token(rank, layer, keys, is_masked)
        tiled = _saved_by_tiling(rank, layer, tokens) if long_rows.tiled_mlp else 0
        layers.append(per_token * tokens + _cast_weights(rank, layer) - tiled)
    gradients = max(_gradients(rank, layer, tokens, long_rows.tiled_mlp) for layer in sizes.layers)
    # One rank's slice may have all the supervised tokens.
    supervised = min(tokens, sum(supervised for _, supervised in micro_batch))
    head = sizes.rest.norms * rank.residual_bytes * tokens + _head(rank, supervised)
    if not rank.spec.training.gradient_checkpointing:
        return Activations(sum(layers) + head, sum(layers) + gradients, 0)

    hidden_states = tokens * sizes.width * rank.residual_bytes
    layer_inputs = len(layers) * hidden_states
    recomputed = max(layers) + gradients
    offloaded = layer_inputs if long_rows.offloading else 0
    kept: float = hidden_states if long_rows.offloading else layer_inputs
    if _is_fused(rank) and rank.autocasts and not rank.is_full:  # Fused LoRA keeps its factors' casts for the step.
        kept += sum(layer.dense.trainable for layer in sizes.layers) * rank.dtype_bytes
    return Activations(kept + head, kept + recomputed, offloaded)
