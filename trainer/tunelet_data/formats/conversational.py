"""The formats `messages` (OpenAI's) and `sharegpt`, in which one column holds a list of messages."""

from tunelet_data.formats.dialogue import DIALOGUE_COLUMNS, build_dialogue, completion_turns
from tunelet_data.formats.fields import RowFields, RowFormat
from tunelet_data.formats.messages import read_turns
from tunelet_data.formats.turns import REASONING_FIELDS, Conversation

_COLUMNS = DIALOGUE_COLUMNS | {"completion": ("completion", "response", "output")}


def _to_conversation(fields: RowFields) -> Conversation:
    """Converts a row of messages. If they end unanswered, a completion beside them is the answer."""
    turns = read_turns(fields.required("messages"), fields.location, str(fields.column("messages")), fields.notices)
    if turns[-1].role != "assistant" and fields.is_unused(fields.column("completion")):
        completion = fields.optional("completion")
        if completion is not None:
            turns += completion_turns(fields, isinstance(completion, list | dict))
    return build_dialogue(fields, turns, with_tools=True, hinted=REASONING_FIELDS)


MESSAGES = RowFormat(_COLUMNS | {"messages": ("messages",)}, _to_conversation)
SHAREGPT = RowFormat(_COLUMNS | {"messages": ("conversations", "conversation")}, _to_conversation)
