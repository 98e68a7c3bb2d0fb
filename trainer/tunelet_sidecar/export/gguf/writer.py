"""Writes model.gguf, with one tensor in memory at a time, and the Modelfile beside it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Data, Spec
from tunelet_api.stored import ADAPTER_CONFIG, GGUF_MODEL, MODELFILE
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.chat.rendering import QUESTION, Renderer, RenderError
from tunelet_data.chat.tokenizer import load_tokenizer
from tunelet_data.formats.turns import Turn
from tunelet_model.base import meta_model, stored_dtype
from tunelet_model.fingerprint import check_base
from tunelet_model.stop_tokens import base_stop_tokens
from tunelet_model.weights import StoredWeights
from tunelet_sidecar.export.gguf import unsupported
from tunelet_sidecar.export.gguf.architecture import Architecture
from tunelet_sidecar.export.gguf.modelfile import modelfile
from tunelet_sidecar.export.gguf.vocabulary import Vocabulary
from tunelet_sidecar.export.merge import Merger

_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_Q8_0_BLOCK, _ = gguf.GGML_QUANT_SIZES[GGMLQuantizationType.Q8_0]
_CHUNK_VALUES = 2**20
# Variables that llama.cpp gives every chat template, and transformers none, with values such as it gives them.
_LLAMA_CPP_VARIABLES = {"date_string": "01 Jan 2000", "datetime": "Jan 01 2000", "enable_thinking": True}
_FLOAT16_MAX = torch.finfo(torch.float16).max


class Prompting:
    """An export's tokenizer and chat template. Creating it raises `JobError` if GGUF cannot hold them."""

    def __init__(self, folder: Path, data: Data, today: date) -> None:
        tokenizer = load_tokenizer(folder, "the model")
        self._encoder = ChatEncoder(tokenizer, data, today)
        self._is_chat = not data.is_plain_text
        self.vocabulary = Vocabulary(tokenizer, self._example() if self._is_chat else None)
        self.stop_tokens = self._encoder.stop_tokens

        question = self._encoder.render([QUESTION], prompt=True)
        self.unset_variables = []
        """The variables by which llama.cpp would make another prompt than the one that was trained with."""
        for name, value in _LLAMA_CPP_VARIABLES.items():
            render = Renderer(tokenizer, today, {**(data.template_arguments or {}), name: value})
            if render.probe([QUESTION]) and render([QUESTION], prompt=True) != question:
                self.unset_variables.append(name)

    def _example(self) -> str:
        turns = [QUESTION, Turn("assistant", "answer"), QUESTION]
        try:
            return self._encoder.render(turns, prompt=True)
        except RenderError:  # The template is for a single exchange.
            return self._encoder.render(turns[:1], prompt=True)

    def _prompt(self, turns: list[Turn]) -> str:
        return self.vocabulary.as_sent(self._encoder.render(turns, prompt=True))

    def modelfile(self) -> str:
        """Returns the text of Ollama's Modelfile."""
        if not self._is_chat:
            return modelfile(None, "")
        return modelfile(self._prompt, self._encoder.stop_text if self._encoder.stop_token is None else "")


@dataclass(frozen=True)
class _Weight:
    name: str
    """In GGUF."""
    shape: torch.Size
    read: Callable[[], Tensor]

    def stored_type(self, quantization: str) -> GGMLQuantizationType:
        if len(self.shape) == 1:  # llama.cpp has norms and biases only in float32.
            return GGMLQuantizationType.F32
        if quantization == "q8_0" and self.shape[-1] % _Q8_0_BLOCK == 0:
            return GGMLQuantizationType.Q8_0
        return GGMLQuantizationType.F16


def _weights(
    model: Any, architecture: Architecture, names: Iterable[str], read: Callable[[str], Tensor]
) -> list[_Weight]:
    """Lists the file's tensors without reading any. `names` has one name for each set of tied weights."""

    def read_converted(name: str, gguf_name: str) -> Tensor:
        return architecture.convert(gguf_name, read(name))

    state = model.state_dict()
    weights = [_Weight(name, tensor.shape, tensor.clone) for name, tensor in architecture.computed_tensors().items()]
    for name in names:
        gguf_name = architecture.tensor_name(name)
        if gguf_name == "output.weight":
            architecture.check_untied_head()
        if gguf_name:
            weights.append(_Weight(gguf_name, state[name].shape, partial(read_converted, name, gguf_name)))
    return weights


class _Bytes(np.ndarray[Any, Any]):
    """An array that is written by Python. numpy's `tofile`, which the library calls, hides that a disk is full."""

    def tofile(self, file: Any) -> None:  # type: ignore[override]
        file.write(self.data)


def _encode(weight: _Weight, stored_type: GGMLQuantizationType) -> Any:
    """Returns a tensor's bytes in the file. Only a few of its rows are in float32 at a time."""
    rows = weight.read().detach().reshape(-1, weight.shape[-1])
    encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, stored_type), dtype=np.uint8)
    step = max(1, _CHUNK_VALUES // rows.shape[1])
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step].float()
        if not chunk.abs().max() <= _FLOAT16_MAX:  # A NaN fails the comparison too.
            raise JobError(Reason.EXPORT_INVALID, f"{weight.name} has values that are not finite in float16")
        encoded[start : start + step] = gguf.quantize(chunk.numpy(), stored_type).view(np.uint8)
    return encoded.view(_Bytes)


def _write_file(writer: gguf.GGUFWriter, weights: list[_Weight], quantization: str) -> None:
    for weight in weights:
        stored_type = weight.stored_type(quantization)
        byte_shape = gguf.quant_shape_to_byte_shape(weight.shape, stored_type)
        writer.add_tensor_info(weight.name, byte_shape, np.dtype(np.uint8), int(np.prod(byte_shape)), stored_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight in weights:
            writer.write_tensor_data(_encode(weight, weight.stored_type(quantization)))
    finally:
        writer.close()


def write_gguf(export: Path, model_dir: Path, spec: Spec, today: date, quantization: str, target: Path) -> None:
    """Writes an export to the folder `target`. An adapter is merged on the way, into the base model in `model_dir`.

    `today` is the date that the chat template saw in training.
    """
    if spec.graph_prefix:
        raise unsupported("llama.cpp cannot be given a graph prefix")
    merger = None
    if (export / ADAPTER_CONFIG).exists():
        check_base(export, model_dir, spec.model.uri)
        merger = Merger(export, model_dir, spec)
        model = merger.model
        architecture = Architecture(model)
        weights = _weights(model, architecture, merger.names, merger.merged_weight)
    else:
        dtype = stored_dtype(export) or torch.float32
        model = meta_model(export, dtype)
        architecture = Architecture(model)
        stored = StoredWeights(export, model, "The export")
        weights = _weights(model, architecture, dict(model.named_parameters()), partial(stored.read, dtype=dtype))

    prompting = Prompting(export, spec.data, today)
    stop_tokens = list(dict.fromkeys([*prompting.stop_tokens, *base_stop_tokens(model_dir)]))
    target.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(target / GGUF_MODEL, architecture.name)
    writer.add_file_type(_FILE_TYPES[quantization])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.add_metadata(writer)
    prompting.vocabulary.add_metadata(writer, model.config.get_text_config().vocab_size, stop_tokens)
    prompting.vocabulary.add_chat_templates(writer, prompting.unset_variables)
    _write_file(writer, weights, quantization)
    if merger:
        merger.check_all_used()
    (target / MODELFILE).write_text(prompting.modelfile(), encoding="utf-8")
