"""Loads a quantized release into one process, for inference. transformers would need each format's own kernels."""

import torch
from torch import nn
from transformers import PreTrainedModel

from tunelet_api.spec import Quantization
from tunelet_model.base import layers_of
from tunelet_model.quantization import quantizable, quantize_block
from tunelet_model.weights import StoredWeights


def load_whole(
    model: PreTrainedModel, weights: StoredWeights, device: torch.device, quantization: Quantization | None = None
) -> None:
    """Materializes a model that is on the meta device. With `quantization`, each layer is quantized as in training."""
    model.requires_grad_(False).eval()
    dtype = model.dtype
    pending = dict(model.named_parameters()) | dict(model.named_buffers())
    to_quantize = quantizable(model) if quantization else set()
    blocks = {f"{path}.": layer for path, layer in layers_of(model).items()}
    blocks[""] = model
    for prefix, block in blocks.items():
        for name in [name for name in pending if name.startswith(prefix)]:
            tensor = pending.pop(name)
            value = weights.read(name, tensor.dtype) if name in weights else tensor.detach()
            value = value.to(device)
            if isinstance(tensor, nn.Parameter):
                value = nn.Parameter(value, requires_grad=False)
            torch.utils.swap_tensors(tensor, value)  # Tied modules share the object.
        if quantization:
            quantize_block(block, to_quantize, quantization, dtype)
