"""What all dialogue formats share: the system prompt, the tools, the template's arguments, and hints about columns."""

from collections.abc import Iterable
from typing import Any

from tunelet_data.formats.content import read_text
from tunelet_data.formats.fields import RowFields
from tunelet_data.formats.messages import read_tools, read_turns
from tunelet_data.formats.turns import REASONING_FIELDS, Conversation, Turn
from tunelet_data.formats.unsupported import refuse_unsupported
from tunelet_data.readers.values import data_error, is_blank, nested_cell, plain_json

DIALOGUE_COLUMNS = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "templateArguments": ("chat_template_kwargs",),
}
"""The default columns that every dialogue format has."""

UNUSED_COLUMN_HINTS = {
    **dict.fromkeys(("input", "context", "question", "query"), "data.columns.input would add it to the prompt"),
    **dict.fromkeys(REASONING_FIELDS, "reasoning belongs in the assistant's message"),
    "instruction": "data.columns.system would make it the system prompt",
    "history": "data.format: alpaca would include it",
    "tools": "data.columns.tools would show them to the model",
}
"""Columns that a user probably expects to be trained on, and how to make that so."""


def build_dialogue(fields: RowFields, turns: list[Turn], with_tools: bool, hinted: Iterable[str]) -> Conversation:
    """Completes `turns` with the row's tools and, unless they have one, the row's system prompt or else the job's.

    Each of the `hinted` columns that is left unused gets its notice from `UNUSED_COLUMN_HINTS`.
    """
    refuse_unsupported(fields, turns)
    turns = _with_system_prompt(fields, turns)
    tools = read_tools(fields.optional("tools"), fields.location, fields.label("tools")) if with_tools else ()
    arguments = _template_arguments(fields)
    for column in hinted:
        if fields.is_unused(column):
            fields.accounted_for.add(column)
            fields.notices.add(f"The column {column!r} is not trained on; {UNUSED_COLUMN_HINTS[column]}")
    if fields.notices.has_masked_turn and fields.data.loss_on == "all":
        fields.notices.add("data.lossOn: all also trains the turns that the rows exclude from the loss")
    return Conversation(turns, fields.location, tools=tools, template_arguments=arguments)


def completion_turns(fields: RowFields, is_messages: bool) -> list[Turn]:
    """Returns the turns of the row's completion, which is a text or else one or more messages."""
    if not is_messages:
        return [Turn("assistant", fields.required_text("completion"), has_loss=True)]
    completion = fields.required("completion")
    messages = [completion] if isinstance(completion, dict) else completion
    return read_turns(messages, fields.location, str(fields.column("completion")), fields.notices)


def _with_system_prompt(fields: RowFields, turns: list[Turn]) -> list[Turn]:
    value = fields.optional("system")
    if turns[0].role in ("system", "developer"):
        if not is_blank(value) and value != turns[0].content:
            fields.notices.add(f"The {fields.label('system')} is not used in rows that have a system message")
        return turns
    own = "" if is_blank(value) else read_text(value, fields.location, fields.label("system"), fields.notices)
    system_prompt = own or fields.data.system_prompt
    return [Turn("system", system_prompt), *turns] if system_prompt else turns


def _template_arguments(fields: RowFields) -> dict[str, Any]:
    value = fields.optional("templateArguments")
    if value is None:
        return {}
    label = fields.label("templateArguments")
    arguments = nested_cell(value, fields.location, label)
    if not isinstance(arguments, dict | None):
        raise data_error(fields.location, f"{label} must be an object, or its JSON text")
    return dict(plain_json(arguments or {}, fields.location, label))
