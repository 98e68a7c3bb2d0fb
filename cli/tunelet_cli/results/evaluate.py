"""`tunelet eval`: scores a result and its base model on any data, and shows the rows that got worse."""

import json
import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tunelet_api.schema import explain
from tunelet_api.spec import Evaluation, Grader, Spec
from tunelet_api.spec.grader import WITHOUT_SETTINGS
from tunelet_api.stored import JOB_FILE
from tunelet_cli import terminal
from tunelet_cli.manifest import UserError, load_job
from tunelet_cli.results.fetch import Result
from tunelet_cli.results.loading import LocalResult, open_result
from tunelet_cli.terminal import printable
from tunelet_data.chat.defaults import as_served
from tunelet_data.chat.tokenizer import position_limit
from tunelet_data.scoring.answers import decode_answer
from tunelet_data.scoring.grading import check_references, grade
from tunelet_data.scoring.results import Grades, compare, score_table, write_predictions
from tunelet_data.scoring.rows import RowBuilder, ScoringRow
from tunelet_sidecar.stage.data_files import Fetcher
from tunelet_trainer.generation import Decoder, Prompt, StopRule

_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Options:
    """The flags of `tunelet eval`."""

    grader_types: Sequence[str] = ()
    graders_from: Path | None = None
    row_format: str | None = None
    columns: Sequence[str] = ()
    limit: int | None = None
    max_new_tokens: int | None = None
    show: int = 5
    predictions: Path | None = None
    as_json: bool = False
    owns_process: bool = False
    """Whether nothing else runs in this process, so that libraries which the model does not need may be hidden."""


class _Graded(NamedTuple):
    """One model's answer to each row, and its grades."""

    answers: list[str]
    grades: list[Grades]


def _evaluation(folder: Path, options: Options) -> dict[str, Any]:
    """Returns the `evaluation` section: the graders of the flags, or else those of the job that made the result."""
    settings = Evaluation()
    graders: list[Grader] = []
    manifest = options.graders_from or folder / JOB_FILE
    if options.graders_from or manifest.exists():  # `tunelet convert` writes none.
        spec = load_job(manifest).spec
        settings = spec.evaluation
        if options.graders_from or not options.grader_types:
            graders = spec.graders
    if options.graders_from and not graders:
        raise UserError(f"{manifest} has no evaluation.graders")
    with_code = [grader.metric for grader in graders if grader.code]
    if with_code and not options.graders_from:
        # Whoever wrote the result would otherwise run code on this machine.
        logging.warning("Skipping the Python grader %s; --graders-from JOB.yaml runs it", ", ".join(with_code))
        graders = [grader for grader in graders if not grader.code]

    for name in options.grader_types:
        if name not in WITHOUT_SETTINGS:
            raise UserError(f"--grader must be {', '.join(WITHOUT_SETTINGS)}; others need --graders-from JOB.yaml")
    listed = [grader.plain() for grader in graders]
    listed += [{"type": name} for name in dict.fromkeys(options.grader_types)]
    return {"graders": listed, "maxNewTokens": options.max_new_tokens or settings.max_new_tokens}


def _columns(flags: Sequence[str]) -> dict[str, str | int]:
    columns: dict[str, str | int] = {}
    for flag in flags:
        part, has_name, name = flag.partition("=")
        if not has_name:
            raise UserError(f"--column must be such as prompt=question, not {flag}")
        columns[part] = int(name) if name.isdecimal() else name
    return columns


def _scoring_spec(local: LocalResult, result: Result, data: Sequence[str], options: Options) -> Spec:
    """Returns the job's spec with the command's data as `data.test`, validated as a job's would be."""
    if local.spec.graph_prefix:
        raise UserError("this job has a graphPrefix, which eval has no embeddings for; set evaluation.graders instead")
    spec = local.spec.plain()
    spec["evaluation"] = _evaluation(local.folder, options)
    spec["output"]["uri"] = result.uri
    spec["data"] = as_served(local.spec.data).plain() | {"train": list(data), "sources": None}
    spec["data"] |= {"test": list(data), "validation": list(data), "validationFraction": None}
    if options.row_format or options.columns:
        columns = _columns(options.columns)
        spec["data"] |= {"format": options.row_format or "auto", "columns": columns}
        is_preference = not columns.keys().isdisjoint(("chosen", "rejected", "label"))
        spec["objective"] = {"type": "kto" if is_preference else "sft"}  # KTO reads pairs too.
        spec["data"]["lossOn"] = "assistant"
    try:
        return Spec.model_validate(spec)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def _rows(local: LocalResult, spec: Spec, limit: int | None) -> list[ScoringRow]:
    """Reads the rows, and checks that the graders can grade them."""
    fetcher = Fetcher(spec, local.scratch / "data", commits={})
    builder = RowBuilder(local.encoder, spec.data, "the data")
    rows = [row for _, row in builder.test_rows(fetcher.data(spec.data.train), spec.objective_type)]
    if limit and limit < len(rows):  # A file is often sorted by its label.
        rows = [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), limit))]
    for notice in (*fetcher.notices, *builder.notices(), *check_references(spec.graders, rows)):
        logging.warning("%s", notice)
    return rows


