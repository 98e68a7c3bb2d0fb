"""`tunelet convert`: runs the sidecar's exporter on a checkpoint or an export that the user names."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from tunelet_api import identity
from tunelet_api.reasons import JobError, Reason
from tunelet_api.schema import explain
from tunelet_api.spec import Spec, Storage
from tunelet_api.stored import (
    ADAPTER_CONFIG,
    CHECKPOINT_INDEX,
    FINAL,
    GGUF,
    GGUF_MODEL,
    MANIFEST,
    METRICS,
    TRAINED_ON,
    Files,
    Manifest,
    TrainedOn,
)
from tunelet_cli.manifest import UserError
from tunelet_cli.results.fetch import storage_at
from tunelet_cli.results.folder import scratch_beside
from tunelet_pod.workdir import read
from tunelet_sidecar.export.checkpoint_files import StartCheck, background_checks, fetch_checkpoint
from tunelet_sidecar.output.folders import open_folder
from tunelet_sidecar.output.records import describe_file, encode, local_sizes
from tunelet_sidecar.stage.model_files import fetch_model
from tunelet_sidecar.storage import BUCKET_SCHEMES, for_each, is_bucket, is_hub, is_path

if TYPE_CHECKING:
    from tunelet_sidecar.export.exporter import Exporter


def is_checkpoint(manifest: Manifest) -> bool:
    """Returns whether a folder manifest is that of a checkpoint, as opposed to Hugging Face files."""
    return CHECKPOINT_INDEX in manifest.files


def restore_spec(manifest: Manifest, source: Path, model: str | None, storage: Storage) -> Spec:
    """Rebuilds the spec of the job that wrote the folder `source`. `model` is `--model`, which overrides the base."""
    settings = dict(manifest.provenance.settings)
    if model and is_hub(model):
        uri, _, revision = model.partition("@")
        settings |= {"model.uri": uri, "model.revision": revision or None}
    elif model:
        settings |= {"model.uri": model, "model.revision": None}
    elif manifest.provenance.model_revision:
        settings["model.revision"] = manifest.provenance.model_revision
    elif is_path(settings["model.uri"]):
        trained_on = read(source / TRAINED_ON, TrainedOn)
        if trained_on:  # It has the absolute path, and the folder manifest's may be relative.
            settings["model.uri"] = trained_on.name
    try:
        return identity.spec_from(settings).model_copy(update={"storage": storage})
    except ValidationError as error:
        raise UserError(explain(error)) from None


@contextmanager
def explain_missing_base_model() -> Iterator[None]:
    """Adds a hint about `--model` to the error of a base model that is missing or has changed."""
    try:
        yield
    except JobError as error:
        if error.reason not in (Reason.MODEL_NOT_FOUND, Reason.MODEL_CHANGED):
            raise
        raise UserError(f"{error}. The job's own base model is needed; --model says where it is") from None


def _fetch_source(
    uri: str, scratch: Path, merged: bool, gguf: str | None, storage: Storage, start_check: StartCheck
) -> tuple[Manifest, Path]:
    """Fetches the folder to convert, and returns its folder manifest and its local path."""
    parent, folder = open_folder(uri, storage)
    manifest = parent.manifest(folder)
    if manifest is None:
        raise UserError(f"{uri} has no readable {MANIFEST}; name a complete folder such as checkpoints/step-00000120")
    if merged and ADAPTER_CONFIG not in manifest.files:
        raise UserError(f"{uri} holds a whole model, and no adapter to merge")
    if is_checkpoint(manifest):
        return manifest, fetch_checkpoint(parent, folder, scratch / "checkpoint", start_check)
    if GGUF_MODEL in manifest.files:
        raise UserError(f"{uri} is GGUF, which cannot be converted; name the {FINAL}/ beside it")
    if not merged and not gguf:
        raise UserError(f"{uri} is in Hugging Face's format already; only --merged or --gguf would change it")
    source = parent.store.in_place(folder) or scratch / "source"
    parent.fetch(folder, manifest, manifest.files, source)
    return manifest, source


def _make_exporter(spec: Spec, manifest: Manifest, source: Path, merges: bool, scratch: Path) -> "Exporter":
    # Imported late, so that the checkpoint is verified meanwhile.
    from tunelet_data.chat.defaults import save_tokenizer
    from tunelet_data.chat.encoder import ChatEncoder
    from tunelet_data.chat.tokenizer import load_tokenizer
    from tunelet_sidecar.export.convert import needs_base_weights
    from tunelet_sidecar.export.exporter import Exporter

    model = fetch_model(spec, scratch, None, weights=merges)
    if not merges and is_checkpoint(manifest) and needs_base_weights(source, model.folder):
        model = fetch_model(spec, scratch, model.revision, weights=True)
    model_dir = model.folder
    tokenizer_dir = model_dir if is_checkpoint(manifest) else source
    tokenizer = load_tokenizer(tokenizer_dir, spec.model.uri, spec.data.chat_template)
    save_tokenizer(tokenizer, spec.data, manifest.provenance.started_on, scratch / "tokenizer")
    stop_tokens = ChatEncoder(tokenizer, spec.data, manifest.provenance.started_on).stop_tokens
    return Exporter(spec, model_dir, scratch / "tokenizer", stop_tokens, prefix_width=None)


def _convert(uri: str, scratch: Path, merged: bool, gguf: str | None, model: str | None, storage: Storage) -> Path:
    """Converts within `scratch`, and returns the finished folder."""
    described: Files = {}

    def describe_weights() -> None:
        if not merged and not gguf:
            names = [path.name for path in scratch.glob("export/*.safetensors")]
            described.update(for_each(lambda name: describe_file(scratch / "export" / name), names))

    with background_checks() as start_check:
        manifest, source = _fetch_source(uri, scratch, merged, gguf, storage, start_check)
        spec = restore_spec(manifest, source, model, storage)
        merges = bool(merged or gguf) and ADAPTER_CONFIG in manifest.files
        exporter = _make_exporter(spec, manifest, source, merges, scratch)
        result = source
        if is_checkpoint(manifest):
            result = scratch / "export"
            exporter.export(source, result, on_weights=partial(start_check, describe_weights))
    if merged:
        adapter = result
        result = scratch / "merged"
        exporter.merge(adapter, result)
    if gguf:
        export = result
        result = scratch / GGUF
        exporter.write_gguf(export, result, gguf, manifest.provenance.started_on)
        manifest = manifest.model_copy(update={"options": {"quantization": gguf}})
    shutil.copyfile(source / METRICS, result / METRICS)
    files = {name: described.get(name) or describe_file(result / name) for name in local_sizes(result)}
    (result / MANIFEST).write_bytes(encode(manifest.model_copy(update={"files": files})))
    return result


def convert_folder(
    uri: str, out: Path, merged: bool, model: str | None, endpoint: str | None, gguf: str | None = None
) -> None:
    """Converts the folder at `uri` to Hugging Face files in `out`. With `merged`, the adapter is merged too.

    With `gguf`, which is a quantization, the result is GGUF instead.
    """
    if merged and gguf:
        raise UserError("give --merged or --gguf, not both")
    if not is_path(uri) and not is_bucket(uri):
        raise UserError(f"{uri} must be a path or {BUCKET_SCHEMES}")
    storage = storage_at(endpoint)
    with scratch_beside(out) as scratch, explain_missing_base_model():
        _convert(uri, scratch, merged, gguf, model, storage).replace(out.resolve())
