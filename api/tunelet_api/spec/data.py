"""`spec.data`: the examples, and how they are tokenized."""

import json
from typing import Annotated, Literal, Self

from pydantic import Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.values import INT32, BoundedJson, Column, Name, Uri, all_readable, readable

_TEMPLATES = ["auto", "chatml", "zephyr", "alpaca", "plain", "none"]
_PROMPT_COMPLETION = ("prompt", "input", "completion")
_NOT_IN_FORMAT = {
    "messages": (*_PROMPT_COMPLETION, "text"),
    "sharegpt": (*_PROMPT_COMPLETION, "text"),
    "alpaca": ("messages", "text"),
    "promptCompletion": ("messages", "text"),
    "text": (*_PROMPT_COMPLETION, "system", "messages", "tools"),
}

_Format = Literal["auto", "messages", "sharegpt", "alpaca", "promptCompletion", "text"]
_SystemPrompt = Annotated[str, Field(max_length=32768)]


def _any_cel(prefix: str, columns: tuple[str, ...]) -> str:
    return f"({' || '.join(f'has({prefix}.{column})' for column in columns)})"


def names_column_cel(fields: tuple[str, ...]) -> str:
    """Returns `Data.names_column` in CEL, for a rule of the whole spec."""
    in_source = f"has(source.columns) && {_any_cel('source.columns', fields)}"
    in_sources = f"has(self.data.sources) && self.data.sources.exists(source, {in_source})"
    return f"({_any_cel('self.data.columns', fields)} || {in_sources})"


def _excludes(column: str, others: tuple[str, ...], message: str) -> Rule:
    """Returns the rule that `column` is not named together with any of `others`."""
    return Rule(
        f"!has(self.{column}) || !{_any_cel('self', others)}",
        lambda columns: getattr(columns, column) is None or columns.plain().keys().isdisjoint(others),
        message,
    )


def _format_lacks(name: str, *columns: str) -> Rule:
    """Returns the rule that the format `name` is used with none of `columns`."""
    return Rule(
        f"self.format != '{name}' || !{_any_cel('self.columns', columns)}",
        lambda data: data.format != name or data.columns.plain().keys().isdisjoint(columns),
        f"format {name} has no such column as {', '.join(columns)}",
    )


def _source_format_lacks(name: str, *columns: str) -> Rule:
    """Returns the rule of `_format_lacks` for each source, with the format and the columns that apply to it."""
    of_data = _format_lacks(name, *columns)
    source_format = "(has(source.format) ? source.format : self.format)"
    is_named = f"(has(source.columns) ? {_any_cel('source.columns', columns)} : {_any_cel('self.columns', columns)})"
    return Rule(
        f"!has(self.sources) || self.sources.all(source, {source_format} != '{name}' || !{is_named})",
        lambda data: all(of_data.holds(data.for_source(source)) for source in data.sources or ()),
        f"in sources, {of_data.message}; a source without its own format or columns has those of data",
    )


class Columns(Section):
    """Maps the columns of a file to the parts of an example."""

    prompt: Column | None = None
    """Column of the user's text. Default: `prompt`, or Alpaca's `instruction`."""
    input: Column | None = None
    """Column of a text that follows the prompt, if it is not empty. Default, in Alpaca rows: `input` or `context`."""
    completion: Column | None = None
    """Column of the answer to learn. Default: `completion`, or Alpaca's `output` or `response`."""
    system: Column | None = None
    """Column of a row's system prompt. Default: `system` or `system_prompt`, where there is one."""
    messages: Column | None = None
    """Column of the conversation, a list of `role` and `content` or of `from` and `value`. Default: `messages`, or
    ShareGPT's `conversations`."""
    tools: Column | None = None
    """Column of the tools that a conversation may call. Default: `tools` or `functions`, where there is one."""
    text: Column | None = None
    """Column of a plain text, which is trained whole and without a chat template. Default: `text`."""
    chosen: Column | None = None
    """For preference tuning: column of the better answer. Default: `chosen`, or OpenAI's `preferred_output`."""
    rejected: Column | None = None
    """For preference tuning: column of the worse answer. Default: `rejected`, or OpenAI's `non_preferred_output`."""
    label: Column | None = None
    """For KTO: column that is true if a row's answer is desirable, and false if not. Default: `label` or `kto_tag`."""

    rules = (
        _excludes("messages", _PROMPT_COMPLETION, "name either messages, or prompt and completion"),
        _excludes("text", (*_PROMPT_COMPLETION, "system", "messages", "tools"), "text goes with no other column"),
        *(
            _excludes(answer, ("completion", "label"), "name either chosen and rejected, or completion and label")
            for answer in ("chosen", "rejected")
        ),
    )


class Source(Section):
    """One dataset of a mix."""

    uri: Uri
    """A file, a folder or a glob, like an item of `train`."""
    name: Name | None = None
    """Its name in `tunelet preview`, in notices and in the model card. Default: `uri`."""
    repeat: float = Field(1.0, gt=0, le=1000)
    """How often an epoch visits its examples. 2.5 visits all twice, and half of them, drawn with `training.seed`, a
    third time."""
    format: _Format | None = None
    """Format of its rows. Default: `data.format`."""
    columns: Columns | None = None
    """Its columns, which replace all of `data.columns`. Default: `data.columns`."""
    system_prompt: _SystemPrompt | None = None
    """System message for its rows that have none. An empty one adds none. Default: `data.systemPrompt`."""

    rules = (readable("uri"),)

    @property
    def label(self) -> str:
        """The name by which the user knows the source."""
        return self.name or self.uri


