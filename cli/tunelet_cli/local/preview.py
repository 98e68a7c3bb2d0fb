"""`tunelet preview`: prints the examples exactly as `stage` tokenizes them."""

import json
import logging
import tempfile
from collections.abc import Iterator
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from tunelet_api.spec import Data, Spec
from tunelet_cli import terminal
from tunelet_cli.terminal import printable
from tunelet_data.example import Example
from tunelet_data.preparation import Preparation
from tunelet_data.scoring.grading import check_references
from tunelet_data.scoring.rows import read_rows
from tunelet_data.shares import share_table
from tunelet_sidecar.stage.dataset import DatasetPipeline

_DEFAULT_LIMIT = 5
_IGNORE_INDEX = -100


def _marked(example: Example, tokenizer: Any) -> Text:
    """Decodes a sequence, with the tokens that count in the loss in brackets."""
    text = Text()
    for trained, run in groupby(zip(example.ids, example.loss_mask, strict=True), key=lambda token: token[1]):
        part = printable(tokenizer.decode([token_id for token_id, _ in run]))
        if trained:
            text.append(f"⟦{part}⟧", style="bold green")
        else:
            text.append(part, style="dim")
    return text


def _percentiles(preparation: Preparation) -> str:
    lengths = sorted(preparation.lengths)
    cumulative_rows = np.cumsum([preparation.lengths[length] for length in lengths])
    parts = []
    for name, percent in {"shortest": 0, "median": 50, "p90": 90, "p99": 99, "longest": 100}.items():
        length = lengths[np.searchsorted(100 * cumulative_rows, percent * cumulative_rows[-1])]
        parts.append(f"{name} {preparation.describe_length(length)}")
    return ", ".join(parts)


def _summary(stream: Preparation) -> Iterator[str]:
    """Yields the lines of the summary of a stream that has been read to its end."""
    counts = stream.counts
    line = f"{counts.rows} rows: {counts.examples} examples, {counts.truncated} truncated, {counts.dropped} dropped"
    yield f"{line}, {counts.skipped} skipped" if counts.skipped else line
    yield f"{stream.tokens} tokens, {stream.trained_tokens / stream.tokens:.0%} of them trained"
    yield f"Tokens in a row, before any cut: {_percentiles(stream)}"


def _named_answers(example: Example) -> list[tuple[str, Example]]:
    """Returns each answer after its role in preference tuning, which is empty for SFT."""
    if example.is_pair:
        return list(zip(("chosen", "rejected"), example.answers(), strict=True))
    if example.desirable is None:
        return [("", example)]
    return [("desirable" if example.desirable else "undesirable", example)]


def _print_example(example: Example, title: str, tokenizer: Any, console: Console) -> None:
    sequences = example.sequences()
    for number, sequence in enumerate(sequences, 1):
        name = f"{title}, sequence {number} of {len(sequences)}" if len(sequences) > 1 else title
        console.rule(f"{name}: {sequence.loss_mask.sum()} of {len(sequence)} tokens trained, in ⟦ ⟧")
        console.print(_marked(sequence, tokenizer))


def _print_text(pipeline: DatasetPipeline, spec: Spec, limit: int, scratch: Path) -> list[str]:
    """Prints the first examples of each source, then prepares all the data and summarizes it. Returns the notices."""
    data = spec.data
    console = terminal.console(soft_wrap=True)
    for stream in pipeline.train_streams():
        if data.sources:
            console.print(printable(stream.name), style="bold")
        for number, example in enumerate(islice(stream, limit), 1):
            for role, answer in _named_answers(example):
                title = f"example {number}, {role}" if role else f"example {number}"
                _print_example(answer, title, pipeline.tokenizer, console)

    dataset = pipeline.write_to(scratch / "examples", scratch / "validation", scratch / "scoring")
    for stream in dataset.streams:
        console.rule(printable(stream.name))
        console.print("\n".join(_summary(stream)))
    if data.sources:
        console.rule("data.sources")
        console.print("\n".join(share_table(data, dataset.counts)))
    if not spec.graders:
        return dataset.notices
    rows = read_rows(scratch / "scoring")
    console.rule("evaluation.graders")
    scored = "data.test" if data.test else "the validation data"
    console.print(f"{len(rows)} rows of {scored} are scored by {', '.join(grader.metric for grader in spec.graders)}")
    return [*dataset.notices, *dataset.scoring_notices, *check_references(spec.graders, rows)]


def _print_json(pipeline: DatasetPipeline, data: Data, limit: int | None) -> list[str]:
    """Prints a line for each sequence of the first examples of each source. Returns the notices."""
    streams = pipeline.train_streams()
    for number, stream in enumerate(streams):
        origin = {"source": data.sources[number].label} if data.sources else {}
        for role, answer in chain.from_iterable(map(_named_answers, islice(stream, limit))):
            about = origin | {"answer": role} if role else origin
            for sequence in answer.sequences():
                labels = np.where(sequence.loss_mask, sequence.ids, _IGNORE_INDEX)
                print(json.dumps(about | {"inputIds": sequence.ids.tolist(), "labels": labels.tolist()}))
    return pipeline.notices(streams, None)


def show(spec: Spec, limit: int | None, as_json: bool) -> None:
    """Prints the first `limit` examples of each source and a summary of all data or, with `as_json`, only token ids."""
    with tempfile.TemporaryDirectory(prefix="tunelet-") as scratch:
        pipeline = DatasetPipeline(spec, Path(scratch))
        if as_json:
            notices = _print_json(pipeline, spec.data, limit)
        else:
            notices = _print_text(pipeline, spec, limit or _DEFAULT_LIMIT, Path(scratch))
        for notice in notices:
            logging.warning("%s", notice)
