"""The dataset pipeline that `stage`, `tunelet plan` and `tunelet preview` share.

1. Fetch: `DatasetPipeline` gets the input files, and the model's configuration and tokenizer.
2. Tokenize: it streams the examples, or writes them to the work directory as a `PreparedDataset`.
3. Preflight: `preflight.preflight` validates the job against the inputs and the model. Only this step needs torch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import DataCounts, SourceCounts
from tunelet_api.spec import Data, Spec
from tunelet_api.stored import Provenance
from tunelet_data.chat.defaults import as_served
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.chat.tokenizer import context_notices, load_tokenizer, position_limit
from tunelet_data.formats.conversations import read_conversations
from tunelet_data.formats.turns import BadRow, Conversation
from tunelet_data.mixing import Mix, mix
from tunelet_data.overlap import RowIndex, open_row_index
from tunelet_data.preferences import balance_notices
from tunelet_data.preparation import Preparation
from tunelet_data.readers.files import DataFile
from tunelet_data.readers.graph import EmbeddingTable
from tunelet_data.scoring.rows import RowBuilder, ScoringRow, write_rows
from tunelet_data.token_store import Examples, trained_tokens, write_examples
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.stage.inputs import Inputs, fetch_inputs
from tunelet_sidecar.stage.model_files import ModelSource, fetch_model


@dataclass(frozen=True)
class PreparedDataset:
    """A job's tokenized examples in the work directory, and what they were made from."""

    inputs: Inputs
    model: ModelSource
    counts: DataCounts
    prefix_width: int | None
    """The width of the graph embeddings."""
    has_dialogues: bool
    """False if every row is plain text."""
    stop_token: int | None
    stop_text: str
    other_stop_tokens: list[int]
    notices: list[str]
    streams: Sequence[Preparation]
    """The streams that were written, with their own counts: those of the training data, then of `data.validation`."""
    scoring_notices: list[str]
    """The notices about the rows that the graders score."""

    @property
    def digest(self) -> str:
        """The data's fingerprint, stored as `provenance.dataDigest`. Provenance records the tokenizer separately."""
        return self.inputs.digest()


