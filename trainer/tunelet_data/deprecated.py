"""Released classes that have no successor with the same arguments. `tunelet_api.deprecated` gives their old paths."""

import os.path
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tunelet_data.chat.rendering import MARKER, QUESTION, Renderer, RenderError, mark_tool_use
from tunelet_data.formats.turns import Conversation, Turn

_MARKED_ANSWER = Turn("assistant", MARKER)


class AssistantTurnFinder:
    """Finds the character range of each assistant turn, from after its role header to after its end-of-turn token."""

    def __init__(self, render: Renderer, special_tokens: Iterable[str]) -> None:
        self._render = render
        visible_tokens = [token for token in special_tokens if token.strip()]
        self._special_tokens = tuple(sorted(visible_tokens, key=len, reverse=True))
        prompt = render([QUESTION], prompt=True)
        before, marker, after = render([QUESTION, _MARKED_ANSWER]).partition(MARKER)
        if not marker:
            raise RenderError("the assistant's content is not in its output")
        # What the model has to generate before its answer, such as an empty reasoning block.
        self._opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        self._closing = after
        self.stop_text = self._end_of_turn(after).strip()
        """The text that ends an answer, such as `<|im_end|>`."""

    def find(self, conversation: Conversation, indices: Sequence[int], text: str) -> Iterator[tuple[int, int]]:
        """Yields the `(start, end)` in `text`, the rendered conversation, of each turn in `indices`."""
        return (self._find_one(conversation, index, text) for index in indices)

    def _find_one(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        """Finds one turn, by rendering the conversation with a marker in its place."""
        turn = conversation.turns[index]
        earlier = conversation.turns[:index]
        later = conversation.turns[index + 1 :]
        if turn.tool_calls:
            # A plain answer has no tool results after it, but some templates care whether the user speaks again.
            next_question = next((offset for offset, other in enumerate(later) if other.role == "user"), len(later))
            later = later[next_question:]
        before, marker, after = self._render([*earlier, _MARKED_ANSWER, *later], conversation.tools).partition(MARKER)
        if turn.tool_calls:
            following = self._text_after_tool_calls(conversation, index)
        else:
            following = after.removeprefix(self._end_of_turn(after))

        preceding = before.removesuffix(self._opening)
        start = len(_common_prefix(text, preceding))
        found = bool(marker)
        if start < len(preceding) and earlier:
            # The two renderings may differ only in the template's text between the previous turn and this one.
            marked_previous = replace(earlier[-1], content=MARKER)
            parts = self._render([*earlier[:-1], marked_previous, _MARKED_ANSWER], conversation.tools).split(MARKER)
            if len(parts) != 3 or len(preceding) - start > len(parts[1]):
                found = False
        if not found or not text.endswith(following):
            raise RenderError(f"message {index} cannot be found in its output")
        return start, len(text) - len(following)

    def _text_after_tool_calls(self, conversation: Conversation, index: int) -> str:
        """Returns the text that follows a turn with tool calls. The turn ends as it would if it were the last."""
        turns = list(conversation.turns)
        turn = turns[index]
        turns[index] = replace(turn, tool_calls=(*turn.tool_calls[:-1], mark_tool_use(turn).tool_calls[-1]))
        after = self._render(turns, conversation.tools).partition(MARKER)[2]
        after_if_last = self._render(turns[: index + 1], conversation.tools).partition(MARKER)[2]

        ending = _common_prefix(after, after_if_last).rstrip()
        if ending != after_if_last.rstrip():
            # The template adds text after the last turn, which may begin as the next turn does.
            token_ends = [ending.rfind(token) + len(token) for token in self._special_tokens if token in ending]
            ending = ending[: max(token_ends, default=len(ending))]
        following = after.removeprefix(ending)
        if self._closing.strip():
            return following
        return following.removeprefix(self._end_of_turn(following))

    def _end_of_turn(self, after: str) -> str:
        """Returns the start of `after`, the text after an answer, that the model must generate in order to stop."""
        stripped = after.lstrip()
        if stripped.startswith(self._special_tokens):
            whitespace = after[: len(after) - len(stripped)]
            return whitespace + next(token for token in self._special_tokens if stripped.startswith(token))
        return _common_prefix(after, self._closing)


def _common_prefix(first: str, second: str) -> str:
    return second if first.startswith(second) else os.path.commonprefix([first, second])
