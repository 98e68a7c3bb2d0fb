"""What a strategy keeps of the weights, the gradients and the optimizer's state, and the buffers that it needs."""

from typing import NamedTuple

from tunelet_api.spec import DeepSpeed
from tunelet_trainer.parallel.zero import engine_config
from tunelet_trainer.planner.rank import Rank
from tunelet_trainer.planner.sizes import Block, Weights

_SCALE_BYTES_PER_WEIGHT = 0.03
# Those of DeepSpeed's settings that decide its memory, and that we leave at its defaults.
_DEEPSPEED_DEFAULTS = {"stage3_max_reuse_distance": 1e9, "stage3_prefetch_bucket_size": 5e7, "sub_group_size": 1e9}


class Buffers(NamedTuple):
    """The bytes that a strategy holds for a while. The three do not coincide."""

    forward: float
    """At the end of a forward pass, beside all activations."""
    backward: float
    """Early in a backward pass, beside nearly all activations."""
    alone: float
    """Without activations: while the model loads, at the start and the end of a pass, or in the optimizer's step."""


class State(NamedTuple):
    """One rank's bytes, apart from activations."""

    weights: float
    optimizer: float
    """With the gradients."""
    host: float
    """What a GPU has offloaded."""
    buffers: Buffers


def _frozen_bytes(rank: Rank, weights: Weights) -> float:
    quantization = rank.spec.model.quantization
    stored_bits = None if rank.spec.loads_by_layer else rank.sizes.stored_bits
    bits = quantization.bits if quantization else stored_bits
    quantizable_bytes = bits / 8 + _SCALE_BYTES_PER_WEIGHT if bits else rank.dtype_bytes
    return weights.frozen * rank.dtype_bytes + weights.quantizable * quantizable_bytes


def _unsharded_bytes(rank: Rank, weights: Weights) -> float:
    """Returns the size of the weights as the model computes with them."""
    return _frozen_bytes(rank, weights) + weights.trainable * rank.trainable_bytes


def _fsdp_buffers(rank: Rank) -> Buffers:
    """The weights outside the layers stay gathered through a pass, and each layer while it computes."""

    def sharded_by_fsdp(block: Block) -> Weights:
        return block.dense + block.experts if rank.dims.ep == 1 else block.dense

    layers = [sharded_by_fsdp(block) for block in rank.sizes.layers]
    layer = max(_unsharded_bytes(rank, weights) for weights in layers)
    layer_trainable = max(weights.trainable for weights in layers)
    outside = sharded_by_fsdp(rank.sizes.rest)
    root = _unsharded_bytes(rank, outside)
    # gloo copies a collective's whole tensor, and NCCL nothing.
    copies = 2 if rank.device == "cpu" else 1
    # A gradient, the reduce-scatter's input in float32, and its output.
    reduced_bytes = rank.trainable_bytes + 4 * copies + 4 / rank.dims.dp_shard
    head_gradient = outside.largest_trainable * rank.trainable_bytes
    return Buffers(
        # An all-gather's output is copied into the parameters, and freed after the next.
        forward=root + layer,
        # The layer, the next one's all-gather, and the input of the last one's reduce-scatter.
        backward=root + head_gradient + (1 + copies) * layer + layer_trainable * (reduced_bytes + 4),
        alone=max(2 * root + 2 * layer, outside.trainable * reduced_bytes),
    )


def _accumulation_bytes(rank: Rank, weights: Weights) -> float:
    """Returns the largest gradient that autograd holds before it adds it to a float32 one."""
    before_upcast = rank.dtype_bytes if rank.dtype_bytes < 4 else 0
    return weights.largest_trainable * (4 + before_upcast)


def _ddp_buffers(rank: Rank) -> Buffers:
    """Gradients are all-reduced in place. Tied embeddings hold the head's gradient until they have their own."""
    in_layers = max(_accumulation_bytes(rank, block.dense) for block in rank.sizes.layers)
    head_gradient = 4 * rank.sizes.rest.dense.largest_trainable
    return Buffers(forward=0, backward=head_gradient + in_layers, alone=2 * head_gradient)


def _data_parallel(rank: Rank) -> State:
    """Of `ddp` and `fsdp`, each with or without expert parallelism."""
    blocks = (*rank.sizes.layers, rank.sizes.rest)
    dense = sum((block.dense for block in blocks), Weights())
    experts = sum((block.experts for block in blocks), Weights())
    dense_share = 1 / rank.dims.dp_shard
    expert_share = 1 / rank.dims.ep if rank.dims.ep > 1 else dense_share
    frozen_experts = _frozen_bytes(rank, experts) * expert_share
    frozen = _frozen_bytes(rank, dense) * dense_share + frozen_experts
    trainable = dense.trainable * dense_share + experts.trainable * expert_share
    host = frozen_experts if rank.spec.parallel.experts_on_cpu and rank.device != "cpu" else 0

    buffers = _fsdp_buffers(rank) if rank.is_fsdp else _ddp_buffers(rank)
    if rank.dims.ep > 1 or not rank.is_fsdp:
        of_experts = _accumulation_bytes(rank, experts) / rank.dims.ep
        buffers = buffers._replace(backward=buffers.backward + of_experts)
    return State(frozen + 4 * trainable - host, 12 * trainable, host, buffers)


