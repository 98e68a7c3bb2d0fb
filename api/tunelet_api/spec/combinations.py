"""Settings that cannot work together. The CRD's rules and the table in docs/layouts.md are generated from these."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunelet_api.schema import Rule
from tunelet_api.spec.objective import PREFERENCE, is_type_cel


@dataclass(frozen=True)
class Setting:
    """A setting's name in messages, and the test for it in CEL and in Python."""

    name: str
    cel: str
    is_set: Callable[[Any], object]


@dataclass(frozen=True)
class Conflict:
    """Two settings that cannot be combined, the reason, and what to use instead."""

    first: Setting
    second: Setting
    why: str
    instead: str

    @property
    def rule(self) -> Rule:
        """The validation rule that rejects the combination."""
        return Rule(
            f"!({self.first.cel} && {self.second.cel})",
            lambda spec: not (self.first.is_set(spec) and self.second.is_set(spec)),
            f"{self.first.name} does not work with {self.second.name}: {self.instead}",
        )


_FULL = Setting("method: full", "self.method == 'full'", lambda spec: spec.method == "full")
_FLOAT16 = Setting("model.dtype: float16", "self.model.dtype == 'float16'", lambda spec: spec.model.dtype == "float16")
_QUANTIZED = Setting("model.quantization", "has(self.model.quantization)", lambda spec: spec.model.quantization)
_INT8 = Setting(
    "8-bit quantization",
    "has(self.model.quantization) && self.model.quantization.bits == 8",
    lambda spec: spec.model.quantization and spec.model.quantization.bits == 8,
)
_EXPERT_LORA = Setting("lora.experts", "self.lora.experts", lambda spec: spec.lora.experts)
_DORA = Setting("lora.dora", "self.lora.dora", lambda spec: spec.lora.dora)
_DROPOUT = Setting("lora.dropout", "self.lora.dropout > 0.0", lambda spec: spec.lora.dropout)
_BIAS = Setting("lora.bias", "self.lora.bias != 'none'", lambda spec: spec.lora.bias != "none")
_FSDP = Setting("strategy: fsdp", "self.parallel.strategy == 'fsdp'", lambda spec: spec.parallel.strategy == "fsdp")
_DEEPSPEED = Setting(
    "strategy: deepspeed", "self.parallel.strategy == 'deepspeed'", lambda spec: spec.parallel.zero_stage
)
_ZERO_3 = Setting(
    "ZeRO stage 3",
    "has(self.parallel.deepspeed) && self.parallel.deepspeed.stage == 3",
    lambda spec: spec.parallel.zero_stage == 3,
)
_EXPERT_PARALLEL = Setting(
    "expertParallel", "self.parallel.expertParallel > 1", lambda spec: spec.parallel.expert_parallel > 1
)
_CONTEXT_PARALLEL = Setting(
    "contextParallel",
    "has(self.parallel.contextParallel) && self.parallel.contextParallel > 1",
    lambda spec: spec.parallel.context_parallel_size > 1,
)
_PADDED = Setting("data.packing: false", "!self.data.packing", lambda spec: not spec.data.packing)
_MASKED = Setting(
    "model.attention: sdpa or eager",
    "self.model.attention in ['sdpa', 'eager']",
    lambda spec: spec.model.attention in ("sdpa", "eager"),
)
_ON_CPU = Setting("expertsOnCpu", "self.parallel.expertsOnCpu", lambda spec: spec.parallel.experts_on_cpu)
_EXACT = Setting("evaluation.exactMatch", "self.evaluation.exactMatch", lambda spec: spec.evaluation.exact_match)
_MERGED = Setting("output.merged", "self.output.merged", lambda spec: spec.output.merged)
_GGUF = Setting("output.gguf", "has(self.output.gguf)", lambda spec: spec.output.gguf)
_WHOLE_TEXT = Setting("data.lossOn: all", "self.data.lossOn == 'all'", lambda spec: spec.data.loss_on == "all")
_PREFERENCE = Setting(
    "objective.type other than sft", is_type_cel(PREFERENCE), lambda spec: spec.objective_type != "sft"
)
_TEST = Setting("data.test", "has(self.data.test) && size(self.data.test) > 0", lambda spec: spec.data.test)
_GRAPH_PREFIX = Setting("graphPrefix", "has(self.graphPrefix)", lambda spec: spec.graph_prefix)

_CANNOT_SHARD = "An 8-bit layer keeps a full copy of its weight, so it cannot be sharded."
_MOVES_TO_GPU = "It moves every weight to the GPU."
_ONLY_FROZEN = "Only frozen experts stay on the CPU."
_NO_PEFT = "peft cannot load such an adapter."

CONFLICTS = (
    Conflict(_QUANTIZED, _FULL, "Quantized weights cannot be trained.", "use method: lora, or no quantization"),
    Conflict(_QUANTIZED, _BIAS, "bitsandbytes rounds a bias to its input's dtype.", "use lora.bias: none"),
    Conflict(_INT8, _ZERO_3, _CANNOT_SHARD, "use bits: 4, or stage: 2"),
    Conflict(_INT8, _FSDP, _CANNOT_SHARD, "use bits: 4, or strategy: ddp"),
    Conflict(_FLOAT16, _DEEPSPEED, "DeepSpeed skips a step that overflows.", "use bfloat16, or strategy: fsdp"),
    Conflict(_EXPERT_PARALLEL, _DEEPSPEED, "ZeRO assumes that all ranks have the same model.", "use strategy: fsdp"),
    Conflict(_CONTEXT_PARALLEL, _PADDED, "The ranks share one packed sequence.", "use data.packing: true"),
    Conflict(_CONTEXT_PARALLEL, _MASKED, "Heads are exchanged in variable-length attention.", "use attention: auto"),
    Conflict(_ON_CPU, _DEEPSPEED, _MOVES_TO_GPU, "use strategy: ddp, or stage: 3 with offloadParams"),
    Conflict(_ON_CPU, _FSDP, _MOVES_TO_GPU, "use strategy: ddp, or expertParallel instead"),
    Conflict(_ON_CPU, _FULL, _ONLY_FROZEN, "use method: lora, or expertParallel instead"),
    Conflict(_ON_CPU, _EXPERT_LORA, _ONLY_FROZEN, "use lora.experts: false, or expertParallel instead"),
    Conflict(_EXPERT_LORA, _DORA, _NO_PEFT, "use lora.dora: false"),
    Conflict(_EXPERT_LORA, _DROPOUT, _NO_PEFT, "use lora.dropout: 0"),
    Conflict(_EXACT, _WHOLE_TEXT, "No answer is marked.", "use data.lossOn: assistant"),
    Conflict(_WHOLE_TEXT, _PREFERENCE, "Only answers are compared.", "use data.lossOn: assistant"),
    Conflict(_EXACT, _PREFERENCE, "No answer is the one right answer.", "use evalRewardAccuracy instead"),
    Conflict(_TEST, _GRAPH_PREFIX, "Test rows have no table of embeddings.", "use data.validation"),
    Conflict(_MERGED, _FULL, "There is no adapter to merge.", "use final/, which is a whole model already"),
    Conflict(_GGUF, _GRAPH_PREFIX, "llama.cpp cannot be given the prefix.", "use final/ with transformers"),
)
