"""Estimates one rank's peak memory from what its strategy keeps of the weights, the optimizer and a micro-batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tunelet_api.spec import DeepSpeed, Spec
from tunelet_api.spec.deepspeed_config import users_part
from tunelet_data.sampler import MICRO_BATCH_TOKENS, assign_to_ranks
from tunelet_trainer.kernels.cross_entropy import chunk_rows
from tunelet_trainer.parallel.dims import ParallelDims
from tunelet_trainer.planner.long_rows import NEITHER, LongRows
from tunelet_trainer.planner.sizes import Block, Sizes, Weights

_MIB = 2**20
# On a CPU, Python with torch and transformers loaded. On a GPU, the workspaces of cuBLAS.
_RUNTIME = {"cpu": 560 * _MIB, "cuda": 64 * _MIB}
_SCALE_BYTES_PER_WEIGHT = 0.03
_BUCKET_ELEMENTS = 2**25
# DeepSpeed's defaults.
_MAX_REUSE_DISTANCE = 1e9
_PREFETCH_BUCKET_SIZE = 5e7
# The log-probabilities, and the gradients before and after them, all in float32.
_BYTES_PER_LOGIT = 12

Step = list[tuple[int, int]]
"""For each example of a batch, its tokens and its supervised tokens."""


@dataclass(frozen=True)
class Estimate:
    """One rank's memory, in bytes."""

    weights: float
    optimizer: float
    """Gradients and Adam's moments."""
    communication: float
    """Gathered layers and gradient buckets."""
    activations: float
    runtime: float
    host: float
    """What a rank on a GPU offloads to host memory."""
    long_rows: LongRows = NEITHER

    @property
    def peak(self) -> int:
        """The total on the device."""
        return round(self.weights + self.optimizer + self.communication + self.activations + self.runtime)


class _State(NamedTuple):
    weights: float
    optimizer: float
    host: float


