"""The base model, and what is trained on top of it."""

from typing import Literal

from pydantic import Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.values import Column, Count, Name, Uri, readable


class SecretKey(Section):
    name: Name
    """Name of a Secret in the job's namespace."""
    key: Name
    """Key within that Secret."""


class Quantization(Section):
    bits: Literal[4, 8] = 4
    """Bits for each weight."""
    type: Literal["nf4", "fp4"] | None = None
    """The 4-bit format. Default: `nf4`."""
    double_quant: bool | None = None
    """Quantize the 4-bit format's scales too. Default: true."""
    compute_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Type in which 4-bit layers multiply. Default: `model.dtype`."""
    storage_dtype: Literal["uint8", "float32", "bfloat16", "float16"] | None = None
    """Type of the tensors that hold the packed 4-bit values. Every strategy works with any. Default: `uint8`."""

    rules = (
        Rule(
            "self.bits == 4 || !(has(self.type) || has(self.doubleQuant) || has(self.computeDtype) "
            "|| has(self.storageDtype))",
            lambda quantization: quantization.bits == 4 or quantization.plain().keys() == {"bits"},
            "type, doubleQuant, computeDtype and storageDtype apply only to bits: 4",
        ),
    )


class Model(Section):
    uri: Uri
    """A causal language model with safetensors weights: `hf://owner/name`, `s3://bucket/prefix`, `pvc://claim/path` or
    a directory."""
    revision: Name = "main"
    """Branch, tag or commit of an `hf://` model. It is resolved once, then pinned for every restart."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Type of the frozen weights and of the arithmetic. What is trained is always kept in float32. `auto` is bfloat16
    on a GPU that has it, else float32."""
    attention: Literal["auto", "sdpa", "flash", "eager"] = "auto"
    """`flash` runs torch's fused kernel on each example of a micro-batch, with no mask. `auto` is `flash` where that
    fits the model and `training.kernels` is not `none`; else `sdpa` where the model has it, else `eager`."""
    quantization: Quantization | None = None
    """Quantize the frozen linear layers with bitsandbytes while they load (QLoRA)."""
    token_secret: SecretKey | None = None
    """Hugging Face token, for a gated or private repository. `tunelet run` uses your own login instead."""
    cache: Uri | None = None
    """`pvc://claim/path` or, with `tunelet run`, a directory that keeps the download between attempts and jobs."""

    rules = (
        readable("uri"),
        readable("cache", ("pvc://",)),
        Rule(
            "!has(self.cache) || self.uri.startsWith('hf://') || self.uri.startsWith('s3://')",
            lambda model: model.cache is None or model.uri.startswith(("hf://", "s3://")),
            "cache applies only to an hf:// or s3:// model; any other is read in place",
        ),
        Rule(
            "self.revision == 'main' || self.uri.startsWith('hf://')",
            lambda model: model.revision == "main" or model.uri.startswith("hf://"),
            "revision applies only to an hf:// model",
        ),
    )


class Lora(Section):
    rank: Count = 8
    """Rank of the update matrices."""
    alpha: Count = 32
    """The update is scaled by alpha / rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input. Above 0, the result depends on the node count and on packing."""
    targets: list[Name] = Field(["all-linear"], min_length=1, max_length=256)
    """Linear layers to adapt, by the end of their name, such as `q_proj`. `all-linear` is all but the output head,
    routers, routed experts and Mamba's `out_proj`. A name that matches nothing is a warning; no match at all fails
    the job."""
    experts: bool = False
    """Adapt each routed expert of a mixture of experts too."""
    rslora: bool = False
    """Scale the update by alpha / sqrt(rank) instead."""
    dora: bool = False
    """Train the length of each weight's rows apart from their direction (DoRA)."""
    rank_pattern: dict[str, Count] = Field({}, max_length=256)
    """Other ranks for some layers, by the end of their name. The longest match counts."""
    alpha_pattern: dict[str, Count] = Field({}, max_length=256)
    """Other alphas for some layers, in the same way."""
    modules_to_save: list[Name] = Field([], max_length=256)
    """Modules to train whole and export with the adapter, by the end of their name, such as `lm_head`."""
    bias: Literal["none", "loraOnly", "all"] = "none"
    """Which of the model's biases are trained too: none, those of the adapted layers, or all."""
    init_from: Uri | None = None
    """A PEFT adapter to start from, named like `model.uri`. The settings here must give its layers the rank and scale
    that they have; other layers start afresh."""

    rules = (readable("initFrom"),)


class GraphPrefix(Section):
    embeddings: Uri
    """A frozen table with a row for each id: a .safetensors, .npy or .pt file that holds one matrix."""
    validation_embeddings: Uri | None = None
    """The table for the rows of `data.validation`. Default: `embeddings`."""
    id_column: Column = "graph_id"
    """Column of a row's id, counted from 0."""
    init_from: Uri | None = None
    """An export whose projection is the starting point."""

    rules = (readable("embeddings"), readable("validationEmbeddings"), readable("initFrom"))
