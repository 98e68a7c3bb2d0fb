"""Counts a model's parameters, and the activations that a token saves for the backward pass, on the meta device."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunelet_model.base import embedding_width, layers_of
from tunelet_model.compat.peft import adapted_path, is_lora_factor
from tunelet_model.dequantization import packed_bits
from tunelet_model.moe import fused_experts, plain_experts
from tunelet_model.quantization import quantizable
from tunelet_model.tiled_mlp import dense_mlps
from tunelet_model.train_model import TrainModel
from tunelet_trainer.kernels.plan import KernelPlan, expected_plan, why_no_context_parallel


@dataclass
class Weights:
    """Parameter counts."""

    frozen: int = 0
    quantizable: int = 0
    """Frozen too, but not counted in `frozen`."""
    trainable: int = 0
    largest_trainable: int = 0
    """The size of the largest trainable tensor."""

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(
            self.frozen + other.frozen,
            self.quantizable + other.quantizable,
            self.trainable + other.trainable,
            max(self.largest_trainable, other.largest_trainable),
        )

    @property
    def total(self) -> int:
        return self.frozen + self.quantizable + self.trainable


@dataclass
class Block:
    """A decoder layer, or everything outside the layers. Activations are counted in elements per token."""

    dense: Weights = field(default_factory=Weights)
    experts: Weights = field(default_factory=Weights)
    activations: int = 0
    repeated_kv: int = 0
    """Keys and values that are repeated for each query head, which only attention with a mask does."""
    norms: int = 0
    """The inputs of the norms, which are float32 whatever the dtype."""
    inputs: int = 0
    """The saved inputs of the trainable linear layers, where they share them with each other and with attention."""
    copied_inputs: int = 0
    """The same where each layer saves a copy."""
    adapted_outputs: int = 0
    """The outputs of the layers that have an adapter, which DoRA saves."""
    attention_width: int = 0
    """The size of all query heads together."""
    mlp_width: int = 0
    """The intermediate size of the widest MLP."""
    expert_gradients: int = 0
    """The gradients that the backward pass through the experts holds at one time."""
    mlps: "Block | None" = None
    """The part of these activations that is in MLPs which can be tiled."""


@dataclass(frozen=True)
class Sizes:
    """All that the estimate needs to know of a model."""

    layers: list[Block]
    rest: Block
    width: int
    vocabulary: int
    heads: int
    kv_heads: int
    experts: int
    """Per layer, if they can be sharded or kept on the CPU."""
    stored_bits: int | None
    """Of a bitsandbytes release. Its weights stay packed unless it is loaded by layer."""
    narrow_values: bool
    """Attention's values are narrower than its keys, as DeepSeek's are."""
    allows_context_parallel: bool
    kernels: KernelPlan

    @property
    def weights(self) -> Weights:
        return sum((block.dense + block.experts for block in (*self.layers, self.rest)), Weights())


class _Linear(NamedTuple):
    in_features: int
    out_features: int
    is_trainable: bool


def _features(linear: nn.Module) -> tuple[int, int]:
    """Returns the input and the output size. GPT-2's Conv1D stores its weight transposed."""
    first, second = linear.get_parameter("weight").shape
    return (first, second) if isinstance(linear, Conv1D) else (second, first)


def _layer_config(model: PreTrainedModel, index: int) -> Any:
    """Returns a layer's config. Where the layers differ, the model's own refuses to give the sizes that do."""
    config = model.config.get_text_config()
    return config.per_layer_config[index] if config.is_heterogeneous else config


