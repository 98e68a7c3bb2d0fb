"""The dataset formats by their name in `data.format`, and how `auto` detects one.

To add a format, define a `RowFormat` in a new module (`plain_text.py` is the smallest), list it in `FORMATS`, and allow
its name in the spec's `data.format`. For `auto` to detect it, add its telltale column to `_FORMAT_BY_COLUMN`.
"""

import re
from collections.abc import Mapping

from tunelet_data.formats.conversational import MESSAGES, SHAREGPT
from tunelet_data.formats.fields import Column, RowFormat
from tunelet_data.formats.plain_text import TEXT
from tunelet_data.formats.prompt_completion import ALPACA, PROMPT_COMPLETION
from tunelet_data.readers.values import Row, data_error, is_blank

FORMATS: dict[str, RowFormat] = {
    "messages": MESSAGES,
    "sharegpt": SHAREGPT,
    "promptCompletion": PROMPT_COMPLETION,
    "alpaca": ALPACA,
    "text": TEXT,
}

# The first of these columns that a row has decides its format.
_FORMAT_BY_COLUMN = {
    "messages": "messages",
    "completion": "promptCompletion",
    "conversations": "sharegpt",
    "conversation": "sharegpt",
    "instruction": "alpaca",
    "prompt": "promptCompletion",
    "text": "text",
}
# Beside one of these columns, `text` is more likely a question than all there is to learn.
_ANSWER_COLUMN = re.compile(
    r"(.*[_ ])?(answer|category|class|completion|intent|label|output|response|sentiment|summary|target)(s|[_ ].*)?"
)


def detect_format(row: Row, configured: Mapping[str, Column]) -> str:
    """Returns the name of a row's format, from the fields that `data.columns` names or else from the row's columns."""
    if "messages" in configured:
        return "messages"
    if "text" in configured:
        return "text"
    if "prompt" in configured:
        return "promptCompletion"
    if "completion" in configured or "input" in configured:
        return "alpaca" if "instruction" in row.values and "prompt" not in row.values else "promptCompletion"
    return _detect_from_columns(row)


def _detect_from_columns(row: Row) -> str:
    values = row.values
    present = [column for column in _FORMAT_BY_COLUMN if column in values]
    # An export of mixed rows has all columns in each row, and the unused ones are empty.
    non_empty = [column for column in present if not is_blank(values[column])]
    column = (non_empty or present or ["prompt"])[0]

    if column == "completion" and "prompt" not in non_empty and {"conversations", "conversation"} & set(non_empty):
        return "sharegpt"  # The completion answers the conversation.
    if column == "instruction" and "prompt" in non_empty:
        raise data_error(row.location, "it has both 'instruction' and 'prompt'; data.columns says which is which")
    if column == "text":
        if "instruction" in present and not is_blank(values.get("output")):
            return "alpaca"  # A row with an empty instruction.
        answers = [name for name in values if _ANSWER_COLUMN.fullmatch(name) and (values[name] or len(present) == 1)]
        if answers:
            raise data_error(
                row.location,
                f"no field 'prompt' (it has 'text', {answers[0]!r}); data.columns.prompt and .completion name the two "
                "to learn one from the other, and data.format: text learns the text alone",
            )
    return _FORMAT_BY_COLUMN[column]
