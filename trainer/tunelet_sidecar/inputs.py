"""Finds a job's data, tables, starting points and model. What is local is read in place; the rest is downloaded."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path, PurePosixPath

from tunelet_api import identity
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PROJECTION_FILE
from tunelet_sidecar import hub
from tunelet_sidecar.storage import open_store
from tunelet_trainer.data.rows import SUFFIXES, DataFile

_DESCRIPTION = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_WEIGHTS = ("*.safetensors",)
# Repositories also hold their weights in other frameworks' layouts.
_NOT_THE_MODEL = ("*/*", "consolidated*")


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    name: str
    revision: str | None = None


@dataclass(frozen=True)
class Inputs:
    """Every file, apart from the model's, that decides what a job learns."""

    train: list[DataFile]
    validation: list[DataFile]
    table: DataFile | None
    validation_table: DataFile | None
    adapter: list[DataFile]
    """The configuration and the weights of `lora.initFrom`."""
    projection: DataFile | None

    def digest(self) -> str:
        others = (*self.validation, self.table, self.validation_table, *self.adapter, self.projection)
        return identity.digest([sha256_of(file.path) for file in (*self.train, *others) if file])


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _data_names(names: Iterable[str]) -> list[str]:
    """Hidden and underscored names are other tools' bookkeeping: `.ipynb_checkpoints`, `._train.csv`, `_SUCCESS`."""
    return sorted(
        name
        for name in names
        if name.lower().endswith(SUFFIXES) and not any(part[0] in "._" for part in PurePosixPath(name).parts)
    )


def _local_data(path: Path, uri: str) -> Iterator[DataFile]:
    if path.is_file():
        yield DataFile(path, uri)
    for name in _data_names(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()):
        yield DataFile(path / name, f"{uri.rstrip('/')}/{name}")


def _s3_data(uri: str, spec: Spec, downloads: Path) -> Iterator[DataFile]:
    # Downloads are numbered, so that no key decides a path.
    store = open_store(uri, spec.storage)
    if not uri.endswith("/") and store.download("", downloads / "0"):
        yield DataFile(downloads / "0", uri)
        return
    for number, name in enumerate(_data_names(store.sizes(""))):
        if store.download(name, downloads / str(number)):
            yield DataFile(downloads / str(number), store.uri(name))


def _find(uri: str, spec: Spec, downloads: Path, absent: Reason) -> list[DataFile]:
    try:
        if uri.startswith("s3://"):
            return list(_s3_data(uri, spec, downloads))
        found = list(_local_data(hub.data_path(uri, absent) if "://" in uri else Path(uri).expanduser(), uri))
        for file in found:
            file.path.open("rb").close()
    except PermissionError as error:
        raise JobError(Reason.STORAGE_DENIED, f"Cannot read {error.filename}: {error.strerror}") from None
    return found


def fetch_inputs(spec: Spec, downloads: Path) -> Inputs:
    folders = (downloads / f"input-{number}" for number in count())

    def data(uri: str) -> list[DataFile]:
        if found := _find(uri, spec, next(folders), Reason.DATA_NOT_FOUND):
            return found
        raise JobError(Reason.DATA_NOT_FOUND, f"{uri} is neither a file nor a folder with data files in it")

    def file(uri: str, absent: Reason, name: str = "") -> DataFile:
        uri = f"{uri.rstrip('/')}/{name}" if name else uri
        found = _find(uri, spec, next(folders), absent)
        if [file.name for file in found] != [uri]:
            raise JobError(absent, f"There is no file {uri}")
        return found[0]

    prefix, start, no_table, no_start = (
        spec.graph_prefix,
        spec.lora.init_from,
        Reason.EMBEDDINGS_INVALID,
        Reason.ADAPTER_INVALID,
    )
    return Inputs(
        train=[found for uri in spec.data.train for found in data(uri)],
        validation=[found for uri in spec.data.validation for found in data(uri)],
        table=file(prefix.embeddings, no_table) if prefix else None,
        validation_table=file(prefix.validation_embeddings, no_table)
        if prefix and prefix.validation_embeddings
        else None,
        adapter=[file(start, no_start, name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)] if start else [],
        projection=file(prefix.init_from, no_start, PROJECTION_FILE) if prefix and prefix.init_from else None,
    )


def fetch_model(spec: Spec, downloads: Path, revision: str | None, weights: bool) -> ModelSource:
    """Without `weights`, only the configuration and the tokenizer."""
    uri, wanted = spec.model.uri, (*_DESCRIPTION, *(_WEIGHTS if weights else ()))
    if uri.startswith("hf://"):
        repo = uri.removeprefix("hf://").strip("/")
        folder = hub.snapshot(repo, revision or spec.model.revision, wanted, _NOT_THE_MODEL, Reason.MODEL_NOT_FOUND)
        source = ModelSource(folder, repo, folder.name)
    elif uri.startswith("s3://"):
        store, source = open_store(uri, spec.storage), ModelSource(downloads / "model", uri)
        for name in store.sizes(""):
            if _matches(name, wanted) and not _matches(name, _NOT_THE_MODEL) and not (source.folder / name).exists():
                store.download(name, source.folder / name)
    else:
        folder = Path(uri).expanduser().resolve()
        if not folder.is_dir():
            raise JobError(
                Reason.MODEL_NOT_FOUND, f"There is no directory {uri}; a Hugging Face name needs hf:// in front"
            )
        source = ModelSource(folder, str(folder))
    if not (source.folder / "config.json").is_file():
        raise JobError(Reason.MODEL_NOT_FOUND, f"There is no config.json in {uri}")
    if weights and not any(source.folder.glob("*.safetensors")):
        raise JobError(Reason.MODEL_INVALID, f"{uri} has no safetensors weights, and pickled ones are not loaded")
    return source


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