class Data(Section):
    """The training and validation data, its format and its chat template."""

    train: list[Uri] = Field([], max_length=256)
    """Files, folders or globs, in JSONL, JSON, CSV, TSV, Parquet, Arrow or Excel's .xlsx, plain or compressed with
    gzip or zstd: `s3://bucket/key` (or `gs://`, `az://`), `hf://datasets/owner/name/path`, `pvc://claim/path` or a
    path."""
    sources: Annotated[list[Source], Field(min_length=1, max_length=64)] | None = None
    """Instead of `train`: datasets that are shuffled together, each read in its own way and repeated."""
    validation: list[Uri] = Field([], max_length=256)
    """Files or folders, read like `train`, on which the job is evaluated."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Instead of `validation`: the fraction of the examples to hold out, drawn with `training.seed`. It is taken
    from each source, before `repeat`."""
    test: Annotated[list[Uri], Field(max_length=256)] | None = None
    """Files or folders, read like `train`, that training never sees. The base and the result answer each row once, and
    `evaluation.graders` grade the answers."""
    format: _Format = "auto"
    """Format of a row. `auto` detects it from the row's columns."""
    columns: Columns = Columns()
    """The column for each part of an example: names or, for a table without a header, numbers from 0."""
    system_prompt: _SystemPrompt | None = None
    """System message for the rows that have none."""
    chat_template: Annotated[str, Field(max_length=65536)] = "auto"
    """`chatml`, `zephyr`, `alpaca`, `plain`, `none`, or the Jinja text of your own. `auto` is the model's, and `plain`
    if it has none. It is exported with the tokenizer."""
    template_arguments: BoundedJson | None = None
    """Variables for the chat template, such as `enable_thinking: false`. A row's `chat_template_kwargs` win over them.
    The exported template has them as its defaults."""
    loss_on: Literal["assistant", "lastAssistant", "all"] = "assistant"
    """The loss mask: every assistant turn, the last one, or the whole text."""
    max_length: int = Field(2048, ge=2, le=INT32)
    """Maximum sequence length of an example, in tokens."""
    overlong: Literal["truncate", "drop", "fail"] = "truncate"
    """What happens to a longer example. Truncated and dropped rows are counted in `status.data`."""
    on_bad_row: Literal["fail", "skip"] | None = None
    """What happens to a row that cannot be read, or that the chat template refuses. `skip` counts and names such rows,
    and still fails if they are over 5% of `train`, a source, `validation` or `test`. Default: `fail`."""
    packing: bool = True
    """Pack examples into micro-batches without padding. It changes the speed, not the result."""
    shuffle: bool = True
    """Visit the examples in a new seeded order each epoch, instead of file order."""

    rules = (
        Rule(
            "(size(self.train) > 0) != has(self.sources)",
            lambda data: bool(data.train) != bool(data.sources),
            "set exactly one of train, sources",
        ),
        all_readable("train"),
        all_readable("validation"),
        all_readable("test", is_optional=True),
        Rule(
            "size(self.validation) == 0 || !has(self.validationFraction)",
            lambda data: not (data.validation and data.validation_fraction),
            "set at most one of validation, validationFraction",
        ),
        *(_format_lacks(name, *columns) for name, columns in _NOT_IN_FORMAT.items()),
        *(_source_format_lacks(name, *columns) for name, columns in _NOT_IN_FORMAT.items()),
        Rule(
            f"self.chatTemplate in {json.dumps(_TEMPLATES)} || self.chatTemplate.contains('{{{{')",
            lambda data: data.chat_template in _TEMPLATES or "{{" in data.chat_template,
            f"chatTemplate must be {', '.join(_TEMPLATES)}, or the text of a Jinja template",
        ),
    )

    @property
    def is_validated(self) -> bool:
        """Whether the job has validation data."""
        return bool(self.validation or self.validation_fraction)

    @property
    def train_uris(self) -> list[str]:
        """The URIs of all training data: those of `train`, or of the sources."""
        return [source.uri for source in self.sources] if self.sources else self.train

    @property
    def is_plain_text(self) -> bool:
        """Whether the settings say that all training rows are plain text. With `format: auto`, only the rows tell."""
        if self.sources:
            return all(self.for_source(source).is_plain_text for source in self.sources)
        return self.format == "text" or self.columns.text is not None

    def names_column(self, fields: tuple[str, ...]) -> bool:
        """Returns whether `columns`, or those of a source, name any of these fields."""
        sections = [self.columns, *(source.columns for source in self.sources or () if source.columns)]
        return any(not columns.plain().keys().isdisjoint(fields) for columns in sections)

    def for_source(self, source: Source) -> Self:
        """Returns the settings of a job that trains on this source alone."""
        own = {"format": source.format, "columns": source.columns, "system_prompt": source.system_prompt}
        overrides = {field: value for field, value in own.items() if value is not None}
        return self.model_copy(update={"train": [source.uri], "sources": None, **overrides})
