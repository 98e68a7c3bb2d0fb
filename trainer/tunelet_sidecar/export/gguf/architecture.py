"""How a model's configuration and weights are stated in GGUF, for each family that is supported."""

import re
from dataclasses import dataclass
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tunelet_model.architecture import text_model_name
from tunelet_sidecar.export.gguf import unsupported


@dataclass(frozen=True)
class _Family:
    architecture: str
    """llama.cpp's name for it."""
    interleaves_rope: bool = False
    """llama.cpp rotates adjacent features of a head, whereas transformers pairs the head's two halves."""
    has_biases: bool = False
    """Whether llama.cpp reads the biases that `attention_bias` and `mlp_bias` add."""
    sliding_window_period: int | None = None
    """llama.cpp gives every layer a sliding window but each nth. Without a period, it gives none one."""
    layers_of_27b: int | None = None
    """By this number of layers, llama.cpp recognizes the size of Gemma that scales its attention differently."""


_LLAMA = _Family("llama", interleaves_rope=True, has_biases=True)
_GEMMA_3 = _Family("gemma3", sliding_window_period=6, layers_of_27b=62)
_FAMILIES = {
    "gemma": _Family("gemma"),
    "gemma2": _Family("gemma2", sliding_window_period=2, layers_of_27b=46),
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "granite": _Family("granite", interleaves_rope=True, has_biases=True),
    "llama": _LLAMA,
    "ministral": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _Family("qwen2"),
    "qwen3": _Family("qwen3"),
}

_OUTSIDE_LAYERS = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_IN_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
# Gemma 2 and 3 normalize after each block too, and mean that by `post_attention_layernorm`.
_IN_LAYER_WITH_POST_NORMS = _IN_LAYER | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_LAYER_MODULE = re.compile(r"layers\.(\d+)\.(.+)")

# For each type of RoPE scaling, its parameters that llama.cpp obeys.
_ROPE_PARAMETERS = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
}
_ROPE_DEFAULTS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


