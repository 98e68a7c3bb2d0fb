"""Swaps loaded linear layers for those of bitsandbytes, in the layers and formats that transformers would."""

import torch
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunelet_api.spec import Quantization


def quantizable(model: PreTrainedModel) -> set[nn.Module]:
    whole = [model.get_output_embeddings(), *(m for m in model.modules() if isinstance(m, ModulesToSaveWrapper))]
    spared = {inner for module in whole for inner in module.modules()}
    return {
        module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and not (module in spared or module.weight.requires_grad)
        and set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or ())
    }


def quantized(linear: nn.Linear, settings: Quantization, dtype: torch.dtype) -> nn.Module:
    from bitsandbytes import nn as bnb

    weight = (linear.weight.T if isinstance(linear, Conv1D) else linear.weight).detach().contiguous()
    outputs, inputs = weight.shape
    layer: nn.Module
    if settings.bits == 8:
        # With an outlier threshold, an example's result would depend on the others in its micro-batch.
        layer = bnb.Linear8bitLt(inputs, outputs, bias=False, has_fp16_weights=False, threshold=0.0, device="meta")
        layer.weight = bnb.Int8Params(weight.cpu(), requires_grad=False).to(weight.device)
    else:
        form = {
            "compress_statistics": settings.double_quant,
            "quant_type": settings.type,
            "quant_storage": getattr(torch, str(settings.storage_dtype)),
        }
        compute = getattr(torch, settings.compute_dtype) if settings.compute_dtype else dtype
        layer = bnb.Linear4bit(inputs, outputs, bias=False, compute_dtype=compute, device="meta", **form)
        layer.weight = bnb.Params4bit(weight, requires_grad=False, module=layer, **form).to(weight.device)
    layer.bias = linear.bias
    # It stays in training mode: otherwise, on a CPU, it takes kernels that are meant for inference.
    return layer
