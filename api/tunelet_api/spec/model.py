"""`spec.model`: the base model, its dtype and its quantization."""

from typing import Literal

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.graph_prefix import GraphPrefix
from tunelet_api.spec.lora import Lora
from tunelet_api.spec.rope_scaling import RopeScaling
from tunelet_api.spec.values import BUCKETS, Name, Uri, has_scheme_cel, readable

# The two other sections are public under this module too.
__all__ = ["GraphPrefix", "Lora", "Model", "Quantization", "SecretKey"]


class SecretKey(Section):
    """A reference to one key of a Secret."""

    name: Name
    """Name of a Secret in the job's namespace."""
    key: Name
    """Key within that Secret."""


class Quantization(Section):
    """bitsandbytes' settings for the frozen weights."""

    bits: Literal[4, 8] = 4
    """Bits per weight."""
    type: Literal["nf4", "fp4"] | None = None
    """The 4-bit format. Default: `nf4`."""
    double_quant: bool | None = None
    """Quantize the 4-bit format's scales too. Default: true."""
    compute_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The dtype of the 4-bit layers' matmuls. Default: `model.dtype`."""
    storage_dtype: Literal["uint8", "float32", "bfloat16", "float16"] | None = None
    """The dtype that stores the packed 4-bit values. Every strategy works with any. Default: `uint8`."""

    rules = (
        Rule(
            "self.bits == 4 || !(has(self.type) || has(self.doubleQuant) || has(self.computeDtype) "
            "|| has(self.storageDtype))",
            lambda quantization: quantization.bits == 4 or quantization.plain().keys() == {"bits"},
            "type, doubleQuant, computeDtype and storageDtype apply only to bits: 4",
        ),
    )


class Model(Section):
    """Where the base model comes from, and how it is loaded."""

    uri: Uri
    """A causal language model with safetensors weights: `hf://owner/name`, `s3://bucket/prefix` (or `gs://`,
    `az://`), `pvc://claim/path` or a directory."""
    revision: Name = "main"
    """Branch, tag or commit of an `hf://` model. It is resolved once, then pinned for every restart."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The dtype of the frozen weights and of the computation. Trainable parameters are always kept in float32. `auto`
    is bfloat16 on a GPU that supports it, else float32."""
    attention: Literal["auto", "sdpa", "flash", "eager"] = "auto"
    """`flash` is variable-length (varlen) attention with torch's fused kernel, which needs no mask. `auto` is `flash`
    if the model supports it and `training.kernels` is not `none`; else `sdpa` if the model has it, else `eager`."""
    quantization: Quantization | None = None
    """Quantize the frozen linear layers with bitsandbytes while they load (QLoRA)."""
    rope_scaling: RopeScaling | None = None
    """Stretch the model's context with transformers' rope parameters, such as `{rope_type: yarn, factor: 4}`. The
    result is exported with them."""
    token_secret: SecretKey | None = None
    """Hugging Face token, for a gated or private repository. `tunelet run` uses your own login instead."""
    cache: Uri | None = None
    """`pvc://claim/path` or, with `tunelet run`, a directory that keeps the download between attempts and jobs."""

    rules = (
        readable("uri"),
        readable("cache", ("pvc://",)),
        Rule(
            f"!has(self.cache) || {has_scheme_cel('self.uri', ('hf://', *BUCKETS))}",
            lambda model: model.cache is None or model.uri.startswith(("hf://", *BUCKETS)),
            "cache applies only to a model on the Hub or in a bucket; any other is read in place",
        ),
        Rule(
            "self.revision == 'main' || self.uri.startsWith('hf://')",
            lambda model: model.revision == "main" or model.uri.startswith("hf://"),
            "revision applies only to an hf:// model",
        ),
    )
