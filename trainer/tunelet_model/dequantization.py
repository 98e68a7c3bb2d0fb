"""Models that are published quantized: loading dequantizes those in a known format, and the rest are refused."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_model.quantized_formats import FORMATS, Fp8, QuantizedFormat, Settings, UnsupportedFormatError

_CONFIG_KEYS = ("quantization_config", "compression_config")  # compressed-tensors once used the second.
_MODELOPT_CONFIG = "hf_quant_config.json"


def _settings(model: PreTrainedModel) -> Settings:
    for config in (model.config, model.config.get_text_config()):
        for key in _CONFIG_KEYS:
            settings = getattr(config, key, None)
            if settings:  # A dict or, once transformers has loaded the weights, an object.
                return settings if isinstance(settings, dict) else settings.to_dict()
    return {}


def _method(model: PreTrainedModel) -> str | None:
    settings = _settings(model)
    if not settings:
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # Early releases name no method.
        return "bitsandbytes"
    method = settings.get("quant_method", "an unnamed method")
    return str(getattr(method, "value", method))


def _refusal(model_name: str, method: str) -> JobError:
    return JobError(
        Reason.MODEL_INVALID,
        f"{model_name} is stored quantized ({method}), which cannot be dequantized. Name the original model, or a "
        f"release in one of these formats: {', '.join(FORMATS)}",
    )


def unsupported_variant(model: PreTrainedModel, model_name: str, error: UnsupportedFormatError) -> JobError:
    """Returns the error for a model whose format is known, in a variant that is not."""
    return _refusal(model_name, f"{_method(model)} with {error}")


def stored_quantization(model: PreTrainedModel) -> str | None:
    """Returns the method that the model's files are quantized with, unless loading can dequantize it."""
    method = _method(model)
    return None if method in FORMATS else method


def stored_format(model: PreTrainedModel, model_name: str) -> QuantizedFormat:
    """Returns the format of the model's quantized weights, or raises a `JobError` if it is not supported."""
    unknown = stored_quantization(model)
    if unknown:
        raise _refusal(model_name, unknown)
    method = _method(model)
    if not method:
        return Fp8({})  # Some conversions keep the scales, and drop the config.
    try:
        return FORMATS[method](_settings(model))
    except UnsupportedFormatError as error:
        raise unsupported_variant(model, model_name, error) from None


def check_quantization(model: PreTrainedModel, model_dir: Path, model_name: str) -> None:
    """Raises a `JobError` if the model is stored in a format that cannot be dequantized. It needs no weights."""
    if not _method(model) and (model_dir / _MODELOPT_CONFIG).exists():
        raise _refusal(model_name, "modelopt")
    stored_format(model, model_name)


def packed_bits(model: PreTrainedModel) -> int | None:
    """Returns the bits of a bitsandbytes release, whose weights stay packed where every rank holds them as stored."""
    if _method(model) != "bitsandbytes":
        return None
    return 8 if _settings(model).get("load_in_8bit") else 4


def is_dequantized(model: PreTrainedModel) -> bool:
    """Returns whether the model's weights are dequantized as they load, whatever the job."""
    return _method(model) in FORMATS and not packed_bits(model)


def forget_quantization(config: Any) -> None:
    """Removes what a model's config says about quantized files, so that it describes the dequantized weights."""
    for part in (config, config.get_text_config()):
        for key in _CONFIG_KEYS:
            vars(part).pop(key, None)


def notices(model: PreTrainedModel, spec: Spec) -> list[str]:
    """Returns a notice if the job holds a quantized release in more memory than its files suggest."""
    method = _method(model)
    stays_packed = packed_bits(model) and not spec.loads_by_layer
    if not method or stays_packed or spec.model.quantization:
        return []
    return [f"The model is stored quantized ({method}). It is dequantized as it loads, and needs that much more memory"]