class DatasetPipeline:
    """Fetches what tokenization needs when it is constructed, and tokenizes on demand."""

    def __init__(
        self,
        spec: Spec,
        downloads: Path,
        inputs: Inputs | None = None,
        earlier: Provenance | None = None,
        fetch_model_as: Spec | None = None,
    ) -> None:
        """Downloads into `downloads` whatever cannot be read in place.

        `inputs` are the job's files, if the caller has fetched them already. `earlier` is the run that the job resumes,
        whose model revision and date apply. `fetch_model_as` replaces `spec` in locating the model.
        """
        self._spec = spec
        self._resumes = earlier is not None
        self.inputs = inputs or fetch_inputs(spec, downloads)
        revision = earlier.model_revision if earlier else None
        self.model = fetch_model(fetch_model_as or spec, downloads, revision, weights=False)
        # Chat templates may print today's date.
        self.started_on = earlier.started_on if earlier else date.today()

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer with the job's chat template. Loading it imports transformers."""
        return load_tokenizer(self.model.folder, self._spec.model.uri, self._spec.data.chat_template)

    @cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self._spec.data, self.started_on)

    @cached_property
    def _max_positions(self) -> int | None:
        return position_limit(self.model.folder)

    def _conversations(self, files: Sequence[DataFile], data: Data) -> Iterator[Conversation | BadRow]:
        graph_prefix = self._spec.graph_prefix
        id_column = graph_prefix.id_column if graph_prefix else None
        return read_conversations(files, data, id_column, self._resumes, self._spec.objective_type)

    def _examples(self, name: str, files: Sequence[DataFile], data: Data, table: EmbeddingTable | None) -> Preparation:
        return Preparation(self._conversations(files, data), self._encoder, data, table, self._max_positions, name)

    def train_streams(self) -> list[Preparation]:
        """Returns a stream of examples for each source, or one for `data.train`. It tokenizes as it is iterated."""
        data = self._spec.data
        table = EmbeddingTable(self.inputs.table) if self.inputs.table else None
        if not data.sources:
            return [self._examples("data.train", self.inputs.train, data, table)]
        return [
            self._examples(f"source {source.label}", files, data.for_source(source), table)
            for source, files in zip(data.sources, self.inputs.sources, strict=True)
        ]

    def validation_examples(self) -> Preparation | None:
        """Returns a stream of the examples of `data.validation`, if the job has any."""
        if not self.inputs.validation:
            return None
        table_file = self.inputs.validation_table or self.inputs.table
        table = EmbeddingTable(table_file) if table_file else None
        return self._examples("data.validation", self.inputs.validation, as_served(self._spec.data), table)

    def _validation_conversations(
        self, train: Sequence[Preparation], validation: Preparation | None, mixed: Mix
    ) -> Iterator[Conversation]:
        """Reads the row of each validation example again. Which rows are held out is known only after the last one."""
        if validation:
            return validation.conversations_again(self._conversations(self.inputs.validation, validation.data))
        sources = zip(train, self.inputs.sources or [self.inputs.train], strict=True)
        every = (stream.conversations_again(self._conversations(files, stream.data)) for stream, files in sources)
        held_out = set(mixed.held_out.tolist())
        return (row for index, row in enumerate(chain.from_iterable(every)) if index in held_out)

    def _write_validation_rows(self, path: Path, conversations: Iterator[Conversation]) -> list[str]:
        """Writes the validation rows for the graders. Returns notices."""
        builder = RowBuilder(self._encoder, self._spec.data, "the validation data", self._max_positions)
        write_rows(path, (row for _, row in builder.rows(conversations)))
        return builder.notices()

    def _write_test_rows(self, path: Path, index: RowIndex, mixed: Mix) -> list[str]:
        """Writes the test rows for the graders, and compares them with the training rows. Returns notices."""
        data = as_served(self._spec.data)
        builder = RowBuilder(self._encoder, data, "data.test", self._max_positions)
        first = len(index)

        def rows() -> Iterator[ScoringRow]:
            for conversation, row in builder.test_rows(self.inputs.test, self._spec.objective_type):
                index.add(conversation, data.system_prompt)
                yield row

        write_rows(path, rows())
        return [*index.overlap_notices(mixed.train, np.arange(first, len(index)), is_test=True), *builder.notices()]

    def notices(self, train: Sequence[Preparation], validation: Preparation | None) -> list[str]:
        """Returns the notices about the input files, and about the rows that the streams have read so far."""
        streams = [*train, validation] if validation else train
        return [
            *_skipped_notices(streams),
            *self.inputs.notices(self._spec),
            *context_notices(
                self.model.folder, max(stream.longest for stream in streams), self._spec.model.rope_scaling
            ),
            *_row_notices(streams, is_mixed=len(train) > 1),
        ]

    def write(self, work: WorkDir) -> PreparedDataset:
        """Tokenizes all examples into the work directory."""
        work.prepared.mkdir(exist_ok=True)
        return self.write_to(work.examples, work.validation, work.scoring_rows)

    def write_to(self, train_folder: Path, validation_folder: Path, scoring_rows: Path) -> PreparedDataset:
        """Tokenizes the sources, one after the other, into `train_folder`, and `data.validation` into the other.

        If the job has graders, it writes their rows to `scoring_rows`.
        """
        train = self.train_streams()
        validation = self.validation_examples()
        table = train[0].table
        if validation:
            _check_table_widths(table, validation.table)

        with open_row_index(train_folder.parent) as index:
            examples_of = index.record if self._spec.data.is_validated or self.inputs.test else iter
            write_examples(chain.from_iterable(map(examples_of, train)), train_folder)
            mixed = mix([stream.counts.examples for stream in train], self._spec)
            evaluated = mixed.held_out
            if validation:
                first = len(index)
                write_examples(index.record(validation), validation_folder)
                evaluated = np.arange(first, len(index))
            overlap_notices = index.overlap_notices(mixed.train, evaluated)
            scoring_notices = []
            if self.inputs.test:
                scoring_notices = self._write_test_rows(scoring_rows, index, mixed)
            elif self._spec.graders:
                conversations = self._validation_conversations(train, validation, mixed)
                scoring_notices = self._write_validation_rows(scoring_rows, conversations)

        streams = [*train, validation] if validation else train
        counts = DataCounts(
            rows=sum(stream.counts.rows for stream in streams),
            examples=len(mixed.train),
            truncated=sum(stream.counts.truncated for stream in streams),
            dropped=sum(stream.counts.dropped for stream in streams),
            validation_examples=len(evaluated) or None,
        )
        if self._spec.data.on_bad_row == "skip":
            counts.skipped = sum(stream.counts.skipped or 0 for stream in streams)
        if self._spec.data.sources:
            counts.sources = _source_counts(train, mixed, train_folder)
        has_dialogues = any(stream.has_dialogues for stream in train)
        return PreparedDataset(
            inputs=self.inputs,
            model=self.model,
            counts=counts,
            prefix_width=table.width if table else None,
            has_dialogues=has_dialogues,
            stop_token=self._encoder.stop_token if has_dialogues else self.tokenizer.eos_token_id,
            stop_text=self._encoder.stop_text,
            other_stop_tokens=self._encoder.other_stop_tokens if has_dialogues else [],
            notices=[
                *overlap_notices,
                *_kto_notices(train_folder, mixed, self._spec),
                *self.notices(train, validation),
            ],
            streams=streams,
            scoring_notices=scoring_notices,
        )


def _source_counts(train: Sequence[Preparation], mixed: Mix, folder: Path) -> list[SourceCounts]:
    tokens = trained_tokens(folder)
    return [
        SourceCounts(
            rows=stream.counts.rows,
            usable=stream.counts.examples,
            examples=len(indices),
            trained_tokens=int(tokens[indices].sum()),
        )
        for stream, indices in zip(train, mixed.by_source(), strict=True)
    ]


def _kto_notices(folder: Path, mixed: Mix, spec: Spec) -> list[str]:
    if not spec.objective or spec.objective.type != "kto":
        return []
    return balance_notices(*Examples(folder, mixed.train).count_labels(), spec.objective)


def _skipped_notices(streams: Sequence[Preparation]) -> list[str]:
    """Returns one notice with the number of all skipped rows, which names the first ones of each stream."""
    skipped = sum(stream.counts.skipped or 0 for stream in streams)
    if not skipped:
        return []
    rows = sum(stream.counts.rows for stream in streams)
    named = [bad_row for stream in streams for bad_row in stream.bad_rows]
    return [f"Skipped {skipped} of {rows} rows as bad, first {'; then '.join(named)}"]


def _row_notices(streams: Sequence[Preparation], is_mixed: bool) -> Iterator[str]:
    """Yields each of the streams' notices once. In a mix, it says which of them a notice is about, unless it is all."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for stream in streams:
        for notice in stream.notices:
            names[notice].append(stream.name)
    for notice, where in names.items():
        yield f"{notice} (in {', '.join(where)})" if is_mixed and len(where) < len(streams) else notice


def _check_table_widths(train: EmbeddingTable | None, validation: EmbeddingTable | None) -> None:
    if train and validation and train.width != validation.width:
        cause = f"{train.name} has {train.width} columns, but {validation.name} has {validation.width} columns"
        raise JobError(Reason.EMBEDDINGS_INVALID, cause)
