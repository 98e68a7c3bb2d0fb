"""The formats `promptCompletion` and `alpaca`, in which the prompt and the completion have a column each."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tunelet_data.chat.templates import ALPACA_INPUT
from tunelet_data.formats.dialogue import DIALOGUE_COLUMNS, UNUSED_COLUMN_HINTS, build_dialogue, completion_turns
from tunelet_data.formats.fields import RowFields, RowFormat
from tunelet_data.formats.messages import read_turns
from tunelet_data.formats.turns import Conversation, Turn
from tunelet_data.formats.unsupported import refuse_preference
from tunelet_data.readers.values import data_error, has_value, nested_cell, text_of

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def _to_conversation(fields: RowFields, reads_tools: bool) -> Conversation:
    """Converts a row whose prompt and completion are each a text or a list of messages."""
    if fields.column("completion") not in fields.row.values:
        refuse_preference(fields)
    prompt = fields.required("prompt")
    completion = fields.required("completion")
    both_are_text = _is_messages_as_text(prompt) and _is_messages_as_text(completion)  # As in a CSV file.
    prompt_is_messages = both_are_text or isinstance(prompt, list)
    completion_is_messages = both_are_text or (prompt_is_messages and isinstance(completion, list | dict))
    if _is_messages_as_text(prompt) and not prompt_is_messages:
        fields.notices.add(f"The {fields.label('prompt')} looks like messages, but is text as the completion is")
    turns = [*prompt_turns(fields, prompt_is_messages), *completion_turns(fields, completion_is_messages)]
    with_tools = reads_tools or prompt_is_messages or "tools" in fields.configured
    return build_dialogue(fields, turns, with_tools, UNUSED_COLUMN_HINTS)


def prompt_turns(fields: RowFields, is_messages: bool) -> list[Turn]:
    """Returns the turns of the row's history, prompt and input. The prompt is a text or else a list of messages."""
    if is_messages:
        messages = read_turns(fields.required("prompt"), fields.location, str(fields.column("prompt")), fields.notices)
        turns = [replace(turn, has_loss=False) for turn in messages]  # Only the completion is in the loss.
    else:
        turns = [*_history(fields), Turn("user", fields.required_text("prompt"))]
    input_value = fields.optional("input")
    if has_value(input_value):
        input_text = text_of(input_value, fields.location, fields.label("input"))
        separator = ALPACA_INPUT if fields.data.chat_template == "alpaca" else "\n\n"
        turns[-1] = replace(turns[-1], content=turns[-1].content + separator + input_text)
    return turns


def _is_messages_as_text(value: Any) -> bool:
    return isinstance(value, str) and _MESSAGES_AS_TEXT.match(value) is not None


def _history(fields: RowFields) -> Iterator[Turn]:
    """Yields the earlier turns of an Alpaca row, whose answers are in the loss too."""
    location = fields.location
    label = fields.label("history")
    pairs = nested_cell(fields.optional("history"), location, label) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise data_error(location, f"{label} must be a list of [question, answer]")
    for question, answer in pairs:
        if not has_value(answer):
            raise data_error(location, f"{label} has an empty answer")
        yield Turn("user", text_of(question, location, label))
        yield Turn("assistant", text_of(answer, location, label), has_loss=True)


PROMPT_COMPLETION = RowFormat(
    {**DIALOGUE_COLUMNS, "prompt": ("prompt",), "completion": ("completion",)},
    partial(_to_conversation, reads_tools=False),
)
ALPACA = RowFormat(
    {
        **DIALOGUE_COLUMNS,
        "prompt": ("instruction",),
        "input": ("input", "context"),
        "completion": ("output", "response"),
        "history": ("history",),
    },
    partial(_to_conversation, reads_tools=True),
)
