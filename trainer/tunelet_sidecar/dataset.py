"""Turns a job's files into examples, for `stage` and for `tunelet preview`."""

from collections.abc import Sequence

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import DataCounts
from tunelet_api.spec import Spec
from tunelet_sidecar.inputs import Inputs
from tunelet_trainer.data.chat import ChatEncoder
from tunelet_trainer.data.conversations import read_conversations
from tunelet_trainer.data.examples import Preparation, held_out_count, write_examples
from tunelet_trainer.data.graph import Table
from tunelet_trainer.data.rows import DataFile
from tunelet_trainer.workdir import WorkDir


def prepare(files: Sequence[DataFile], table: DataFile | None, spec: Spec, encoder: ChatEncoder) -> Preparation:
    conversations = read_conversations(files, spec.data, spec.graph_prefix.id_column if spec.graph_prefix else None)
    return Preparation(conversations, encoder, spec.data, Table(table) if table else None)


def write_dataset(work: WorkDir, inputs: Inputs, encoder: ChatEncoder) -> tuple[DataCounts, int | None]:
    """Gives the counts, and the width of the graph embeddings."""
    spec = work.job.spec
    train = prepare(inputs.train, inputs.table, spec, encoder)
    validation = prepare(inputs.validation, inputs.validation_table or inputs.table, spec, encoder)
    if train.table and validation.table and train.table.width != validation.table.width:
        widths = (f"{table.name} has {table.width} columns" for table in (train.table, validation.table))
        raise JobError(Reason.EMBEDDINGS_INVALID, ", but ".join(widths))
    write_examples(train, work.examples)
    counts = train.counts
    if inputs.validation:
        write_examples(validation, work.validation)
        counts.validation_examples = validation.counts.examples
        counts.rows += validation.counts.rows
        counts.truncated += validation.counts.truncated
        counts.dropped += validation.counts.dropped
    elif spec.data.validation_fraction:
        counts.validation_examples = held_out_count(counts.examples, spec.data.validation_fraction)
        counts.examples -= counts.validation_examples
    return counts, train.table.width if train.table else None
