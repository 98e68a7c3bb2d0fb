"""Models that are published quantized, and which of them loading dequantizes."""

from transformers import PreTrainedModel


def stored_quantization(model: PreTrainedModel) -> str | None:
    """Returns the method that the model's files are quantized with. FP8 does not count: loading dequantizes it."""
    method = dict(getattr(model.config, "quantization_config", None) or {}).get("quant_method")
    return None if method in (None, "fp8") else str(method)


def is_dequantized(model: PreTrainedModel) -> bool:
    """Returns whether the model's files are quantized with a method that loading undoes."""
    return bool(getattr(model.config, "quantization_config", None)) and not stored_quantization(model)
