"""The format `text`, for continued pre-training: every token of one column is in the loss."""

from tunelet_data.formats.fields import RowFields, RowFormat
from tunelet_data.formats.turns import PLAIN_TEXT, Conversation, Turn
from tunelet_data.readers.values import has_value, text_of


def _to_conversation(fields: RowFields) -> Conversation:
    value = fields.required("text")
    text = text_of(value, fields.location, fields.label("text")) if has_value(value) else ""
    notice = _notice(fields)
    return Conversation([Turn(PLAIN_TEXT, text, has_loss=True)], fields.location, notices=(notice,) if notice else ())


def _notice(fields: RowFields) -> str | None:
    data = fields.data
    if data.system_prompt or data.chat_template not in ("auto", "none") or data.loss_on == "lastAssistant":
        return "Rows of plain text are trained whole, without a chat template or a system prompt"
    if data.format == "auto" and "text" not in fields.configured and fields.unused_columns():
        return "Only the column 'text' is trained on; to learn another column from it, name both in data.columns"
    return None


TEXT = RowFormat({"text": ("text",)}, _to_conversation)
