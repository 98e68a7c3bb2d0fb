"""The examples, and how they become tokens."""

import json
from typing import Annotated, Literal

from pydantic import Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.values import INT32, Column, Uri, all_readable

_TEMPLATES = ["auto", "chatml", "zephyr", "alpaca", "plain", "none"]
_PAIR = ("prompt", "input", "completion")


def _any_cel(prefix: str, columns: tuple[str, ...]) -> str:
    return f"({' || '.join(f'has({prefix}.{column})' for column in columns)})"


def _alone(column: str, others: tuple[str, ...], message: str) -> Rule:
    return Rule(
        f"!has(self.{column}) || !{_any_cel('self', others)}",
        lambda columns: getattr(columns, column) is None or columns.plain().keys().isdisjoint(others),
        message,
    )


def _without(name: str, *columns: str) -> Rule:
    return Rule(
        f"self.format != '{name}' || !{_any_cel('self.columns', columns)}",
        lambda data: data.format != name or data.columns.plain().keys().isdisjoint(columns),
        f"format {name} has no such column as {', '.join(columns)}",
    )


class Columns(Section):
    prompt: Column | None = None
    """Column of the user's text. Default: `prompt`, or Alpaca's `instruction`."""
    input: Column | None = None
    """Column of a text that follows the prompt, where it is filled. Default, in Alpaca rows: `input` or `context`."""
    completion: Column | None = None
    """Column of the answer to learn. Default: `completion`, or Alpaca's `output` or `response`."""
    system: Column | None = None
    """Column of a row's own system prompt. Default: `system`, where there is one."""
    messages: Column | None = None
    """Column of the conversation, a list of `role` and `content` or of `from` and `value`. Default: `messages`, or
    ShareGPT's `conversations`."""
    tools: Column | None = None
    """Column of the tools that a conversation may call. Default: `tools` or `functions`, where there is one."""
    text: Column | None = None
    """Column of a plain text, which is trained whole and without a chat template. Default: `text`."""

    rules = (
        _alone("messages", _PAIR, "name either messages, or prompt and completion"),
        _alone("text", (*_PAIR, "system", "messages", "tools"), "text goes with no other column"),
    )


class Data(Section):
    train: list[Uri] = Field(min_length=1, max_length=256)
    """Files, or folders of files, in JSONL, JSON, CSV, TSV or Parquet, gzipped or not: `s3://bucket/key`,
    `hf://datasets/owner/name/path`, `pvc://claim/path` or a path."""
    validation: list[Uri] = Field([], max_length=256)
    """Files or folders, read like `train`, on which the job is evaluated."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Instead of `validation`: the share of the examples that is held out for it, drawn by `training.seed`."""
    format: Literal["auto", "messages", "sharegpt", "alpaca", "promptCompletion", "text"] = "auto"
    """Shape of a row. `auto` tells it from the row's columns."""
    columns: Columns = Columns()
    """Which column holds what: names or, for a table without a header, numbers from 0."""
    system_prompt: Annotated[str, Field(max_length=32768)] | None = None
    """System message for the rows that have none."""
    chat_template: Annotated[str, Field(max_length=65536)] = "auto"
    """`chatml`, `zephyr`, `alpaca`, `plain`, `none`, or the Jinja text of your own. `auto` is the model's, and `plain`
    if it has none. It is exported with the tokenizer."""
    loss_on: Literal["assistant", "lastAssistant", "all"] = "assistant"
    """Which tokens are trained: every assistant turn, the last one, or the whole text."""
    max_length: int = Field(2048, ge=2, le=INT32)
    """Most tokens in one example."""
    overlong: Literal["truncate", "drop", "fail"] = "truncate"
    """What happens to a longer example. Truncated and dropped rows are counted in `status.data`."""
    packing: bool = True
    """Join examples into micro-batches without padding. It changes the speed, not the result."""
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
        *(_without(name, *_PAIR, "text") for name in ("messages", "sharegpt")),
        *(_without(name, "messages", "text") for name in ("alpaca", "promptCompletion")),
        _without("text", *_PAIR, "system", "messages", "tools"),
        Rule(
            f"self.chatTemplate in {json.dumps(_TEMPLATES)} || self.chatTemplate.contains('{{{{')",
            lambda data: data.chat_template in _TEMPLATES or "{{" in data.chat_template,
            f"chatTemplate must be {', '.join(_TEMPLATES)}, or the text of a Jinja template",
        ),
    )

    @property
    def is_validated(self) -> bool:
        return bool(self.validation or self.validation_fraction)