class _Zero:
    """DeepSpeed's allocations, as its pinned version makes them."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._weights = rank.sizes.weights
        self._partition = self._weights.trainable / rank.dims.dp_shard
        self._is_bfloat16 = rank.trainable_bytes < 4
        settings = rank.spec.parallel.deepspeed or DeepSpeed()
        self._offloads_optimizer = settings.offload_optimizer and rank.device != "cpu"
        self._offloads_params = settings.offload_params and rank.device != "cpu"
        self._config = _DEEPSPEED_DEFAULTS | engine_config(rank.spec, self._is_bfloat16)["zero_optimization"]

    def _bucket(self) -> float:
        """The buffer that collects gradients. On a CPU, pages that are never written take no memory."""
        elements: float = self._config["reduce_bucket_size"]
        if self._rank.device == "cpu":
            elements = min(elements, self._weights.trainable)
        count = 2 if self._config.get("overlap_comm") and self._rank.zero_stage < 3 else 1
        return count * elements * self._rank.trainable_bytes

    def _reduction(self) -> tuple[float, float]:
        """Returns the bytes that reducing gradients takes early in a backward pass, and at its end.

        A full bucket, or a gradient too large for one, is copied. Of bfloat16 gradients, the rank's own are upcast.
        """
        rank = self._rank
        largest = self._weights.largest_trainable
        bucket: float = self._config["reduce_bucket_size"]
        elements = max(largest, min(bucket, self._weights.trainable))
        gradient = largest * rank.trainable_bytes
        reducing = gradient + elements * rank.trainable_bytes
        if self._is_bfloat16:
            reducing += 4 * (elements / rank.dims.dp_shard if rank.zero_stage == 3 else largest)
        fills_bucket = self._weights.trainable > bucket
        return reducing if fills_bucket else gradient, reducing

    def stage_1_or_2(self) -> State:
        rank = self._rank
        partition = self._partition
        largest = self._weights.largest_trainable
        if rank.zero_stage == 1:
            gradients = 4.0 * self._weights.trainable
        elif self._is_bfloat16:  # One flat buffer, which stays on the device even if the optimizer is offloaded.
            gradients = 4 * partition
        elif self._offloads_optimizer:
            gradients = 0
        else:  # A micro-batch's gradients, and the sum of the earlier ones'. It holds parameters whole.
            gradients = 8 * min(self._weights.trainable, partition + largest / 2)

        # The gradient norm upcasts each gradient to float64. Gradients that are not in one buffer are flattened.
        flattened = 0 if self._is_bfloat16 or self._offloads_optimizer else 4 * partition
        step = max(8 * min(largest, partition), flattened)
        bucket = self._bucket()
        early, last = self._reduction()
        if rank.zero_stage == 1:  # It reduces in the optimizer's step, and keeps the bucket after that.
            buffers = Buffers(bucket, bucket + _accumulation_bytes(rank, self._weights), bucket + max(step, last))
        else:
            buffers = Buffers(0, bucket + early, max(step, bucket + last))

        weights = _unsharded_bytes(rank, self._weights)
        if self._offloads_optimizer:
            staging = largest * rank.trainable_bytes
            return State(weights, gradients + staging, (20 + rank.trainable_bytes) * partition, buffers)
        return State(weights, 12 * partition + gradients, 0, buffers)

    def _gathered(self) -> tuple[float, float]:
        """Returns the bytes that stage 3 keeps gathered, and those of its largest all-gather.

        It releases no weight that the backward pass will need within the reuse distance, and prefetches others.
        """
        sizes = self._rank.sizes
        largest_module = max(sizes.vocabulary * sizes.width, *(block.experts.total for block in sizes.layers))
        prefetched = self._config["stage3_prefetch_bucket_size"]
        kept = max(largest_module, self._config["stage3_max_reuse_distance"]) + prefetched
        total = self._weights.total
        bytes_per_weight = _unsharded_bytes(self._rank, self._weights) / total
        return min(total, kept) * bytes_per_weight, min(total, max(largest_module, prefetched)) * bytes_per_weight

    def _loading(self) -> float:
        """A block is whole before it is sharded. In bfloat16 it is read in float32, and compared with its rounding."""
        blocks = [block.dense + block.experts for block in (*self._rank.sizes.layers, self._rank.sizes.rest)]
        whole = max(_frozen_bytes(self._rank, weights) + 4 * weights.trainable for weights in blocks)
        return whole + 6 * self._weights.largest_trainable if self._is_bfloat16 else whole

    def stage_3(self) -> State:
        rank = self._rank
        partition = self._partition
        gathered, all_gather = self._gathered()
        copy = all_gather if rank.device == "cpu" else 0  # gloo gathers into a buffer of its own.
        largest_part = self._weights.largest_trainable / rank.dims.dp_shard
        # The step flattens a sub-group's gradients, and the norm upcasts each gradient to float64.
        flattened = 0 if self._offloads_optimizer else 4 * min(partition, self._config["sub_group_size"] + largest_part)
        early, last = self._reduction()
        alone = max(last, flattened, 12 * largest_part, self._loading())
        buffers = Buffers(gathered + copy, gathered + max(copy, early), alone)

        weights = _unsharded_bytes(rank, self._weights) / rank.dims.dp_shard
        host_weights = weights if self._offloads_params else 0
        if self._offloads_optimizer:  # The host has the gradients twice: as they accumulate, and for the optimizer.
            return State(weights - host_weights, self._bucket(), host_weights + 20 * partition, buffers)
        return State(weights - host_weights, 16 * partition + self._bucket(), host_weights, buffers)


def state_of(rank: Rank) -> State:
    """Counts what a rank holds under its job's strategy."""
    if rank.zero_stage == 3:
        return _Zero(rank).stage_3()
    return _Zero(rank).stage_1_or_2() if rank.zero_stage else _data_parallel(rank)
