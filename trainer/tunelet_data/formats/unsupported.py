"""Refuses rows that were made for another kind of training, and that would teach something wrong without a column.

A job that names its columns in `data.columns` has said what it wants, and gets only the notice about unused columns.
"""

from tunelet_data.formats.fields import RowFields
from tunelet_data.formats.turns import Turn
from tunelet_data.readers.values import column_key

_MEDIA_LISTS = ("images", "videos", "audios")
_SINGLE_MEDIA = ("image", "video", "audio")
LABEL_COLUMNS = ("label", "kto_tag")
CHOSEN_COLUMNS = ("chosen", "preferred_output")
REJECTED_COLUMNS = ("rejected", "non_preferred_output")
UNSUPPORTED_COLUMNS = (*_MEDIA_LISTS, *_SINGLE_MEDIA, *LABEL_COLUMNS, *CHOSEN_COLUMNS)
"""The columns whose values this module looks at."""

_OVERRIDE = "name the columns to learn from in data.columns"


def refuse_unsupported(fields: RowFields, turns: list[Turn]) -> None:
    """Raises if a dialogue depends on an image or a sound, is an example of a bad answer, or lacks its chosen one."""
    if turns[-1].role != "assistant":
        refuse_preference(fields)
    elif not fields.configured and fields.is_unused("chosen") and fields.is_unused("rejected"):
        fields.accounted_for |= {"chosen", "rejected"}
        fields.notices.add("The columns 'chosen' and 'rejected' are not trained on; objective.type: dpo would use them")
    if fields.configured.keys().isdisjoint(("messages", "prompt", "completion")):
        _refuse_media(fields, turns)
        _refuse_undesirable(fields)


def refuse_preference(fields: RowFields) -> None:
    """Raises if the row has `chosen`. It is called for rows that have no other answer."""
    for column in filter(fields.is_unused, CHOSEN_COLUMNS):
        fields.notices.refuse_new_run(
            fields.location,
            f"its answer is in {column!r}, as for objective.type: dpo; to learn that answer alone, name it in "
            "data.columns.completion with data.columns.prompt, or in data.columns.messages if it is a whole dialogue",
        )


def _refuse_media(fields: RowFields, turns: list[Turn]) -> None:
    for column in (*_MEDIA_LISTS, *_SINGLE_MEDIA):
        if not fields.is_unused(column) or fields.row.values[column] == "[]":
            continue
        # In a table of prompts and completions, `image` is often only an attribute of what the row is about.
        is_input = (
            column in _MEDIA_LISTS
            or fields.column("messages") != ""
            or any(f"<{column}>" in turn.content for turn in turns)
        )
        if is_input:
            problem = f"it has {column!r}, and only text is trained on; to use the text alone, {_OVERRIDE}"
            fields.notices.refuse_new_run(fields.location, problem)


def _refuse_undesirable(fields: RowFields) -> None:
    """Reads KTO's label. Only true and false are one: 0 and 1 may as well be classes."""
    is_pair = fields.column("chosen") != ""
    for column in LABEL_COLUMNS:
        if is_pair or not fields.is_unused(column):
            continue
        value = fields.row.values[column]
        label = column_key(str(value)) if isinstance(value, str | bool) else ""
        if label == "true":
            fields.accounted_for.add(column)
        elif label == "false":
            problem = f"{column!r} is false, which marks an answer to avoid; use objective.type: kto, or {_OVERRIDE}"
            fields.notices.refuse_new_run(fields.location, problem)
