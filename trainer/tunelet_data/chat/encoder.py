"""Tokenizes a conversation in one piece, as a server would, and builds its loss mask."""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any

import numpy as np

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Data
from tunelet_data.chat.assistant_mask import AssistantTurnFinder, mark_tool_use
from tunelet_data.chat.rendering import MARKER, Renderer, RenderError
from tunelet_data.example import Example
from tunelet_data.formats.turns import Conversation, Turn
from tunelet_data.readers.values import data_error

_CHATML_HINT = "data.chatTemplate: chatml can show them"
# A tokenizer needs some 300 bytes for each token. So only the start of a longer text is tokenized, with so many tokens
# to spare that the cut changes none of those that are kept.
_MAX_CHARACTERS_AT_ONCE = 2**18
_SPARE_TOKENS = 2**14


class ChatEncoder:
    """Turns conversations into examples with a tokenizer's chat template. `today` is for templates that print it."""

    def __init__(self, tokenizer: Any, data: Data, today: date) -> None:
        self._tokenizer = tokenizer
        self._data = data
        self._render = Renderer(tokenizer, today)
        added_tokens = {token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items()}
        from_model = data.chat_template == "auto"
        self._template_name = "the model's chat template" if from_model else "data.chatTemplate"
        try:
            self._finder = AssistantTurnFinder(self._render, added_tokens)
        except RenderError as error:
            reason = Reason.MODEL_INVALID if from_model else Reason.INVALID_SPEC
            message = f"A question and its answer do not render with {self._template_name}: {error}"
            raise JobError(reason, message) from error
        self.stop_text = self._finder.stop_text
        """The text that ends an answer."""
        self.stop_token: int | None = added_tokens.get(self.stop_text)
        """The id of `stop_text`, if that is a single token."""
        self.other_stop_tokens: list[int] = []
        """The tokens that end other kinds of turns, such as tool calls."""
        self.stop_tokens = [] if self.stop_token is None else [self.stop_token]

    def encode(self, conversation: Conversation) -> Example:
        """Returns the conversation's tokens, not yet truncated. The loss mask omits turns past `maxLength`."""
        try:
            if conversation.is_plain_text:
                example = self._encode_text(conversation.turns[0].content)
            else:
                example = self._encode_dialogue(conversation)
        except RenderError as error:
            problem = f"{self._template_name} refuses this row: {error}"
            if any(turn.tool_calls for turn in conversation.turns):
                problem += f"; the row has tool calls, and {_CHATML_HINT}"
            raise data_error(conversation.location, problem) from None
        example.loss_mask[:1] = False  # The first token has nothing before it to be predicted from.
        return example

    def notices(self, conversation: Conversation) -> Iterator[str]:
        """Yields a notice for each part of the conversation that the template omits, and for a missing stop token."""
        for content_type in self._render.omitted_content(conversation.turns, conversation.tools):
            yield f"The rows' {content_type} are left out by {self._template_name}; {_CHATML_HINT}"
        if self.stop_token is None and not conversation.is_plain_text:
            fix = f"give a server {self.stop_text!r} as a stop string" if self.stop_text else "end it with eos_token"
            yield f"No token ends an answer in {self._template_name}, so generation will not stop by itself; {fix}"

    def _tokenize(self, text: str, **options: bool) -> tuple[Any, bool]:
        """Returns the encoding of the text, or of enough of its start, and whether any text is left."""
        end = _MAX_CHARACTERS_AT_ONCE
        while True:
            encoded = self._tokenizer(text[:end], verbose=False, **options)
            is_partial = end < len(text)
            if not is_partial or len(encoded.input_ids) > self._data.max_length + _SPARE_TOKENS:
                return encoded, is_partial
            end *= 2

    def _encode_text(self, text: str) -> Example:
        bos = self._tokenizer.bos_token_id
        eos = self._tokenizer.eos_token_id
        encoded, is_partial = self._tokenize(text)
        ids = encoded.input_ids if text else []
        if ids[:2] == [bos, bos]:  # The tokenizer added one, and the text spelled out another.
            del ids[0]
        if ids and eos is not None and ids[-1] != eos:
            ids.append(eos)
        return Example(np.array(ids, dtype=np.int32), np.ones(len(ids), dtype=np.bool_), is_partial=is_partial)

    def _encode_dialogue(self, conversation: Conversation) -> Example:
        text = self._render(conversation.turns, conversation.tools)
        self._check_tool_use(conversation)
        encoded, is_partial = self._tokenize(text, add_special_tokens=False, return_offsets_mapping=True)
        offsets = np.array(encoded.offset_mapping, dtype=np.int64).reshape(-1, 2)  # [tokens, 2], in characters
        token_starts = offsets[:, 0]
        token_ends = np.maximum.accumulate(offsets[:, 1])

        loss_mask = np.full(len(offsets), self._data.loss_on == "all")
        for start, end in self._finder.find(conversation, self._turns_with_loss(conversation.turns), text):
            first_token = token_ends.searchsorted(start, side="right")
            if first_token >= self._data.max_length:
                break
            loss_mask[first_token : token_starts.searchsorted(end)] = True
        return Example(np.array(encoded.input_ids, dtype=np.int32), loss_mask, is_partial=is_partial)

    def _check_tool_use(self, conversation: Conversation) -> None:
        """Raises if the template drops any tool call or tool result."""
        turns = conversation.turns
        calls = sum(len(turn.tool_calls) for turn in turns)
        results = sum(turn.role == "tool" for turn in turns)
        if not calls and not results:
            return
        marked_text = self._render([mark_tool_use(turn) for turn in turns], conversation.tools)
        if marked_text.count(MARKER) < calls + results:
            problem = f"{self._template_name} would drop this row's tool calls or results; {_CHATML_HINT}"
            raise data_error(conversation.location, problem)

    def _turns_with_loss(self, turns: Sequence[Turn]) -> list[int]:
        """Returns the indices of the assistant turns to find. `lossOn: all` needs none."""
        if self._data.loss_on == "all":
            return []
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        if self._data.loss_on == "lastAssistant":
            answers = answers[-1:]
        return [index for index in answers if turns[index].has_loss]
