"""Rows for preference tuning: a chosen and a rejected answer to one prompt or, for KTO, one answer with a label."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from tunelet_api.spec.objective import ObjectiveType
from tunelet_data.formats.dialogue import UNUSED_COLUMN_HINTS, build_dialogue
from tunelet_data.formats.fields import Column, RowFields, RowFormat
from tunelet_data.formats.messages import read_tools, read_turns
from tunelet_data.formats.prompt_completion import prompt_turns
from tunelet_data.formats.registry import FORMATS
from tunelet_data.formats.turns import PLAIN_TEXT, Conversation, Turn
from tunelet_data.formats.unsupported import CHOSEN_COLUMNS, LABEL_COLUMNS, REJECTED_COLUMNS
from tunelet_data.readers.values import Row, data_error, flag_of, has_value, nested_cell

# The first of these columns that a pair has holds its prompt, as in that format.
_FORMAT_BY_PROMPT = {
    "prompt": "promptCompletion",
    "instruction": "alpaca",
    "conversations": "sharegpt",
    "conversation": "sharegpt",
    "messages": "messages",
}
_OTHER_PROMPTS = ("question", "input")
_MESSAGES_AS_TEXT = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|messages)["']\s*:""")


def is_pair(row: Row, configured: Mapping[str, Column], objective: ObjectiveType) -> bool:
    """Returns whether a row has two answers, and not one with a label. Raises if it is of no use to the objective."""
    if not configured.keys().isdisjoint(("chosen", "rejected", "completion", "label")):
        return "chosen" in configured or "rejected" in configured
    if any(has_value(row.values.get(column)) for column in (*CHOSEN_COLUMNS, *REJECTED_COLUMNS)):
        return True
    if objective == "kto":
        return False
    if not row.values.keys().isdisjoint(LABEL_COLUMNS) and "chosen" not in row.values:
        raise data_error(row.location, "it has a label and no pair of answers, which needs objective.type: kto")
    return True


def pair_format(row: Row, name: str, configured: Mapping[str, Column]) -> RowFormat:
    """Returns the format of a pair whose prompt is written as in the format `name`, which may be `auto`."""
    if name == "auto" and "messages" in configured:
        name = "messages"
    elif name == "auto" and "prompt" in configured:
        name = "promptCompletion"
    elif name == "auto":
        found = (name for column, name in _FORMAT_BY_PROMPT.items() if has_value(row.values.get(column)))
        name = next(found, "promptCompletion")
    columns = {**FORMATS[name].default_columns, "chosen": CHOSEN_COLUMNS, "rejected": REJECTED_COLUMNS}
    if name == "promptCompletion":
        columns["prompt"] = ("prompt", *_OTHER_PROMPTS)
    return RowFormat(columns, _to_pair)


def _is_messages(value: Any) -> bool:
    """A CSV file has messages as their text."""
    return isinstance(value, list | dict) or (isinstance(value, str) and _MESSAGES_AS_TEXT.match(value) is not None)


def _messages(fields: RowFields, field: str) -> tuple[list[Turn], tuple[dict[str, Any], ...]]:
    """Returns the turns and tools of a field that holds a message, a list of them, or an object with `messages`."""
    value = nested_cell(fields.required(field), fields.location, fields.label(field))
    label = str(fields.column(field))
    tools: tuple[dict[str, Any], ...] = ()
    if isinstance(value, dict) and "messages" in value:
        rest = dict(value)
        value = rest.pop("messages")
        tools = read_tools(rest.pop("tools", None), fields.location, f"{label}.tools")
        fields.notices.add_unused_keys(rest)
    messages = [value] if isinstance(value, dict) else value
    return read_turns(messages, fields.location, label, fields.notices), tools


def _answer(fields: RowFields, field: str) -> tuple[list[Turn], tuple[dict[str, Any], ...]]:
    if _is_messages(fields.required(field)):
        return _messages(fields, field)
    return [Turn("assistant", fields.required_text(field), has_loss=True)], ()


