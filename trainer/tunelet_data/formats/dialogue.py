"""What all dialogue formats share: the system prompt, the tools, and the notice about an unused column."""

from collections.abc import Iterable

from tunelet_data.formats.fields import RowFields
from tunelet_data.formats.messages import read_tools
from tunelet_data.formats.turns import REASONING_FIELDS, Conversation, Turn
from tunelet_data.readers.values import is_blank

DIALOGUE_COLUMNS = {"system": ("system",), "tools": ("tools", "functions")}
"""The default columns that every dialogue format has."""

UNUSED_COLUMN_HINTS = {
    **dict.fromkeys(("input", "context", "question", "query"), "data.columns.input would add it to the prompt"),
    **dict.fromkeys(REASONING_FIELDS, "reasoning belongs in the assistant's message"),
    "instruction": "data.columns.system would make it the system prompt",
    "history": "data.format: alpaca would include it",
    "tools": "data.columns.tools would show them to the model",
}
"""Columns that a user probably expects to be trained on, and how to make that so."""


def build_dialogue(fields: RowFields, turns: list[Turn], with_tools: bool, notice: str | None) -> Conversation:
    """Completes `turns` with the row's tools and, unless they have one, the row's system prompt or else the job's."""
    if turns[0].role not in ("system", "developer"):
        system_prompt = fields.optional_text("system") or fields.data.system_prompt
        if system_prompt:
            turns = [Turn("system", system_prompt), *turns]
    tools = read_tools(fields.optional("tools"), fields.location, fields.label("tools")) if with_tools else ()
    return Conversation(turns, fields.location, tools=tools, notices=(notice,) if notice else ())


def unused_column_notice(fields: RowFields, columns: Iterable[str]) -> str | None:
    """Returns a notice about the first of `columns` that has a value which no field uses."""
    for column in columns:
        value = fields.row.values.get(column)
        if not value or is_blank(value):
            continue
        used = [fields.column(field) for field in ("prompt", "input", "completion", "system", "history")]
        if column not in used:
            return f"The column {column!r} is not trained on; {UNUSED_COLUMN_HINTS[column]}"
    return None
