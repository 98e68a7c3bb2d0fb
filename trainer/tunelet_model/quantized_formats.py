"""The formats in which quantized models are published: which stored tensors make up a weight, and how to unpack them.

Each is built from config.json's `quantization_config`, before any weight is downloaded.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

Settings = Mapping[str, Any]
Parts = Mapping[str, Tensor]
"""The stored tensors of one matrix, by their role in the format."""


class UnsupportedFormatError(ValueError):
    """Its message names the variant of a format that cannot be dequantized."""


class QuantizedFormat(ABC):
    replaces_conv1d = False
    """Whether it stores the weights of GPT-2's `Conv1D` as a linear layer's, [outputs, inputs]."""

    @abstractmethod
    def match(self, key: str, keys: Collection[str]) -> tuple[str, dict[str, str]] | None:
        """If `key` holds a weight's quantized values, returns that weight's key and its parts' keys, by role.

        The values come first. A part that the weight needs is listed even if it is not among `keys`.
        """

    @abstractmethod
    def dequantize(self, key: str, parts: Parts) -> Tensor:
        """Returns one matrix of the weight `key`, with at least the precision of the stored values."""


def _present(stem: str, roles: Collection[str], keys: Collection[str]) -> dict[str, str]:
    return {role: stem + role for role in roles if stem + role in keys}


class Fp8(QuantizedFormat):
    """8-bit floats with a scale for each block, as DeepSeek's and Qwen's, or for each row or whole matrix."""

    def __init__(self, settings: Settings) -> None:
        if settings.get("expert_dtype", "fp8") != "fp8":
            raise UnsupportedFormatError(f"{settings['expert_dtype']} experts")
        self._block_size = settings.get("weight_block_size")

    def match(self, key: str, keys: Collection[str]) -> tuple[str, dict[str, str]] | None:
        for suffix in ("_scale_inv", "_scale"):  # Both are multiplied with.
            if key + suffix in keys:
                return key, {"values": key, "scales": key + suffix}
        return None

    def dequantize(self, key: str, parts: Parts) -> Tensor:
        values = parts["values"]
        scales = parts["scales"]
        if not values.is_floating_point():
            raise UnsupportedFormatError(f"values of the type {values.dtype}")
        if scales.dtype == torch.uint8:  # Exponents.
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.float()
        if self._block_size:  # The last blocks may be smaller.
            rows, columns = self._block_size
            scales = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
            return values.float() * scales[: values.shape[0], : values.shape[1]]
        return values.float() * scales.view(-1, 1)


class Mxfp4(QuantizedFormat):
    """4-bit floats with a power of two for each 32 of them, in stacks of experts, as gpt-oss's."""

    def __init__(self, _settings: Settings) -> None:
        pass

    def match(self, key: str, keys: Collection[str]) -> tuple[str, dict[str, str]] | None:
        if not key.endswith("_blocks"):
            return None
        stack = key.removesuffix("_blocks")
        return stack, {"blocks": key, "scales": f"{stack}_scales"}

    def dequantize(self, key: str, parts: Parts) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        stack: Tensor = convert_moe_packed_tensors(parts["blocks"][None], parts["scales"][None])
        return stack[0]


class CompressedTensors(QuantizedFormat):
    """The formats of llm-compressor and vLLM: FP8, INT8, packed integers and NVFP4."""

    _FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized")

    def __init__(self, settings: Settings) -> None:
        from compressed_tensors import QuantizationConfig

        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise UnsupportedFormatError(f"the sparse format {settings['sparsity_config']['format']}")
        if settings.get("transform_config"):
            raise UnsupportedFormatError("rotated weights")
        try:
            config = QuantizationConfig.model_validate(settings)
        except ValueError as error:
            first = error.errors()[0]  # type: ignore[attr-defined]
            raise UnsupportedFormatError(f"{'.'.join(map(str, first['loc'][-3:]))}: {first['msg']}") from None
        self._schemes = [scheme for scheme in config.config_groups.values() if scheme.weights]
        for scheme in self._schemes:
            scheme.format = getattr(scheme.format, "value", scheme.format) or config.format
            if scheme.format not in self._FORMATS:
                raise UnsupportedFormatError(f"the format {scheme.format}")

    def _scheme(self, module: str) -> Any:
        """Returns the group that names the module, or else the one that targets its class."""
        from compressed_tensors.utils.match import match_name

        named = [scheme for scheme in self._schemes if any(match_name(module, target) for target in scheme.targets)]
        by_class = [scheme for scheme in self._schemes if "Linear" in scheme.targets]
        schemes = named or by_class or self._schemes
        if len(schemes) != 1:
            raise UnsupportedFormatError(f"{len(schemes)} config_groups for {module}")
        return schemes[0]

    def _compressor(self, module: str) -> Any:
        from compressed_tensors.compressors import BaseCompressor

        return BaseCompressor.get_value_from_registry(self._scheme(module).format)

    def match(self, key: str, keys: Collection[str]) -> tuple[str, dict[str, str]] | None:
        module, _, attribute = key.rpartition(".")
        is_quantized = attribute == "weight_packed" or (attribute == "weight" and f"{key}_scale" in keys)
        if not is_quantized:
            return None
        roles = self._compressor(module).compression_param_names(self._scheme(module))
        return f"{module}.weight", {role: f"{module}.{role}" for role in roles if role.startswith("weight")}

    def dequantize(self, key: str, parts: Parts) -> Tensor:
        module = key.removesuffix(".weight")
        in_float32 = {**parts, "weight_scale": parts["weight_scale"].float()}  # It computes in the scales' dtype.
        weight: Tensor = self._compressor(module).decompress(in_float32, self._scheme(module))["weight"]
        return weight


