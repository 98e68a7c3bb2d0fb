"""Tokenizes a conversation as a server would, and finds the assistant's tokens in it.

The ids are those of the whole rendered text. To find a turn, the conversation is rendered once more with a marker as
that turn's content: what stands before and after the marker is the template's and the other turns'. This needs no
table of model families, and nothing that a user wrote can be mistaken for a role marker.
"""

import json
import os.path
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Data
from tunelet_trainer.data.conversations import Conversation, Turn
from tunelet_trainer.data.rows import invalid

_MARKER = uuid.uuid4().hex
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_PLAIN = (
    "{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)


@dataclass(frozen=True)
class Example:
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    """For each token, whether the model learns to predict it."""
    prefix: NDArray[np.float32] | None = None
    """The graph embedding that goes before it."""

    def __len__(self) -> int:
        return len(self.ids)


def load_tokenizer(model_dir: Path, model_name: str) -> Any:
    """A model without a chat template is given the plain one, which is then exported with the adapter."""
    from transformers import AutoTokenizer  # Seconds of import, which a missing file need not wait for.

    try:
        tokenizer = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise JobError(Reason.MODEL_INVALID, f"The tokenizer of {model_name} does not load: {error}") from error
    # Without its files, some classes still make a tokenizer, with nothing in it but special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise JobError(Reason.MODEL_INVALID, f"{model_name} has no tokenizer.json")
    if not tokenizer.chat_template:
        if tokenizer.eos_token is None:
            raise JobError(Reason.MODEL_INVALID, f"{model_name} has neither a chat template nor an end token")
        adds_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        tokenizer.chat_template = ("{{ bos_token }}" if adds_bos else "") + _PLAIN
    return tokenizer


class ChatEncoder:
    def __init__(self, tokenizer: Any, data: Data, today: date) -> None:
        self._tokenizer, self._data = tokenizer, data
        # In the text, since transformers hands a template no function of ours.
        self._template = _TODAY.sub(lambda call: json.dumps(today.strftime(call[2])), tokenizer.get_chat_template())
        added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        self._specials: tuple[str, ...] = tuple(sorted((text for text in added if text.strip()), key=len, reverse=True))

        question = Turn("user", "question")
        try:
            prompt = self._render([question], add_generation_prompt=True)
            before, _, after = self._render([question, Turn("assistant", _MARKER)]).partition(_MARKER)
        except TemplateError as error:
            raise JobError(Reason.MODEL_INVALID, f"The model's chat template does not render: {error}") from error
        # What the model has to write itself before its answer, such as an empty reasoning block.
        self._opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        self._closing = after
        self.stop_token: int | None = added.get(self._end_of_turn(after).strip())

    def encode(self, conversation: Conversation) -> Example:
        """The whole conversation; turns that begin past `maxLength` are not looked for."""
        turns = conversation.turns
        try:
            text = self._render(turns)
            encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            starts, ends = np.array(encoded.offset_mapping, dtype=np.int64).reshape(-1, 2).T
            trained = np.full(len(starts), self._data.loss_on == "all")
            for index in self._trained_turns(turns):
                start, end = self._span(conversation, index, text)
                if start > ends[: self._data.max_length].max():
                    break
                trained |= (ends > start) & (starts < end)
        except TemplateError as error:
            raise invalid(conversation.place, f"the model's chat template refuses this row: {error}") from None
        trained[:1] = False  # Nothing comes before it to predict it from.
        return Example(np.array(encoded.input_ids, dtype=np.int32), trained)

    def _trained_turns(self, turns: Sequence[Turn]) -> list[int]:
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        chosen = {"assistant": answers, "lastAssistant": answers[-1:], "all": []}[self._data.loss_on]
        return [index for index in chosen if turns[index].trained]

    def _render(self, turns: Sequence[Turn], **options: bool) -> str:
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        return str(
            self._tokenizer.apply_chat_template(messages, tokenize=False, chat_template=self._template, **options)
        )

    def _span(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        turns = list(conversation.turns)
        turns[index] = replace(turns[index], content=_MARKER)
        before, marker, after = self._render(turns).partition(_MARKER)
        if not marker or not text.endswith(after):
            raise invalid(conversation.place, f"message {index} cannot be found in what the chat template renders")
        start = len(os.path.commonprefix([text, before.removesuffix(self._opening)]))
        return start, len(text) - len(after) + len(self._end_of_turn(after))

    def _end_of_turn(self, after: str) -> str:
        """The start of `after` that the model must write for generation to stop."""
        rest = after.lstrip()
        for special in self._specials:
            if rest.startswith(special):
                return after[: len(after) - len(rest)] + special
        return os.path.commonprefix([after, self._closing])
