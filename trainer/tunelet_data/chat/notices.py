"""Words the notices about rows that a chat template trains otherwise than their author might expect.

They name no row, and their number is bounded however many rows there are.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tunelet_data.chat.added_tokens import AddedTokens
from tunelet_data.chat.rendering import Renderer
from tunelet_data.formats.turns import Conversation

CHATML_HINT = "data.chatTemplate: chatml can show them"

_REASONING_SWITCHES = ("enable_thinking", "thinking_mode", "reasoning_effort")
_MAX_NAMED_ARGUMENTS = 4


@dataclass
class Findings:
    """What came up while one conversation was encoded."""

    lost_reasoning: bool = False
    unprompted_answer: bool = False
    several_sequences: bool = False


class TemplateNotices:
    def __init__(self, tokenizer: Any, render: Renderer, template_name: str, stop_text: str) -> None:
        self._template_name = template_name
        self._stop_text = stop_text
        self._reasoning_switch = next(filter(render.mentions, _REASONING_SWITCHES), None)
        added_tokens = tokenizer.added_tokens_decoder.values()
        self._special_token = AddedTokens(token.content for token in added_tokens if token.special).pattern
        self._first_spelled_token: str | None = None
        self._unused_arguments: set[str] = set()

    def of_encoding(self, findings: Findings) -> Iterator[str]:
        if findings.lost_reasoning:
            cure = "data.chatTemplate: chatml has one"
            if self._reasoning_switch:
                cure = f"it depends on {self._reasoning_switch} in data.templateArguments"
            reasoning = "The rows' reasoning, or any text before </think>,"
            yield f"{reasoning} is not trained, as {self._template_name} has no place for it; {cure}"
        if findings.unprompted_answer:
            yield f"Answers before the first question are not trained, as {self._template_name} has no prompt for them"
        if findings.several_sequences:
            yield (
                "Some rows are trained as several sequences, as their later prompts do not show the earlier answers as "
                "the model writes them. That takes longer; data.lossOn: lastAssistant trains one"
            )

    def of_content(self, conversation: Conversation, render: Renderer, arguments: Mapping[str, Any]) -> Iterator[str]:
        for content_type in render.omitted_content(conversation.turns, conversation.tools):
            yield f"The rows' {content_type} are left out by {self._template_name}; {CHATML_HINT}"

        for name in arguments:
            if len(self._unused_arguments) < _MAX_NAMED_ARGUMENTS and not render.mentions(name):
                self._unused_arguments.add(name)
            if name in self._unused_arguments:
                yield f"The template argument {name[:40]!r} changes nothing, as {self._template_name} does not use it"
            elif render.mentions(name) and str(arguments[name]).lower() == "false" and arguments[name] is not False:
                yield f"The template argument {name!r} is the text 'false', which counts as true; remove its quotes"

        token = self._spelled_token(conversation)
        if token:
            self._first_spelled_token = self._first_spelled_token or token
            yield (
                f"Some messages spell out a special token, such as {self._first_spelled_token}. "
                "As on a server, that becomes the token itself, and not text"
            )

    def of_missing_stop_token(self) -> str:
        fix = f"give a server {self._stop_text!r} as a stop string" if self._stop_text else "end it with eos_token"
        return f"No token ends an answer in {self._template_name}, so generation will not stop by itself; {fix}"

    def _spelled_token(self, conversation: Conversation) -> str | None:
        """An answer may have special tokens of the model's own format, but for the one that ends it."""
        for turn in conversation.turns:
            for token in self._special_token.findall(turn.content):
                if turn.role != "assistant" or token == self._stop_text:
                    return str(token)
        return None
