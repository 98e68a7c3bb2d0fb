"""Loads a result with plain transformers and peft, for the commands that generate with it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from tunelet_api.spec import Spec
from tunelet_api.stored import ADAPTER_CONFIG, FINAL, GGUF_MODEL
from tunelet_cli.manifest import UserError
from tunelet_cli.results.convert import explain_missing_base_model, is_checkpoint, restore_spec
from tunelet_cli.results.fetch import Result
from tunelet_data.chat.defaults import without_defaults
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.chat.tokenizer import load_tokenizer
from tunelet_model import gpus
from tunelet_model.architecture import from_pretrained
from tunelet_model.base import compute_dtype, meta_model
from tunelet_model.dequantization import is_dequantized, packed_bits
from tunelet_model.fingerprint import check_base
from tunelet_model.quantization import patch_dora
from tunelet_model.saved_adapter import load_adapter
from tunelet_model.weights import StoredWeights
from tunelet_model.whole import load_whole
from tunelet_pod.process import disable_bitsandbytes, log, needs_bitsandbytes
from tunelet_sidecar.export.card_usage import quantization_options
from tunelet_sidecar.stage.model_files import fetch_model


class LocalResult:
    """A verified local copy of a result, with its tokenizer. The weights are loaded only on request."""

    def __init__(self, folder: Path, spec: Spec, today: date, scratch: Path) -> None:
        self.folder = folder
        self.spec = spec
        self.today = today
        """The date that the chat template saw in training."""
        self.scratch = scratch
        """A temporary directory, which lives as long as the copy."""
        self.is_adapter = (folder / ADAPTER_CONFIG).exists()
        self.can_disable_adapter = self.is_adapter and spec.lora.bias == "none"
        """Whether turning the adapter off gives the base model. Trained biases would stay."""
        self.tokenizer = without_defaults(load_tokenizer(folder, str(folder)), spec.data, today)
        """With the chat template of training, which does not add the job's system prompt by itself."""
        self.encoder = ChatEncoder(self.tokenizer, spec.data, today)
        self._base: Path | None = None

    def fetch_base(self) -> Path:
        """Returns the folder of the base model, which is downloaded on the first call."""
        if self._base is None:
            with explain_missing_base_model():
                folder = fetch_model(self.spec, self.scratch, None, weights=True).folder
                check_base(self.folder, folder, self.spec.model.uri)
            self._base = folder
        return self._base

    def load_base(self) -> Any:
        """Returns the base model in eval mode, quantized as it was in training."""
        return _load_base(self.fetch_base(), self.spec).eval()

    def load_model(self, owns_process: bool = False) -> tuple[Any, Path]:
        """Returns the model in eval mode, and the folder of its config.json. It fetches an adapter's base model.

        `owns_process` says that nothing else runs in this process, so libraries that are not needed may be hidden.
        """
        base = self.fetch_base() if self.is_adapter else self.folder
        if owns_process and not needs_bitsandbytes(self.spec, base):
            disable_bitsandbytes()
        if not self.is_adapter:
            return from_pretrained(self.folder, **_loading_options(self.spec)).eval(), base
        model = load_adapter(self.load_base(), self.folder)
        patch_dora(model)
        return model.eval(), base

    def eos_tokens(self, model: Any) -> list[int]:
        """Returns every token that ends an answer: the chat template's, the tokenizer's and the model's."""
        of_model = model.generation_config.eos_token_id
        if not isinstance(of_model, list):
            of_model = [of_model]
        tokens = {*self.encoder.stop_tokens, self.tokenizer.eos_token_id, *of_model}
        return sorted(token for token in tokens if token is not None)


def _loading_options(spec: Spec) -> dict[str, Any]:
    """Returns the arguments of `from_pretrained` that put a model on a GPU, if one works."""
    problem = gpus.problem()
    if problem and problem.has_gpu:
        log.warning("Answering on the CPU. %s. %s", problem.cause, problem.fix)
    device = torch.device("cpu" if problem else "cuda")
    dtype = compute_dtype(spec, device) if device.type == "cuda" else torch.float32
    return {"dtype": dtype, "device_map": {"": device}, "use_safetensors": True}


def _load_base(base: Path, spec: Spec) -> Any:
    options = _loading_options(spec)
    dtype = options["dtype"]
    quantization = spec.resolved().model.quantization
    model = meta_model(base, dtype, spec.model.rope_scaling)
    if is_dequantized(model) or (packed_bits(model) and quantization):
        load_whole(model, StoredWeights(base, model, spec.model.uri), options["device_map"][""], quantization)
    else:
        if quantization:
            dtype_name = str(dtype).removeprefix("torch.")
            options["quantization_config"] = BitsAndBytesConfig(**quantization_options(quantization, dtype_name))
        model = from_pretrained(base, rope_scaling=spec.model.rope_scaling, **options)
    return model


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError('the GPU is out of memory; CUDA_VISIBLE_DEVICES="" answers on the CPU') from None


@contextmanager
def open_result(result: Result, model: str | None) -> Iterator[LocalResult]:
    """Yields a local copy of a result. `model` is `--model`, which says where the base model is now."""
    with tempfile.TemporaryDirectory(prefix="tunelet-") as scratch, _explain_out_of_memory():
        folder = result.parent.store.in_place(result.folder) or Path(scratch, "result")
        manifest = result.fetch(folder)
        if is_checkpoint(manifest):
            raise UserError(f"{result.uri} is a checkpoint; name its export, or make one with `tunelet convert`")
        if GGUF_MODEL in manifest.files:
            raise UserError(f"{result.uri} is for llama.cpp and Ollama; name the {FINAL}/ beside it")
        spec = restore_spec(manifest, folder, model, result.storage)
        yield LocalResult(folder, spec, manifest.provenance.started_on, Path(scratch))
