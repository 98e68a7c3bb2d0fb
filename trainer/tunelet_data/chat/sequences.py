"""Tokenizes prompts and answers as a server and a model do: a prompt by itself, and then the answer after it.

Tokenizing both in one piece would let a token span their boundary, and the model would be trained after a prompt that
it is never sent.
"""

from typing import Any

import numpy as np

from tunelet_data.example import Example

# A tokenizer needs some 300 bytes for each token. So only the start of a longer text is tokenized, with so many tokens
# to spare that the cut changes none of those that are kept.
_MAX_CHARACTERS_AT_ONCE = 2**18
_SPARE_TOKENS = 2**14

# No text merges with both. One goes before an answer, lest the tokenizer add the space that it starts a text with.
_SEPARATORS = ("0", "\n")


class TextEncoder:
    """A tokenizer that stops far enough past `max_length` tokens."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self.added_tokens: dict[int, str] = {
            token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items()
        }

    def __call__(self, text: str, add_special_tokens: bool = False) -> tuple[Any, bool]:
        """Returns the `tokenizers.Encoding` of the text, or of enough of its start, and whether any text is left."""
        end = _MAX_CHARACTERS_AT_ONCE
        while True:
            encoding = self._tokenizer(text[:end], add_special_tokens=add_special_tokens, verbose=False).encodings[0]
            is_partial = end < len(text)
            if not is_partial or len(encoding) > self._max_length + _SPARE_TOKENS:
                return encoding, is_partial
            end *= 2

    def continuation(self, text: str) -> tuple[list[int], bool]:
        """Returns the ids of a text that continues another one and shares no token with it."""
        for separator in _SEPARATORS:
            separator_ids = self(separator)[0].ids
            encoding, is_partial = self(separator + text)
            if encoding.ids[: len(separator_ids)] == separator_ids:
                return encoding.ids[len(separator_ids) :], is_partial
        encoding, is_partial = self(text)
        return encoding.ids, is_partial


class TokenSequence:
    """A sequence that grows by prompts and answers.

    A tokenizer splits at added tokens first. So new text can change only the tokens after the last of them, and only
    that window is tokenized again.
    """

    def __init__(self, encode: TextEncoder, prompt: str) -> None:
        self._encode = encode
        self._pieces: list[str] = []
        self._ids: list[int] = []
        self._loss_mask: list[bool] = []
        self._window = ""
        self._window_start = 0
        self._is_partial = False
        self.add_prompt(prompt)

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add_prompt(self, text: str) -> bool:
        """Adds text outside the loss, unless a server's tokens for the longer prompt do not start with the present."""
        return self._add(text, has_loss=False)

    def add_answer(self, text: str) -> None:
        """Adds text to the loss."""
        if not self._add(text, has_loss=True):
            ids, self._is_partial = self._encode.continuation(text)
            self._append(text, ids, has_loss=True)

    def example(self) -> Example:
        ids = np.array(self._ids, dtype=np.int32)
        return Example(ids, np.array(self._loss_mask, dtype=np.bool_), is_partial=self._is_partial)

    def _add(self, text: str, has_loss: bool) -> bool:
        if self._is_partial or not text:
            self._pieces.append(text)
            return True
        encoding, is_partial = self._encode(self._window + text)
        ids = encoding.ids
        present = self._ids[self._window_start :]
        if ids[: len(present)] != present:
            return False
        self._is_partial = is_partial
        self._append(text, ids[len(present) :], has_loss)
        for position in reversed(range(len(ids))):
            if ids[position] in self._encode.added_tokens:
                self._window = self._window[encoding.token_to_chars(position)[0] :]
                self._window_start += position
                break
        return True

    def _append(self, text: str, ids: list[int], has_loss: bool) -> None:
        self._pieces.append(text)
        self._window += text
        self._ids += ids
        self._loss_mask += [has_loss] * len(ids)