class _Counter:
    """Counts one block after another. A tied parameter counts in the first that has it."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._config: Any = None
        self._width = embedding_width(model)
        self._quantizable = quantizable(model)
        self._experts = set(fused_experts(model).values())
        self._seen: set[int] = set()

    @property
    def _heads(self) -> int:
        return getattr(self._config, "num_attention_heads", 1)

    @property
    def _kv_heads(self) -> int:
        return getattr(self._config, "num_key_value_heads", None) or self._heads

    def count(self, modules: dict[str, nn.Module], config: Any, mlps: Sequence[nn.Module] = ()) -> Block:
        self._config = config
        block = Block()
        for name, module in modules.items():
            parameters = [p for p in module.parameters(recurse=False) if id(p) not in self._seen]
            self._seen.update(map(id, parameters))
            self._count_parameters(block, module, parameters)
            if parameters and "Norm" in type(module).__name__:
                block.norms += self._norm_inputs(name, parameters[0].numel())
            if module in self._experts:
                self._count_experts(block, module, any(p.requires_grad for p in parameters))
        self._count_linears(block, modules)
        in_mlps = {part for mlp in mlps for part in mlp.modules()}
        if in_mlps:
            block.mlps = Block()
            self._count_linears(block.mlps, {name: module for name, module in modules.items() if module in in_mlps})
        return block

    def _count_parameters(self, block: Block, module: nn.Module, parameters: list[nn.Parameter]) -> None:
        weights = block.experts if module in self._experts else block.dense
        for parameter in parameters:
            if parameter.requires_grad:
                weights.trainable += parameter.numel()
                weights.largest_trainable = max(weights.largest_trainable, parameter.numel())
            elif module in self._quantizable:
                weights.quantizable += parameter.numel()
            else:
                weights.frozen += parameter.numel()

    def _norm_inputs(self, name: str, size: int) -> int:
        if size != getattr(self._config, "head_dim", 0):
            return size
        heads: dict[str, int] = {"q_norm": self._heads, "k_norm": self._kv_heads}
        return size * heads.get(name.rpartition(".")[2], 1)

    def _count_experts(self, block: Block, experts: nn.Module, is_trainable: bool) -> None:
        intermediate = experts.get_parameter("down_proj")[0].numel() // self._width
        per_expert = 3 * intermediate + self._width
        if is_trainable:
            per_expert += intermediate + self._width
        top_k: int = getattr(self._config, "num_experts_per_tok", 2)
        block.activations += top_k * per_expert
        block.expert_gradients = top_k * 2 * max(intermediate, self._width)

    def _count_linears(self, block: Block, modules: dict[str, nn.Module]) -> None:
        by_parent: dict[str, list[_Linear]] = defaultdict(list)
        for name, module in modules.items():
            if not isinstance(module, nn.Linear | Conv1D) or is_lora_factor(name):
                continue
            path = adapted_path(name)
            has_adapter = isinstance(modules[path], LoraLayer)
            linear = _Linear(*_features(module), has_adapter or module.weight.requires_grad)
            by_parent[path.rpartition(".")[0]].append(linear)
            if has_adapter:
                block.adapted_outputs += linear.out_features
        for parent, linears in by_parent.items():
            self._count_sublayer(block, linears, is_attention="attn" in parent or "attention" in parent)

    def _count_sublayer(self, block: Block, linears: list[_Linear], is_attention: bool) -> None:
        inner = max((linear.in_features for linear in linears if linear.out_features == self._width), default=0)
        saved_inputs = [linear.in_features for linear in linears if linear.is_trainable]
        distinct_inputs = set(saved_inputs)
        if is_attention:  # It saves queries, keys, values and its output.
            repeated_kv = round(2 * inner * (1 - self._kv_heads / self._heads))
            block.activations += 4 * inner - repeated_kv
            block.repeated_kv += repeated_kv
            block.attention_width = max(block.attention_width, inner)
            if inner != self._width:
                distinct_inputs.discard(inner)
        else:  # An MLP saves its gate, the gate's activation, and what that multiplies.
            block.activations += 3 * inner
            block.mlp_width = max(block.mlp_width, inner)
        block.inputs += sum(distinct_inputs)
        block.copied_inputs += sum(saved_inputs)


def sizes_of(train_model: TrainModel) -> Sizes:
    """Counts a model, which needs no weights for it."""
    model = train_model.model
    config = _layer_config(model, 0)
    counter = _Counter(model)
    layers = layers_of(model).values()
    blocks = [
        counter.count(dict(layer.named_modules()), _layer_config(model, i), dense_mlps(layer))
        for i, layer in enumerate(layers)
    ]
    in_layers = {module for layer in layers for module in layer.modules()}
    outside = {name: module for name, module in train_model.named_modules() if module not in in_layers}
    rest = counter.count(outside, config)
    expert_counts = [len(experts.get_parameter("down_proj")) for experts in plain_experts(model).values()]
    heads = getattr(config, "num_attention_heads", 0)
    return Sizes(
        layers=blocks or [Block()],
        rest=rest,
        width=embedding_width(model),
        vocabulary=len(model.get_output_embeddings().weight),
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        narrow_values=hasattr(config, "qk_nope_head_dim"),
        experts=min(expert_counts, default=0),
        stored_bits=packed_bits(model),
        allows_context_parallel=not why_no_context_parallel(model),
        kernels=expected_plan(train_model),
    )
