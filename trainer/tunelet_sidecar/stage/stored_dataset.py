"""What names a prepared dataset, and what is stored beside its tokens so that nobody has to read the rows again."""

import hashlib
import shutil
from functools import cache
from importlib.metadata import version
from pathlib import Path

import tunelet_data
from tunelet_api import identity
from tunelet_api.report import DataCounts
from tunelet_api.schema import Record
from tunelet_api.spec import Spec
from tunelet_api.stored import PREPARED_RECORD, Provenance
from tunelet_pod.workdir import WorkDir, read, write
from tunelet_sidecar.output import prepared
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.stage.dataset import PreparedDataset
from tunelet_sidecar.stage.inputs import Inputs
from tunelet_sidecar.storage.store import sha256_of

_LIBRARIES = ("jinja2", "numpy", "pyarrow", "tokenizers", "transformers")


class DatasetRecord(Record):
    """What tokenizing found out. The fields without a description are those of `PreparedDataset`."""

    digest: str
    """That of `dataset_digest`."""
    file_names: list[str]
    """The inputs' names, which notices quote, and whose suffixes say how a file is read."""
    is_lenient: bool
    """It was prepared for a resumed run, which keeps rows that a new run would refuse."""
    counts: DataCounts
    prefix_width: int | None = None
    has_dialogues: bool
    stop_token: int | None = None
    stop_text: str
    other_stop_tokens: list[int]
    notices: list[str]
    """Without those about skipped files, which each attempt finds anew."""
    scoring_digest: str | None = None
    """That of `scoring_digest`, if the dataset has scoring rows."""
    scoring_notices: list[str] = []


@cache
def _code_version() -> str:
    """Returns a digest of the code that turns rows into tokens. A version number would miss a patched image."""
    package = Path(tunelet_data.__file__).parent
    sources = [*sorted(package.rglob("*.py")), Path(__file__), Path(__file__).with_name("dataset.py")]
    checksums = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sources]
    return identity.digest([checksums, [version(library) for library in _LIBRARIES]])


def dataset_digest(provenance: Provenance) -> str:
    """Returns the digest of all that decides a run's tokens: settings, data, tokenizer, date and code."""
    fields = {"identity", "data_digest", "train_files", "model_files", "started_on"}
    return identity.digest([provenance.model_dump(mode="json", include=fields), _code_version()])


def scoring_digest(spec: Spec, inputs: Inputs) -> str | None:
    """Returns the digest of what the scoring rows depend on besides the dataset, or None if the job needs none."""
    if not spec.graders:
        return None
    return identity.digest([[file.name, sha256_of(file.path)] for file in inputs.test])


def record_dataset(work: WorkDir, dataset: PreparedDataset, digest: str, is_lenient: bool) -> DatasetRecord:
    """Writes the record of a dataset that has just been tokenized, and returns it."""
    about_files = set(dataset.inputs.notices(work.job.spec))
    record = DatasetRecord(
        digest=digest,
        file_names=[file.name for file in dataset.inputs.files()],
        is_lenient=is_lenient,
        counts=dataset.counts,
        prefix_width=dataset.prefix_width,
        has_dialogues=dataset.has_dialogues,
        stop_token=dataset.stop_token,
        stop_text=dataset.stop_text,
        other_stop_tokens=dataset.other_stop_tokens,
        notices=[notice for notice in dataset.notices if notice not in about_files],
        scoring_digest=scoring_digest(work.job.spec, dataset.inputs),
        scoring_notices=dataset.scoring_notices,
    )
    write(work.prepared / PREPARED_RECORD, record)
    return record


def fetch_dataset(work: WorkDir, output: Output, digest: str, with_tokens: bool = True) -> DatasetRecord | None:
    """Downloads a stored dataset and its tokenizer. Returns its record, or None if it is missing or damaged."""
    prefixes = ("",) if with_tokens else (PREPARED_RECORD, f"{work.tokenizer.name}/")
    if not prepared.fetch(output, digest, work.prepared, prefixes):
        return None
    record = read(work.prepared / PREPARED_RECORD, DatasetRecord)
    if record and record.digest == digest:
        return record
    shutil.rmtree(work.prepared)
    return None
