"""Makes a verified folder that a server can load from a stored checkpoint."""

import shutil
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path

from tunelet_api.spec import Spec
from tunelet_api.stored import ADAPTER_CONFIG, JOB_FILE, MANIFEST, PREDICTIONS, SCORED_WITH, SCORES_FILE
from tunelet_model.fingerprint import check_base
from tunelet_model.stop_tokens import GENERATION_CONFIG
from tunelet_pod.malloc import unmap_freed_buffers
from tunelet_sidecar.export.convert import convert
from tunelet_sidecar.export.generation_config import write_generation_config
from tunelet_sidecar.export.merge import merge
from tunelet_sidecar.export.shards import PushShard
from tunelet_sidecar.export.verify import verify
from tunelet_sidecar.export.whole_model import copy_processor_files

_NOT_COPIED_TO_MERGED = (
    *(ADAPTER_CONFIG, "*.safetensors", "config.json", MANIFEST, JOB_FILE, "README.md", "*.svg"),
    *(SCORES_FILE, SCORED_WITH, PREDICTIONS),
)


class Exporter:
    """Exports the checkpoints of one job, and merges its adapter. `model_dir` holds the base model."""

    def __init__(
        self, spec: Spec, model_dir: Path, tokenizer: Path, stop_tokens: Sequence[int], prefix_width: int | None
    ) -> None:
        self._spec = spec
        self._model_dir = model_dir
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens
        self._prefix_width = prefix_width
        unmap_freed_buffers(2**20)

    def export(
        self,
        checkpoint: Path,
        target: Path,
        on_weights: Callable[[], None] = lambda: None,
        push: PushShard | None = None,
    ) -> None:
        """Writes the checkpoint's verified weights, the tokenizer and the generation config to `target`.

        It calls `on_weights` once the safetensors files are written, before it verifies them. With `push`, all but
        the last shard of a whole model are only mounted in `target`.
        """
        convert(checkpoint, target, model_dir=self._model_dir, push=push)
        on_weights()
        verify(target, self._model_dir, self._prefix_width, self._spec.model.rope_scaling)
        shutil.copytree(self._tokenizer, target, dirs_exist_ok=True)
        copy_processor_files(self._model_dir, target)
        write_generation_config(self._stop_tokens, target, self._model_dir)

    def merge(self, export: Path, target: Path, push: PushShard | None = None) -> None:
        """Writes the base model with the adapter of `export` merged in to `target`, and verifies it.

        The tokenizer is copied from the export, because the base model's may have changed since training.
        """
        check_base(export, self._model_dir, self._spec.model.uri)
        merge(export, self._model_dir, self._spec, target, push)
        verify(target, self._model_dir, self._prefix_width, self._spec.model.rope_scaling)
        shutil.copytree(export, target, ignore=shutil.ignore_patterns(*_NOT_COPIED_TO_MERGED), dirs_exist_ok=True)
        copy_processor_files(self._model_dir, target)
        if not (export / GENERATION_CONFIG).exists():  # Not every export with `formatVersion` 1 has one.
            write_generation_config(self._stop_tokens, target, self._model_dir)

    def write_gguf(self, export: Path, target: Path, quantization: str, today: date) -> None:
        """Writes `export` to `target` as GGUF. `today` is the date that the chat template saw in training."""
        from tunelet_sidecar.export.gguf.writer import write_gguf  # Only this needs the gguf library.

        write_gguf(export, self._model_dir, self._spec, today, quantization, target)