def _explicit_prompt(fields: RowFields) -> tuple[list[Turn], tuple[dict[str, Any], ...]]:
    """Returns the turns and tools of a prompt that has a column of its own. Without one, both are empty."""
    field = "prompt" if fields.column("messages") == "" else "messages"
    if field not in fields.configured and not has_value(fields.row.values.get(fields.column(field))):
        return [], ()
    value = fields.required(field)
    if field == "messages" or (_is_messages(value) and not isinstance(value, list)):
        return _messages(fields, field)
    return prompt_turns(fields, isinstance(value, list)), ()


def _without_loss(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, has_loss=False) for turn in turns]


def _split_off_prompt(fields: RowFields, chosen: list[Turn], rejected: list[Turn]) -> int:
    """Returns how many turns two whole conversations begin with alike. Each keeps at least one."""
    alike = takewhile(lambda turns: turns[0] == turns[1], zip(chosen[:-1], rejected[:-1], strict=False))
    shared = len(list(alike))
    if not shared or chosen[shared].role != "assistant" or rejected[shared].role != "assistant":
        columns = f"{fields.label('chosen')} and {fields.label('rejected')}"
        raise data_error(fields.location, f"{columns} must have the same messages up to an assistant's answer")
    repeated = fields.row.values.get(fields.column("prompt"))
    if any(turn.content == repeated for turn in chosen[:shared]):
        fields.accounted_for.add(fields.column("prompt"))
    return shared


def _plain_text_pair(fields: RowFields) -> Conversation:
    """Converts two texts that begin with the same prompt. They are trained on without a chat template."""
    chosen, rejected = (fields.required_text(field) for field in ("chosen", "rejected"))
    if chosen.split(maxsplit=1)[0] != rejected.split(maxsplit=1)[0]:
        raise data_error(
            fields.location,
            "it has no prompt, and its answers do not begin with the same text; data.columns.prompt names the prompt",
        )
    fields.notices.add("Pairs of texts without a prompt column are trained from where they differ, without a template")
    return Conversation([Turn(PLAIN_TEXT, chosen)], fields.location, rejected=[Turn(PLAIN_TEXT, rejected)])


def _to_pair(fields: RowFields) -> Conversation:
    chosen, tools = _answer(fields, "chosen")
    rejected, _ = _answer(fields, "rejected")
    if chosen[0].role != "assistant" or rejected[0].role != "assistant":  # Each is a whole conversation.
        shared = _split_off_prompt(fields, chosen, rejected)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    else:
        prompt, tools = _explicit_prompt(fields)
    if not prompt:
        if _is_messages(fields.required("chosen")):
            raise data_error(fields.location, "it has two answers and no prompt; data.columns.prompt names the prompt")
        return _plain_text_pair(fields)
    if prompt[-1].role == "assistant":
        raise data_error(fields.location, "its prompt ends with an assistant's message, so it is answered already")
    for field, answer in (("chosen", chosen), ("rejected", rejected)):
        if not any(turn.has_loss for turn in answer):
            raise data_error(fields.location, f"{fields.label(field)} has no assistant's message to train")

    conversation = build_dialogue(fields, [*_without_loss(prompt), *chosen], True, UNUSED_COLUMN_HINTS)
    with_system_prompt = conversation.turns[: -len(chosen)]
    return replace(conversation, rejected=[*with_system_prompt, *rejected], tools=conversation.tools or tools)


def labelled(row_format: RowFormat) -> RowFormat:
    """Returns the format of rows like those of `row_format`, with a label that says if their answer is desirable."""

    def to_conversation(fields: RowFields) -> Conversation:
        is_desirable = flag_of(fields.required("label"))
        if is_desirable is None:
            raise data_error(fields.location, f"{fields.label('label')} must be true or false")
        conversation = row_format.to_conversation(fields)
        if conversation.is_plain_text:
            raise data_error(fields.location, "it is plain text, and KTO needs a prompt and an answer")
        turns = conversation.turns
        # The label is about what follows the last question, and not about earlier answers.
        start = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
        return replace(conversation, turns=[*_without_loss(turns[:start]), *turns[start:]], is_desirable=is_desirable)

    return RowFormat({**row_format.default_columns, "label": LABEL_COLUMNS}, to_conversation)