class _Rank:
    """The parts of the estimate, each in bytes."""

    def __init__(self, sizes: Sizes, spec: Spec, device: str, dims: ParallelDims, prefix_length: int) -> None:
        self.sizes = sizes
        self.spec = spec
        self.device = device
        self.dims = dims
        self.shared_prefix = prefix_length if sizes.kernels.shared_prefixes else 0
        self.zero_stage = spec.parallel.zero_stage
        self.is_fsdp = spec.parallel.strategy == "fsdp"
        self.is_full = spec.method == "full"
        is_float32 = spec.model.dtype == "float32" or (spec.model.dtype == "auto" and device == "cpu")
        self.dtype_bytes = 4 if is_float32 else 2
        # Of the copy of a trainable weight that the model computes with.
        self.trainable_bytes = self.dtype_bytes if self.is_full and (self.is_fsdp or self.zero_stage > 1) else 4
        self.residual_bytes = self.trainable_bytes if self.is_full else self.dtype_bytes

    def _frozen(self, weights: Weights) -> float:
        quantization = self.spec.model.quantization
        stored_bits = None if self.spec.loads_by_layer else self.sizes.stored_bits
        bits = quantization.bits if quantization else stored_bits
        quantizable_bytes = bits / 8 + _SCALE_BYTES_PER_WEIGHT if bits else self.dtype_bytes
        return weights.frozen * self.dtype_bytes + weights.quantizable * quantizable_bytes

    def _gathered(self, block: Block) -> tuple[float, int]:
        """Returns the bytes of an unsharded block, and the count of its trainable parameters."""
        weights = block.dense + block.experts if self.dims.ep == 1 else block.dense
        return self._frozen(weights) + weights.trainable * self.trainable_bytes, weights.trainable

    def state(self) -> _State:
        """The weights, and the optimizer with the gradients."""
        blocks = (*self.sizes.layers, self.sizes.rest)
        dense = sum((block.dense for block in blocks), Weights())
        experts = sum((block.experts for block in blocks), Weights())
        dense_share = 1 / self.dims.dp_shard if self.is_fsdp or self.zero_stage == 3 else 1
        expert_share = 1 / self.dims.ep if self.dims.ep > 1 else dense_share
        frozen_experts = self._frozen(experts) * expert_share
        frozen = self._frozen(dense) * dense_share + frozen_experts
        trainable = dense.trainable * dense_share + experts.trainable * expert_share
        if self.zero_stage:
            return self._zero_state(frozen, trainable, (dense + experts).trainable / self.dims.dp_shard)
        host = frozen_experts if self.spec.parallel.experts_on_cpu and self.device != "cpu" else 0
        return _State(frozen + 4 * trainable - host, 12 * trainable, host)

    def _zero_state(self, frozen: float, trainable: float, partition: float) -> _State:
        """`trainable` counts the parameters that this rank holds, and `partition` those that it updates."""
        weights = frozen + self.trainable_bytes * trainable
        masters = 16 * partition
        gradients = 4 * (trainable if self.zero_stage == 1 else partition)
        if self.device == "cpu":
            return _State(weights, masters + gradients, 0)
        settings = self.spec.parallel.deepspeed or DeepSpeed()
        host_weights = weights if settings.offload_params else 0
        host_optimizer = 0.0
        if settings.offload_optimizer:
            host_optimizer = masters if self.zero_stage == 1 else masters + gradients
        return _State(weights - host_weights, masters + gradients - host_optimizer, host_weights + host_optimizer)

    def communication(self) -> float:
        """Gathered layers and gradient buckets."""
        layer, layer_trainable = max(map(self._gathered, self.sizes.layers))
        rest, rest_trainable = self._gathered(self.sizes.rest)
        trainable = max(layer_trainable, rest_trainable)
        if self.is_fsdp:  # The next layer is prefetched, and a layer's gradients are copied for the reduce-scatter.
            return rest + 3 * layer + trainable * (self.trainable_bytes + 4)
        if not self.zero_stage:
            return 4 * trainable
        buckets = 2 * _BUCKET_ELEMENTS * self.trainable_bytes
        gathered = rest + 2 * layer + self._kept_by_zero_3() if self.zero_stage == 3 else 0
        return buckets + trainable * self.trainable_bytes + gathered

    def _kept_by_zero_3(self) -> float:
        """ZeRO-3 keeps the last layers gathered for the backward pass, and prefetches others."""
        config = users_part(self.spec)
        reused = float(config.get("zero_optimization.stage3_max_reuse_distance", _MAX_REUSE_DISTANCE)) / 2
        prefetched = float(config.get("zero_optimization.stage3_prefetch_bucket_size", _PREFETCH_BUCKET_SIZE))
        parameters = sum((block.dense + block.experts).total for block in self.sizes.layers)
        all_layers = sum(self._gathered(block)[0] for block in self.sizes.layers)
        return min(1, (reused + prefetched) / parameters) * all_layers

    def _saved_per_token(self, block: Block) -> float:
        """What a block saves for the backward pass, apart from attention's scores and masks."""
        spec = self.spec
        is_fused = spec.training.kernels != "none" and self.zero_stage != 3
        is_plain_lora = not (self.is_full or spec.lora.dora or spec.model.quantization or self.sizes.stored_bits)
        # Autocast copies an input for each layer that reads it, unless LoRA is fused. Dropout does so too.
        copies_inputs = spec.lora.dropout or (self._autocasts() and not (is_fused and is_plain_lora))
        elements = block.activations + (block.copied_inputs if copies_inputs else block.inputs)
        if spec.lora.dora:
            elements += 2 * block.adapted_outputs
        if is_fused:
            norm_bytes = self.residual_bytes
        elif self.is_full:
            norm_bytes = 4 + self.residual_bytes
        else:
            norm_bytes = 4
        return elements * self.dtype_bytes + block.norms * norm_bytes

    def _autocasts(self) -> bool:
        return self.dtype_bytes < 4 and self.trainable_bytes == 4

    def _attention_per_token(self, layer: Block, keys: int, is_masked: bool) -> float:
        """What attention saves where each query is scored against `keys` keys without a fused kernel or with a mask."""
        sizes = self.sizes
        has_no_kernel = sizes.narrow_values and self.device == "cpu" and not sizes.kernels.varlen_attention
        if has_no_kernel or self.spec.model.attention == "eager":
            score_bytes = 4 if self.dtype_bytes == 4 else 6  # The softmax in float32, and its cast.
            return layer.repeated_kv * self.dtype_bytes + keys * sizes.heads * score_bytes
        return (layer.repeated_kv + keys) * self.dtype_bytes if is_masked else 0

    def _cast_weights(self, block: Block) -> float:
        """The half-precision copies of float32 weights, which are saved for the backward pass too."""
        dense = block.dense.trainable if self._autocasts() else 0
        experts = block.experts.trainable / self.dims.ep if self.dtype_bytes < 4 else 0
        return (dense + experts) * self.dtype_bytes

    def _saved_by_tiling(self, layer: Block, tokens: int) -> float:
        """A tiled MLP saves its input, and the activations of one tile."""
        if not layer.mlps:
            return 0
        per_token = self._saved_per_token(layer.mlps) - self.sizes.width * self.residual_bytes
        return per_token * max(0, tokens - self.sizes.width)

    def activations(self, micro_batch: Step, long_rows: LongRows) -> tuple[float, float]:
        """Returns the bytes on the device, and those that are offloaded to the host."""
        sizes = self.sizes
        lengths = [length for length, _ in micro_batch]
        if sizes.kernels.packing:
            tokens = keys = sum(lengths)
        else:
            keys = max(lengths)
            tokens = len(lengths) * keys
        tokens -= self.shared_prefix * (len(lengths) - 1)
        is_masked = sizes.kernels.packing and len(lengths) > 1 and not sizes.kernels.varlen_attention

        layers = []
        for layer in sizes.layers:
            per_token = self._saved_per_token(layer) + self._attention_per_token(layer, keys, is_masked)
            tiled = self._saved_by_tiling(layer, tokens) if long_rows.tiled_mlp else 0
            layers.append(per_token * tokens + self._cast_weights(layer) - tiled)
        logit_rows = sum(supervised for _, supervised in micro_batch)
        if sizes.kernels.logit_transform:
            logit_rows = min(logit_rows, chunk_rows(sizes.vocabulary, self.device))
        rest = self._saved_per_token(sizes.rest) * tokens + self._cast_weights(sizes.rest)
        rest += _BYTES_PER_LOGIT * sizes.vocabulary * logit_rows
        if self.spec.training.gradient_checkpointing:
            layer_inputs = len(layers) * tokens * sizes.width * self.residual_bytes
            if long_rows.offloading:  # One layer's input is on the device.
                return layer_inputs / len(layers) + max(rest, 2 * max(layers)), layer_inputs
            return layer_inputs + max(rest, 2 * max(layers)), 0
        return sum(layers) + max(rest, max(layers)), 0

    def micro_batches(self, steps: list[Step]) -> Iterator[Step]:
        """Yields the micro-batches of all ranks in these steps."""
        max_tokens = self.spec.training.micro_batch_tokens or MICRO_BATCH_TOKENS[self.device]
        for step in steps:
            lengths = [length for length, _ in step]
            ranks = min(self.dims.dp, len(step))
            for of_rank in assign_to_ranks(lengths, ranks, max_tokens, self.sizes.kernels.packing):
                for indices in filter(None, of_rank):
                    yield [step[index] for index in indices]


def estimate(
    sizes: Sizes, spec: Spec, device: str, world: int, steps: list[Step], shared: int = 0, long_rows: LongRows = NEITHER
) -> Estimate:
    """Estimates the peak of one of `world` ranks over these steps. All examples have a prefix of `shared` tokens."""
    rank = _Rank(sizes, spec, device, ParallelDims.of(spec.parallel, world), shared)
    state = rank.state()
    micro_batches = list(rank.micro_batches(steps))
    most_tokens = max(micro_batches, key=lambda batch: sum(length for length, _ in batch))
    most_supervised = max(micro_batches, key=lambda batch: sum(supervised for _, supervised in batch))
    peaks = [rank.activations(batch, long_rows) for batch in (most_tokens, most_supervised)]
    activations, offloaded = map(max, *peaks)
    host = state.host + offloaded
    return Estimate(
        state.weights, state.optimizer, rank.communication(), activations, _RUNTIME[device], host, long_rows
    )
