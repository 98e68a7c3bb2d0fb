"""The dataset pipeline that `stage`, `tunelet plan` and `tunelet preview` share.

1. Fetch: `DatasetPipeline` gets the input files, and the model's configuration and tokenizer.
2. Tokenize: it streams the examples, or writes them to the work directory as a `PreparedDataset`.
3. Preflight: `preflight.preflight` validates the job against that dataset and the model. Only this step needs torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import DataCounts
from tunelet_api.spec import Spec
from tunelet_api.stored import Provenance
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.chat.tokenizer import load_tokenizer, position_limit
from tunelet_data.formats.conversations import read_conversations
from tunelet_data.preparation import Preparation
from tunelet_data.readers.files import DataFile
from tunelet_data.readers.graph import EmbeddingTable
from tunelet_data.token_store import held_out_count, write_examples
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.stage.inputs import Inputs, fetch_inputs
from tunelet_sidecar.stage.model_files import ModelSource, fetch_model
from tunelet_sidecar.stage.provenance import check_model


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
        self.inputs = inputs or fetch_inputs(spec, downloads)
        revision = earlier.model_revision if earlier else None
        # A new run downloads the weights later, so that bad data fails fast. A resumed run needs them now, to check
        # that the model is the one that it began with.
        self.model = fetch_model(fetch_model_as or spec, downloads, revision, weights=earlier is not None)
        if earlier:
            check_model(spec, self.model.folder, earlier)
        # Chat templates may print today's date.
        self.started_on = earlier.started_on if earlier else date.today()
        self.tokenizer = load_tokenizer(self.model.folder, spec.model.uri, spec.data.chat_template)
        self._max_positions = position_limit(self.model.folder)
        self._encoder = ChatEncoder(self.tokenizer, spec.data, self.started_on)

    def _examples(self, files: Sequence[DataFile], table_file: DataFile | None) -> Preparation:
        data = self._spec.data
        graph_prefix = self._spec.graph_prefix
        conversations = read_conversations(files, data, graph_prefix.id_column if graph_prefix else None)
        table = EmbeddingTable(table_file) if table_file else None
        return Preparation(conversations, self._encoder, data, table, self._max_positions)

    def train_examples(self) -> Preparation:
        """Returns a stream of the examples of `data.train`, which tokenizes as it is iterated."""
        return self._examples(self.inputs.train, self.inputs.table)

    def validation_examples(self) -> Preparation | None:
        """Returns a stream of the examples of `data.validation`, if the job has any."""
        if not self.inputs.validation:
            return None
        return self._examples(self.inputs.validation, self.inputs.validation_table or self.inputs.table)

    def notices(self, train: Preparation, validation: Preparation | None) -> list[str]:
        """Returns the notices about the input files, and about the rows that the streams have read so far."""
        of_rows = train.notices | validation.notices if validation else train.notices
        return [*self.inputs.notices(self._spec), *of_rows]

    def write(self, work: WorkDir) -> PreparedDataset:
        """Tokenizes all examples into the work directory."""
        train = self.train_examples()
        validation = self.validation_examples()
        if validation:
            _check_table_widths(train.table, validation.table)
        write_examples(train, work.examples)
        counts = train.counts
        if validation:
            write_examples(validation, work.validation)
            counts.validation_examples = validation.counts.examples
            counts.rows += validation.counts.rows
            counts.truncated += validation.counts.truncated
            counts.dropped += validation.counts.dropped
        elif self._spec.data.validation_fraction:
            counts.validation_examples = held_out_count(counts.examples, self._spec.data.validation_fraction)
            counts.examples -= counts.validation_examples
        return PreparedDataset(
            inputs=self.inputs,
            model=self.model,
            counts=counts,
            prefix_width=train.table.width if train.table else None,
            has_dialogues=train.has_dialogues,
            stop_token=self._encoder.stop_token if train.has_dialogues else self.tokenizer.eos_token_id,
            stop_text=self._encoder.stop_text,
            other_stop_tokens=self._encoder.other_stop_tokens if train.has_dialogues else [],
            notices=self.notices(train, validation),
        )


def _check_table_widths(train: EmbeddingTable | None, validation: EmbeddingTable | None) -> None:
    if train and validation and train.width != validation.width:
        cause = f"{train.name} has {train.width} columns, but {validation.name} has {validation.width} columns"
        raise JobError(Reason.EMBEDDINGS_INVALID, cause)
