"""The examples, and how they become tokens."""

from typing import Annotated, Literal

from pydantic import Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.values import (
    INT32,
    Column,
    Uri,
    all_readable,
)


class Columns(Section):
    prompt: Column | None = None
    """Column of the user's text. Default: `prompt`."""
    completion: Column | None = None
    """Column of the answer to learn. Default: `completion`."""
    system: Column | None = None
    """Column of a row's own system prompt. Default: `system`, where there is one."""
    messages: Column | None = None
    """Column of the conversation, a list of `role` and `content`. Default: `messages`."""

    rules = (
        Rule(
            "!has(self.messages) || !(has(self.prompt) || has(self.completion))",
            lambda columns: columns.messages is None or (columns.prompt is None and columns.completion is None),
            "name either messages, or prompt and completion",
        ),
    )


class Data(Section):
    train: list[Uri] = Field(min_length=1, max_length=256)
    """Files, or folders of files, in CSV, TSV, JSONL or JSON: `s3://bucket/key`, `hf://datasets/owner/name/path` or a
    path."""
    validation: list[Uri] = Field([], max_length=256)
    """Files or folders, read like `train`, on which the job is evaluated."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Instead of `validation`: the share of the examples that is held out for it, drawn by `training.seed`."""
    format: Literal["auto", "messages", "promptCompletion"] = "auto"
    """Shape of a row. `auto` tells it from the row's columns."""
    columns: Columns = Columns()
    """Which column holds what: names or, for a table without a header, numbers from 0."""
    system_prompt: Annotated[str, Field(max_length=32768)] | None = None
    """System message for the rows that have none."""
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
        Rule(
            "self.format != 'messages' || !(has(self.columns.prompt) || has(self.columns.completion))",
            lambda data: data.format != "messages" or (data.columns.prompt is None and data.columns.completion is None),
            "format messages has no prompt or completion column",
        ),
        Rule(
            "self.format != 'promptCompletion' || !has(self.columns.messages)",
            lambda data: data.format != "promptCompletion" or data.columns.messages is None,
            "format promptCompletion has no messages column",
        ),
    )

    @property
    def is_validated(self) -> bool:
        return bool(self.validation or self.validation_fraction)
