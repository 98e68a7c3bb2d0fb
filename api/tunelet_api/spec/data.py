"""`spec.data`: the examples, and how they are tokenized."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field
from pydantic_core import to_jsonable_python

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.values import INT32, Column, FreeForm, Uri, all_readable

_TEMPLATES = ["auto", "chatml", "zephyr", "alpaca", "plain", "none"]
_PROMPT_COMPLETION = ("prompt", "input", "completion")
_MAX_ARGUMENT_CHARACTERS = 32768


def _as_bounded_json(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments as the pods get them, with YAML's dates as text. CEL cannot measure a free-form field."""
    text = json.dumps(to_jsonable_python(arguments), ensure_ascii=False, allow_nan=False)
    if len(text) > _MAX_ARGUMENT_CHARACTERS:
        raise ValueError(f"may have {_MAX_ARGUMENT_CHARACTERS:,} characters as JSON")
    return dict(json.loads(text))


def _any_cel(prefix: str, columns: tuple[str, ...]) -> str:
    return f"({' || '.join(f'has({prefix}.{column})' for column in columns)})"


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


class Columns(Section):
    """Maps the columns of a file to the parts of an example."""

    prompt: Column | None = None
    """Column of the user's text. Default: `prompt`, or Alpaca's `instruction`."""
    input: Column | None = None
    """Column of a text that follows the prompt, if it is not empty. Default, in Alpaca rows: `input` or `context`."""
    completion: Column | None = None
    """Column of the answer to learn. Default: `completion`, or Alpaca's `output` or `response`."""
    system: Column | None = None
    """Column of a row's system prompt. Default: `system`, where there is one."""
    messages: Column | None = None
    """Column of the conversation, a list of `role` and `content` or of `from` and `value`. Default: `messages`, or
    ShareGPT's `conversations`."""
    tools: Column | None = None
    """Column of the tools that a conversation may call. Default: `tools` or `functions`, where there is one."""
    text: Column | None = None
    """Column of a plain text, which is trained whole and without a chat template. Default: `text`."""

    rules = (
        _excludes("messages", _PROMPT_COMPLETION, "name either messages, or prompt and completion"),
        _excludes("text", (*_PROMPT_COMPLETION, "system", "messages", "tools"), "text goes with no other column"),
    )


class Data(Section):
    """The training and validation data, its format and its chat template."""

    train: list[Uri] = Field(min_length=1, max_length=256)
    """Files, or folders of files, in JSONL, JSON, CSV, TSV or Parquet, gzipped or not: `s3://bucket/key`,
    `hf://datasets/owner/name/path`, `pvc://claim/path` or a path."""
    validation: list[Uri] = Field([], max_length=256)
    """Files or folders, read like `train`, on which the job is evaluated."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Instead of `validation`: the fraction of the examples to hold out, drawn with `training.seed`."""
    format: Literal["auto", "messages", "sharegpt", "alpaca", "promptCompletion", "text"] = "auto"
    """Format of a row. `auto` detects it from the row's columns."""
    columns: Columns = Columns()
    """The column for each part of an example: names or, for a table without a header, numbers from 0."""
    system_prompt: Annotated[str, Field(max_length=32768)] | None = None
    """System message for the rows that have none."""
    chat_template: Annotated[str, Field(max_length=65536)] = "auto"
    """`chatml`, `zephyr`, `alpaca`, `plain`, `none`, or the Jinja text of your own. `auto` is the model's, and `plain`
    if it has none. It is exported with the tokenizer."""
    template_arguments: Annotated[FreeForm, AfterValidator(_as_bounded_json)] | None = None
    """Variables for the chat template, such as `enable_thinking: false`. A row's `chat_template_kwargs` win over them.
    The exported template has them as its defaults."""
    loss_on: Literal["assistant", "lastAssistant", "all"] = "assistant"
    """The loss mask: every assistant turn, the last one, or the whole text."""
    max_length: int = Field(2048, ge=2, le=INT32)
    """Maximum sequence length of an example, in tokens."""
    overlong: Literal["truncate", "drop", "fail"] = "truncate"
    """What happens to a longer example. Truncated and dropped rows are counted in `status.data`."""
    packing: bool = True
    """Pack examples into micro-batches without padding. It changes the speed, not the result."""
    shuffle: bool = True
    """Visit the examples in a new seeded order each epoch, instead of file order."""

    rules = (
        all_readable("train"),
        all_readable("validation"),
        Rule(
            "size(self.validation) == 0 || !has(self.validationFraction)",
            lambda data: not (data.validation and data.validation_fraction),
            "set at most one of validation, validationFraction",
        ),
        *(_format_lacks(name, *_PROMPT_COMPLETION, "text") for name in ("messages", "sharegpt")),
        *(_format_lacks(name, "messages", "text") for name in ("alpaca", "promptCompletion")),
        _format_lacks("text", *_PROMPT_COMPLETION, "system", "messages", "tools"),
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