class Awq(QuantizedFormat):
    """AutoAWQ's 4-bit integers, [inputs, outputs / 8], with a scale and a zero point for each group of inputs."""

    def __init__(self, settings: Settings) -> None:
        version = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if settings.get("backend") == "llm-awq":
            version = "llm-awq"
        if version != "gemm":
            raise UnsupportedFormatError(f"the version {version}")
        if settings.get("bits", 4) != 4:
            raise UnsupportedFormatError(f"{settings['bits']} bits")
        if not settings.get("zero_point", True):
            raise UnsupportedFormatError("no zero points")

    def match(self, key: str, keys: Collection[str]) -> tuple[str, dict[str, str]] | None:
        if key.endswith(".scales") and key.removesuffix("scales") + "qweight" not in keys:
            raise UnsupportedFormatError(f"a scaled activation function, {key}")
        if not key.endswith(".qweight"):
            return None
        stem = key.removesuffix("qweight")
        return f"{stem}weight", {role: stem + role for role in ("qweight", "qzeros", "scales")}

    def dequantize(self, key: str, parts: Parts) -> Tensor:
        from compressed_tensors.entrypoints.convert import AutoAWQConverter

        values, zeros = AutoAWQConverter.unpack_awq(parts["qweight"], parts["qzeros"], 4)
        values, zeros = AutoAWQConverter.reverse_awq_order(values, zeros, 4)
        by_group = (values & 15).unflatten(0, (len(zeros), -1))  # [groups, inputs of a group, outputs]
        weight: Tensor = (by_group - (zeros & 15)[:, None]) * parts["scales"].float()[:, None]
        return weight.flatten(0, 1).T


class Gptq(QuantizedFormat):
    """Integers packed along the inputs, [inputs * bits / 32, outputs]. `g_idx` names each input's group."""

    replaces_conv1d = True

    def __init__(self, settings: Settings) -> None:
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if settings.get("is_marlin_format"):
            layout = "marlin"
        if layout not in ("gptq", "gptq_v2"):
            raise UnsupportedFormatError(f"the format {layout}")
        if settings.get("pack_dtype", "int32") != "int32":
            raise UnsupportedFormatError(f"values packed into {settings['pack_dtype']}")
        self._zero_offset = 1 if layout == "gptq" else 0  # The first format stores each zero point less one.

    def match(self, key: str, keys: Collection[str]) -> tuple[str, dict[str, str]] | None:
        if not key.endswith(".qweight"):
            return None
        stem = key.removesuffix("qweight")
        needed = {role: stem + role for role in ("qweight", "qzeros", "scales")}
        return f"{stem}weight", needed | _present(stem, ["g_idx"], keys)

    def dequantize(self, key: str, parts: Parts) -> Tensor:
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

        groups, outputs = parts["scales"].shape
        bits = parts["qzeros"].shape[1] * 32 // outputs  # It may differ between layers.
        inputs = len(parts["qweight"]) * 32 // bits
        midpoint = 2 ** (bits - 1)  # The function returns signed values.
        values = unpack_from_int32(parts["qweight"], bits, (inputs, outputs), packed_dim=0).short() + midpoint
        zeros = unpack_from_int32(parts["qzeros"], bits, (groups, outputs)).short() + midpoint
        zeros = (zeros + self._zero_offset) % 2**bits
        group = parts["g_idx"] if "g_idx" in parts else torch.arange(inputs) // (inputs // groups)
        weight: Tensor = (values - zeros[group]) * parts["scales"].float()[group]
        return weight.T


def _scale_blocks(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
    """Multiplies each block of a flat tensor with its scale. The last block may be smaller."""
    return values * scales.repeat_interleave(block_size)[: len(values)]


class Bitsandbytes(QuantizedFormat):
    """NF4, FP4 and INT8. The files hold the code books, and `stage` and the sidecar do not import the library."""

    replaces_conv1d = True
    _STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")

    def __init__(self, _settings: Settings) -> None:
        pass

    def match(self, key: str, keys: Collection[str]) -> tuple[str, dict[str, str]] | None:
        row_scales = key.removesuffix("weight") + "SCB"
        if key.endswith(".weight") and row_scales in keys:
            return key, {"values": key, "row_scales": row_scales}
        states = _present(f"{key}.", self._STATES, keys)
        if not states:
            return None
        roles = ["absmax", "quant_map"]
        if f"{key}.nested_absmax" in keys:
            roles += ["nested_absmax", "nested_quant_map"]
        return key, {"values": key, "state": min(states.values())} | {role: f"{key}.{role}" for role in roles}

    def dequantize(self, key: str, parts: Parts) -> Tensor:
        if "row_scales" in parts:
            return parts["values"] * parts["row_scales"].float()[:, None] * (1 / 127)
        state = json.loads(parts["state"].numpy().tobytes())
        scales = parts["absmax"]
        if "nested_absmax" in parts:  # The scales are quantized too.
            scales = parts["nested_quant_map"][scales.int()]
            scales = _scale_blocks(scales, parts["nested_absmax"], state["nested_blocksize"]) + state["nested_offset"]
        packed = parts["values"].flatten().view(torch.uint8)
        codes = torch.stack([packed >> 4, packed & 15], 1).flatten()[: torch.Size(state["shape"]).numel()]
        weight = _scale_blocks(parts["quant_map"][codes.int()], scales, state["blocksize"])
        return weight.view(state["shape"]).to(getattr(torch, state["dtype"]))  # As the library rounds it.


FORMATS: dict[str, Callable[[Settings], QuantizedFormat]] = {
    "awq": Awq,
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
"""By `quant_method`."""