class Architecture:
    """Translates one model, which may be on the meta device. Of a multimodal model, that is its language model."""

    def __init__(self, model: Any) -> None:
        """Raises `JobError` if llama.cpp would not compute what transformers does."""
        family = _FAMILIES.get(model.config.model_type)
        if family is None:
            raise unsupported(f"its type is {model.config.model_type}, and not one of {', '.join(_FAMILIES)}")
        self.name = family.architecture
        self._family = family
        self._prefix = f"{text_model_name(model) or model.base_model_prefix}."
        self._config = config = model.config.get_text_config()
        self._is_gemma = self.name.startswith("gemma")
        self._head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        self._check_rope()
        self._check_layers()

    def _check_rope(self) -> None:
        rope_type = self._rope["rope_type"]
        if rope_type not in _ROPE_PARAMETERS or (rope_type == "llama3" and self.name != "llama"):
            raise unsupported(f"its rope_type is {rope_type}")
        obeyed = {"rope_type", "type", "rope_theta", *_ROPE_PARAMETERS[rope_type]}
        for name, value in self._rope.items():
            if name not in obeyed and value not in (None, _ROPE_DEFAULTS.get(name)):
                raise unsupported(f"its RoPE has {name}: {value}")
        of_sliding_layers = self._config.rope_parameters.get("sliding_attention", {})
        if of_sliding_layers.get("rope_type", "default") != "default":
            raise unsupported("it scales the RoPE of its sliding-window layers")

    def _check_layers(self) -> None:
        config = self._config
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        if activation not in (("gelu", "gelu_pytorch_tanh") if self._is_gemma else ("silu",)):
            raise unsupported(f"its activation function is {activation}")

        expected: dict[str, object] = {"use_bidirectional_attention": False}
        if not self._family.has_biases:
            expected["attention_bias"] = False
        if self.name == "qwen2":
            expected["head_dim"] = config.hidden_size // config.num_attention_heads
        period = self._family.sliding_window_period
        if period:
            layers = range(1, config.num_hidden_layers + 1)
            expected["layer_types"] = ["sliding_attention" if layer % period else "full_attention" for layer in layers]
            is_27b = config.num_hidden_layers == self._family.layers_of_27b
            scalar = config.hidden_size // config.num_attention_heads if is_27b else self._head_dim
            expected["query_pre_attn_scalar"] = scalar
        for name, value in expected.items():
            if getattr(config, name, None) not in (None, value):
                raise unsupported(f"llama.cpp's {self.name} does not have its {name}")
        if self.name == "gemma2" and not (config.attn_logit_softcapping and config.final_logit_softcapping):
            raise unsupported("llama.cpp's gemma2 always soft-caps its logits")

    def check_untied_head(self) -> None:
        """Raises `JobError` unless the output layer may have other weights than the embedding."""
        if self.name in ("gemma", "gemma2"):
            raise unsupported(
                f"llama.cpp's {self.name} has one matrix for embed_tokens and lm_head, so they must be tied, and an "
                "adapter must train neither"
            )

    def _context_length(self) -> int:
        """Returns the longest sequence that llama.cpp computes correctly. A window that it lacks limits that."""
        config = self._config
        context: int = config.max_position_embeddings
        if self._rope["rope_type"] == "yarn":
            context = max(context, int(self._rope["original_max_position_embeddings"] * self._rope["factor"]))
        window = getattr(config, "sliding_window", None)
        has_window = window and "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
        if has_window and not self._family.sliding_window_period:
            return min(context, config.sliding_window)
        return context

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        """Adds the hyperparameters."""
        config = self._config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self._context_length())
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_dim)
        writer.add_value_length(self._head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)

        writer.add_rope_dimension_count(self._head_dim)
        writer.add_rope_freq_base(self._rope["rope_theta"])
        if self._rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self._rope["rope_type"]))
            writer.add_rope_scaling_factor(self._rope["factor"])
        if self._rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self._rope["original_max_position_embeddings"])

        if self._family.sliding_window_period:
            writer.add_sliding_window(config.sliding_window)
            if config.final_logit_softcapping:
                writer.add_final_logit_softcapping(config.final_logit_softcapping)
        if self.name == "gemma2":
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if self.name == "gemma3":
            theta = config.rope_parameters["sliding_attention"]["rope_theta"]
            writer.add_rope_freq_base_swa(theta)
            writer.add_float32("gemma3.rope.local.freq_base", theta)  # Ollama's own engine reads this instead.
        if self.name == "granite":
            writer.add_attention_scale(config.attention_multiplier)
            writer.add_embedding_scale(config.embedding_multiplier)
            writer.add_residual_scale(config.residual_multiplier)
            writer.add_logit_scale(config.logits_scaling)

    def computed_tensors(self) -> dict[str, Tensor]:
        """Returns what GGUF stores and transformers computes: the divisors of Llama 3's frequencies, [head_dim / 2]."""
        if self._rope["rope_type"] != "llama3":
            return {}
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self._config)
        unscaled = self._rope["rope_theta"] ** -(torch.arange(0, self._head_dim, 2) / self._head_dim)
        return {"rope_freqs.weight": unscaled / scaled}

    def tensor_name(self, name: str) -> str | None:
        """Returns a weight's name in GGUF, or None if text does not reach it."""
        if not name.startswith((self._prefix, "lm_head.")):
            return None
        module, _, kind = name.removeprefix(self._prefix).rpartition(".")
        in_layer = _LAYER_MODULE.fullmatch(module)
        if in_layer is None:
            return f"{_OUTSIDE_LAYERS[module]}.{kind}"
        names = _IN_LAYER_WITH_POST_NORMS if self.name in ("gemma2", "gemma3") else _IN_LAYER
        return f"blk.{in_layer[1]}.{names[in_layer[2]]}.{kind}"

    def convert(self, gguf_name: str, tensor: Tensor) -> Tensor:
        """Returns a weight as llama.cpp expects it, in the same shape."""
        module = gguf_name.split(".")[-2]
        if self._is_gemma and module.endswith("norm"):  # transformers adds the 1 in each forward pass.
            return tensor.float() + 1
        if self._family.interleaves_rope and module in ("attn_q", "attn_k"):
            halves: Tensor = tensor.unflatten(0, (-1, 2, self._head_dim // 2))  # [heads, 2, head_dim / 2, ...]
            return halves.transpose(1, 2).reshape(tensor.shape)
        return tensor
