"""The base model: loaded whole by transformers, or built on the meta device to be loaded one layer at a time."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import GenerationConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import RopeScaling, Spec
from tunelet_model.architecture import auto_class, from_pretrained, load_config, text_model
from tunelet_model.attention import set_attention
from tunelet_model.compat.deepspeed import unpartitioned_shape
from tunelet_model.compat.transformers import kept_in_float32
from tunelet_model.dequantization import check_quantization, forget_quantization, is_dequantized, packed_bits
from tunelet_model.range_reader import ALONE, Readers
from tunelet_model.rope_scaling import check_scaled
from tunelet_model.weights import StoredWeights, missing_weights, read_state_dict
from tunelet_pod.mounts import is_mounted

_LARGE_BYTES = 2**30


def compute_dtype(spec: Spec, device: torch.device) -> torch.dtype:
    """Returns the dtype of the forward pass. `auto` is bfloat16 on a GPU that has it natively, or else float32."""
    if spec.model.dtype != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[spec.model.dtype]
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def _unloadable(spec: Spec, error: Exception) -> JobError:
    return JobError(Reason.MODEL_INVALID, f"{spec.model.uri} does not load: {error}")


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Creates large tensors on the meta device.

    accelerate allocates a parameter on the CPU before it moves it there. Linux refuses an allocation that exceeds the
    machine's memory, as the 30 GB of one layer's experts in DeepSeek-V3 may.
    """

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in (torch.empty, torch.zeros):
            tensor = func(*args, **kwargs | {"device": "meta"})
            if tensor.nbytes > _LARGE_BYTES:
                return tensor
        if getattr(func, "__name__", "") == "normal_":  # On the meta device it runs in Python, and changes nothing.
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


def meta_model(
    model_dir: Path, dtype: torch.dtype = torch.float32, rope_scaling: RopeScaling | None = None
) -> PreTrainedModel:
    """Builds the published class, its parameters on the meta device. Buffers are real: no file holds computed ones."""
    config = load_config(model_dir, rope_scaling=rope_scaling)
    with init_empty_weights(include_buffers=False), _LargeTensorsOnMeta():
        model = auto_class(config).from_config(config, dtype=dtype, trust_remote_code=False)
    if model.get_output_embeddings() is None:
        raise ValueError(f"it is a {type(model).__name__}, which has no output layer for text")
    model.tie_weights()
    in_float32 = kept_in_float32(model, dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if any(part in name for part in in_float32):
            tensor.data = tensor.data.float()
    if (model_dir / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(model_dir)
    return model


def stored_dtype(model_dir: Path) -> torch.dtype:
    """Returns the dtype that the model's config.json names."""
    dtype: torch.dtype = load_config(model_dir).dtype
    return dtype


def save_configuration(model: PreTrainedModel, dtype: torch.dtype, folder: Path) -> None:
    """Writes config.json and generation_config.json for the model's weights, unquantized and in `dtype`."""
    config = model.config
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
            vars(part).pop("auto_map", None)  # It names code that is not exported.
    config.architectures = [type(model).__name__]
    forget_quantization(config)
    config.save_pretrained(folder)
    # Not `save_pretrained`, which refuses settings that many published models have.
    model.generation_config.to_json_file(folder / "generation_config.json")


def embedding_width(model: PreTrainedModel) -> int:
    """Returns the size of a token's embedding, also once the model is sharded."""
    return unpartitioned_shape(model.get_input_embeddings().weight)[1]


def trainable_meta_model(model_dir: Path, spec: Spec, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """Builds the model on the meta device, and raises a `JobError` if this job cannot train it."""
    rope_scaling = spec.model.rope_scaling
    try:
        model = meta_model(model_dir, dtype, rope_scaling)
    except (ImportError, OSError, ValueError) as error:
        raise _unloadable(spec, error) from error
    if rope_scaling:
        check_scaled(text_model(model), rope_scaling)
    check_quantization(model, model_dir, spec.model.uri)
    set_attention(model, spec.model.attention)
    return model


def load_base(
    model_dir: Path, spec: Spec, device: torch.device, readers: Readers = ALONE
) -> tuple[PreTrainedModel, StoredWeights | None]:
    """Returns the model on the meta device, and the weights that `LayerwiseLoader` will load into it.

    Where every rank holds the weights just as they are on its disk, or packed by bitsandbytes, transformers loads them.
    It then returns the loaded model and None. All of `readers` call it together.
    """
    dtype = torch.float32 if spec.method == "full" else compute_dtype(spec, device)
    model = trainable_meta_model(model_dir, spec, dtype)
    by_range = is_mounted(model_dir)
    if spec.loads_by_layer or is_dequantized(model) or (by_range and not packed_bits(model)):
        return model, StoredWeights(model_dir, model, spec.model.uri, readers)
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
    try:
        load = partial(from_pretrained, model_dir, rope_scaling=spec.model.rope_scaling)
        if by_range:
            state_dict = read_state_dict(model_dir, readers, device)
            config = load_config(model_dir, rope_scaling=spec.model.rope_scaling)
            load = partial(type(model).from_pretrained, None, config=config, state_dict=state_dict)
        model, info = load(
            dtype=dtype,
            device_map={"": device},
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except (ImportError, KeyError, OSError, ValueError, SafetensorError) as error:
        raise _unloadable(spec, error) from error
    # transformers initializes these randomly and only warns.
    missing = [*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])]
    if missing:
        raise missing_weights(spec.model.uri, missing)
    # Of a bitsandbytes release, transformers loads the unquantized weights in the release's dtype.
    for name, parameter in model.named_parameters():
        if type(parameter) is nn.Parameter and name in dtypes:
            parameter.data = parameter.data.to(dtypes[name])
    set_attention(model, spec.model.attention)
    return model, None


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the decoder layers by name. They are the units of loading, sharding and activation checkpointing."""
    outermost = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    reached_by_text = set(text_model(outermost).modules())
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if not isinstance(module, GradientCheckpointingLayer) or module not in reached_by_text:
            continue
        is_nested = any(name.startswith(f"{outer}.") for outer in layers)
        if not is_nested:
            layers[name] = module
    return layers
