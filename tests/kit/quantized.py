"""The unquantized twin of a quantized model, unpacked without Tunelet's code: the reference for its loss and logits.

transformers cannot load AWQ or GPTQ without their kernels, and quantizes the activations of an FP8 model too.
"""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_AWQ_OUTPUT_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]


def _integers(words, bits):
    """Reads each row of int32 as a little-endian stream of unsigned integers."""
    stream = np.unpackbits(words.contiguous().numpy().view(np.uint8), axis=1, bitorder="little")
    return torch.from_numpy(stream.reshape(len(words), -1, bits) @ 2 ** np.arange(bits))


def _stems(tensors, suffix):
    return [key.removesuffix(suffix) for key in tensors if key.endswith(suffix)]


def _fp8(tensors, settings):
    height, width = settings["weight_block_size"]
    for key in _stems(tensors, "_scale_inv"):
        weight = tensors[key].float()
        for (row, column), scale in np.ndenumerate(tensors.pop(f"{key}_scale_inv").numpy()):
            weight[row * height : (row + 1) * height, column * width : (column + 1) * width] *= scale
        tensors[key] = weight


def _mxfp4(tensors, _settings):
    table = torch.tensor(_E2M1 + [-value for value in _E2M1])
    for key in _stems(tensors, "_blocks"):
        blocks = tensors.pop(f"{key}_blocks").long()
        values = torch.stack([table[blocks % 16], table[blocks // 16]], -1).flatten(-2)
        powers = 2.0 ** (tensors.pop(f"{key}_scales").float() - 127)
        tensors[key] = (values * powers[..., None]).flatten(-2).mT


def _fp8_by_row(tensors, _settings):
    for key in _stems(tensors, "_scale"):
        tensors[key] = tensors[key].float() * tensors.pop(f"{key}_scale").float()


def _awq(tensors, settings):
    def unpack(words):
        nibbles = _integers(words, 4).unflatten(1, (-1, 8))
        values = torch.empty_like(nibbles)
        values[..., _AWQ_OUTPUT_OF_NIBBLE] = nibbles
        return values.flatten(1)

    for stem in _stems(tensors, "qweight"):
        values = unpack(tensors.pop(f"{stem}qweight"))
        group = torch.arange(len(values)) // settings["group_size"]
        zeros = unpack(tensors.pop(f"{stem}qzeros"))[group]
        tensors[f"{stem}weight"] = ((values - zeros) * tensors.pop(f"{stem}scales").float()[group]).T


def _gptq(tensors, settings):
    bits = settings["bits"]
    for stem in _stems(tensors, "qweight"):
        values = _integers(tensors.pop(f"{stem}qweight").T, bits).T
        zeros = _integers(tensors.pop(f"{stem}qzeros"), bits)
        if settings.get("checkpoint_format") != "gptq_v2":
            zeros = (zeros + 1) % 2**bits
        group = tensors.pop(f"{stem}g_idx")
        tensors[f"{stem}weight"] = ((values - zeros[group]) * tensors.pop(f"{stem}scales").float()[group]).T


def _bitsandbytes(tensors, settings):
    from bitsandbytes.functional import QuantState, dequantize_4bit, int8_vectorwise_dequant

    for stem in _stems(tensors, "SCB"):
        tensors[f"{stem}weight"] = int8_vectorwise_dequant(tensors[f"{stem}weight"], tensors.pop(f"{stem}SCB"))
        del tensors[f"{stem}weight_format"]
    for key in _stems(tensors, ".absmax"):
        state = {part: tensors.pop(part) for part in list(tensors) if part.startswith(f"{key}.")}
        tensors[key] = dequantize_4bit(tensors[key], QuantState.from_dict(state, torch.device("cpu")))


_UNPACK = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _fp8_by_row,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}


def dequantized_copy(folder, target):
    """Copies the model in `folder` to `target`, with its quantized weights unpacked to float32. Returns `target`."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config", None)
    if not settings:
        return target
    tensors = load_file(folder / "model.safetensors")
    _UNPACK[settings["quant_method"]](tensors, settings)
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(config))
    return target
