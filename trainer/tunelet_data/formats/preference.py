"""Rows for preference tuning: a chosen and a rejected answer to one prompt or, for KTO, one answer with a label."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from tunelet_api.reasons import JobError
from tunelet_api.spec.objective import ObjectiveType
from tunelet_data.formats.dialogue import UNUSED_COLUMN_HINTS, build_dialogue
from tunelet_data.formats.fields import Column, RowFields, RowFormat
from tunelet_data.formats.messages import read_tools, read_turns
from tunelet_data.formats.notices import RowNotices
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
_OTHER_PROMPTS = ("question", "query", "input")
_ANSWERS = ("chosen", "rejected")


class _Messages(NamedTuple):
    turns: list[Turn]
    tools: tuple[dict[str, Any], ...] = ()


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


def _messages(value: Any, location: str, column: Column, notices: RowNotices) -> _Messages:
    """Reads a message, a list of them or an object with `messages`, or the text of any of those."""
    value = nested_cell(value, location, f"field {column!r}")
    tools: tuple[dict[str, Any], ...] = ()
    if isinstance(value, dict) and "messages" in value:
        rest = dict(value)
        value = rest.pop("messages")
        tools = read_tools(rest.pop("tools", None), location, f"{column}.tools")
        notices.add_unused_keys(rest)
    return _Messages(read_turns([value] if isinstance(value, dict) else value, location, str(column), notices), tools)


def _read_messages(fields: RowFields, field: str) -> _Messages:
    return _messages(fields.required(field), fields.location, fields.column(field), fields.notices)


def _spells_messages(value: Any) -> bool:
    """Returns whether a value is the text of valid messages, as a CSV file holds them."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return False
    try:
        _messages(value, "", "", RowNotices())
    except JobError:
        return False
    return True


def _prompt_field(fields: RowFields) -> str:
    return "prompt" if fields.column("messages") == "" else "messages"


def _prompt_value(fields: RowFields) -> Any:
    return fields.row.values.get(fields.column(_prompt_field(fields)))


def _answers(fields: RowFields) -> list[_Messages]:
    """Returns the chosen and the rejected answer.

    An answer may be JSON that looks like a message. So texts are messages only if both are, and are lists or follow a
    prompt that is spelled so too, or none.
    """
    values = [fields.required(field) for field in _ANSWERS]
    prompt = _prompt_value(fields)
    are_spelled = all(map(_spells_messages, values)) and (
        values[0].lstrip().startswith("[") or not has_value(prompt) or _spells_messages(prompt)
    )
    return [
        _read_messages(fields, field)
        if are_spelled or isinstance(value, list | dict)
        else _Messages([Turn("assistant", fields.required_text(field), has_loss=True)])
        for field, value in zip(_ANSWERS, values, strict=True)
    ]


def _explicit_prompt(fields: RowFields) -> _Messages:
    field = _prompt_field(fields)
    value = fields.required(field)
    if field == "messages" or isinstance(value, dict) or _spells_messages(value):
        return _read_messages(fields, field)
    return _Messages(prompt_turns(fields, isinstance(value, list)))


def _without_loss(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, has_loss=False) for turn in turns]


def _implicit_prompt(fields: RowFields, chosen: list[Turn], rejected: list[Turn]) -> list[Turn]:
    """Returns the turns that two whole conversations begin with alike. A prompt column may only repeat them."""
    alike = takewhile(lambda turns: turns[0] == turns[1], zip(chosen[:-1], rejected[:-1], strict=False))
    prompt = [turn for turn, _ in alike]
    if not prompt or chosen[len(prompt)].role != "assistant" or rejected[len(prompt)].role != "assistant":
        columns = f"{fields.label('chosen')} and {fields.label('rejected')}"
        raise data_error(fields.location, f"{columns} must have the same messages up to an assistant's answer")
    field = _prompt_field(fields)
    if has_value(_prompt_value(fields)):
        contents = {turn.content.strip() for turn in chosen}
        if not all(turn.content.strip() in contents for turn in _explicit_prompt(fields).turns):
            problem = f"{fields.label(field)} is not used where the answers are whole conversations with another prompt"
            if field in fields.configured:
                raise data_error(fields.location, problem)
            fields.notices.add(f"The {problem}")
    return prompt


def _plain_text_pair(fields: RowFields) -> Conversation:
    """Converts two texts that begin with the same prompt. They are trained on without a chat template."""
    chosen, rejected = (fields.required(field) for field in _ANSWERS)
    are_texts = isinstance(chosen, str) and isinstance(rejected, str) and not _spells_messages(chosen)
    if not are_texts or chosen.split(maxsplit=1)[0] != rejected.split(maxsplit=1)[0]:
        raise data_error(fields.location, "it has two answers and no prompt; data.columns.prompt names the prompt")
    fields.notices.add(
        "Pairs of texts without a prompt column are trained from where they differ, without a template or system prompt"
    )
    return Conversation([Turn(PLAIN_TEXT, chosen)], fields.location, rejected=[Turn(PLAIN_TEXT, rejected)])


def _has_prompt_column(fields: RowFields) -> bool:
    """Returns whether the row has a column for the prompt, even an empty one, or the job says that it should."""
    field = _prompt_field(fields)
    is_stated = field in fields.configured or fields.data.format not in ("auto", "text")
    return is_stated or not fields.row.values.keys().isdisjoint((*_FORMAT_BY_PROMPT, *_OTHER_PROMPTS))


def _to_pair(fields: RowFields) -> Conversation:
    (chosen, tools), (rejected, _) = _answers(fields)
    if chosen[0].role != "assistant" or rejected[0].role != "assistant":
        prompt = _implicit_prompt(fields, chosen, rejected)
        chosen = chosen[len(prompt) :]
        rejected = rejected[len(prompt) :]
    elif _has_prompt_column(fields):
        prompt, tools = _explicit_prompt(fields)
    else:
        return _plain_text_pair(fields)
    if prompt[-1].role == "assistant":
        raise data_error(fields.location, "its prompt ends with an assistant's message, so it is answered already")
    for field, answer in zip(_ANSWERS, (chosen, rejected), strict=True):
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