def _answers(
    model: Any, stop: StopRule, positions: int | None, spec: Spec, rows: list[ScoringRow], name: str
) -> _Graded:
    """Lets the model answer every row, and grades the answers. `name` is the model's, in messages."""
    max_new_tokens = spec.evaluation.resolved_max_new_tokens
    decoder = Decoder(model, stop, max_new_tokens, positions)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(name, total=len(rows))
        prompts = [Prompt(row.prompt_ids) for row in rows]
        answers = decoder.answer_all(prompts, lambda done: progress.update(task, completed=done))
    cut = sum(answer.is_cut for answer in answers)
    if cut:
        logging.warning("%d of %d answers of the %s model were cut off; see --max-new-tokens", cut, len(rows), name)
    texts = [answer.text for answer in answers]
    return _Graded(texts, grade(spec.graders, rows, texts))


def _answer_with_both(
    local: LocalResult, spec: Spec, rows: list[ScoringRow], owns_process: bool
) -> tuple[_Graded, _Graded]:
    """Returns the base's answers and the result's. Only one model is in memory at a time."""
    base_folder = local.fetch_base()  # First, since it may be missing.
    positions = position_limit(base_folder)
    too_long = [row.location for row in rows if positions and len(row.prompt_ids) >= positions]
    if too_long:
        raise UserError(f"{too_long[0]}: the prompt fills the model's {positions} positions")
    model, _ = local.load_model(owns_process)
    stop_text = local.encoder.stop_text if local.encoder.stop_token is None else ""
    stop = StopRule(frozenset(local.eos_tokens(model)), stop_text, partial(decode_answer, local.tokenizer))
    tuned = _answers(model, stop, positions, spec, rows, "tuned")
    if local.can_disable_adapter:
        with model.disable_adapter():
            return _answers(model, stop, positions, spec, rows, "base"), tuned
    del model
    return _answers(local.load_base(), stop, positions, spec, rows, "base"), tuned


def _one_line(text: str) -> str:
    """Returns a text without line breaks and, if it is long, without its middle."""
    half = _SHOWN_CHARACTERS // 2
    shortened = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"
    return printable(shortened.replace("\n", "\\n"))


def _print_changes(rows: list[ScoringRow], base: _Graded, tuned: _Graded, show: int) -> None:
    """Prints how many rows changed, and the first of those on which any grade fell."""
    console = terminal.console(soft_wrap=True)
    worse = {}
    better = 0
    for index, (before, after) in enumerate(zip(base.grades, tuned.grades, strict=True)):
        fallen = [f"{name} {before[name]:g} to {after[name]:g}" for name in after if after[name] < before[name]]
        if fallen:
            worse[index] = ", ".join(fallen)
        elif after != before:
            better += 1
    console.print(f"\nOf {len(rows)} rows, {better} got better and {len(worse)} got worse.")
    for index in list(worse)[:show]:
        row = rows[index]
        calls = json.dumps([call.plain() for call in row.reference_calls]) if row.reference_calls else ""
        console.print(f"\n{printable(row.location)}: {worse[index]}", style="bold")
        console.print(f"  prompt:    {_one_line(row.prompt[-1]['content'])}")
        console.print(f"  reference: {_one_line(row.reference + calls)}")
        console.print(f"  base:      {_one_line(base.answers[index])}")
        console.print(f"  tuned:     {_one_line(tuned.answers[index])}")
    if len(worse) > show:
        console.print(f"\n{len(worse) - show} more got worse; see --show and --predictions.")


def evaluate(result: Result, data: Sequence[str], model: str | None, options: Options) -> None:
    """Prints the scores of a result beside those of its base model."""
    predictions = options.predictions
    if predictions and (predictions.exists() or not predictions.parent.is_dir()):
        raise UserError(f"--predictions must be a new file in a folder that exists, not {predictions}")
    with open_result(result, model) as local:
        spec = _scoring_spec(local, result, data, options)
        rows = _rows(local, spec, options.limit)
        base, tuned = _answer_with_both(local, spec, rows, options.owns_process)

    scores = compare(base.grades, tuned.grades)
    if options.as_json:
        print(json.dumps({metric: score.plain() for metric, score in scores.items()}, indent=2))
    else:
        print(*score_table(scores), sep="\n")
        _print_changes(rows, base, tuned, options.show)
    if predictions:
        try:
            write_predictions(predictions, rows, base.answers, tuned.answers, base.grades, tuned.grades)
        except OSError as error:
            raise UserError(f"{predictions}: {error.strerror}") from None
