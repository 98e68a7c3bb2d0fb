"""A conversation and its turns: the one shape that every dataset format is converted to, and that is tokenized."""

from dataclasses import dataclass, field
from typing import Any

from tunelet_api.reasons import JobError

PLAIN_TEXT = "text"
"""The role of the single turn of a row that is plain text, not a dialogue."""

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""The names under which datasets and chat templates keep an assistant's reasoning."""


@dataclass(frozen=True)
class ToolCall:
    """An assistant's call of a tool."""

    name: str
    arguments: dict[str, Any]
    id: str = ""

    def plain(self) -> dict[str, Any]:
        """Returns the call as JSON, without its id."""
        return {"name": self.name, "arguments": self.arguments}


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: str
    content: str
    has_loss: bool = False
    """Whether the row wants this turn in the loss. `data.lossOn` can override it."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_name: str = ""
    """In a tool's turn, the name of the tool that was called, if the row has it."""
    tool_call_id: str = ""
    """In a tool's turn, the id of the call that it answers, if the row has it."""


@dataclass(frozen=True)
class Conversation:
    """What one data row contains."""

    turns: list[Turn]
    location: str
    """The row's file and line, for messages."""
    graph_id: int | None = None
    tools: tuple[dict[str, Any], ...] = ()
    """The JSON schemas of the tools that the assistant may call."""
    notices: tuple[str, ...] = ()
    """Messages about content of the row that is not used as its author might expect. They do not name the row."""
    template_arguments: dict[str, Any] = field(default_factory=dict)
    """The row's own `chat_template_kwargs`."""
    rejected: list[Turn] | None = None
    """In a preference pair, the prompt's turns and the rejected answer's. `turns` then end in the chosen answer."""
    is_desirable: bool | None = None
    """KTO's label of a single answer."""

    @property
    def is_plain_text(self) -> bool:
        """Whether the row is a text to train on in full, without a chat template."""
        return self.turns[0].role == PLAIN_TEXT


@dataclass(frozen=True)
class BadRow:
    """A row that cannot be used, in a file whose other rows can. `data.onBadRow` decides what follows."""

    error: JobError
