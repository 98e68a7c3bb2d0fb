"""Turns a conversation into an example: each answer after the prompt that a server would send, through its stop token.

Answers share a sequence for as long as each prompt starts with the prompts and answers before it. A template that
rewrites history, as by dropping old reasoning, breaks that, and the next answer starts a new sequence.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Any

import numpy as np

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Data
from tunelet_data.chat.answers import Answers
from tunelet_data.chat.dialogue import Dialogue
from tunelet_data.chat.endings import Endings
from tunelet_data.chat.rendering import MARKER, Renderer, RenderError, mark_tool_use
from tunelet_data.chat.sequences import TextEncoder, TokenSequence
from tunelet_data.example import Example, joined
from tunelet_data.formats.turns import Conversation, Turn
from tunelet_data.readers.values import data_error

_CHATML_HINT = "data.chatTemplate: chatml can show them"
_REASONING_SWITCHES = ("enable_thinking", "thinking_mode", "reasoning_effort")


class ChatEncoder:
    """Turns conversations into examples with a tokenizer's chat template. `today` is for templates that print it."""

    def __init__(self, tokenizer: Any, data: Data, today: date) -> None:
        self._tokenizer = tokenizer
        self._data = data
        self._encode = TextEncoder(tokenizer, data.max_length)
        from_model = data.chat_template == "auto"
        self._template_name = "the model's chat template" if from_model else "data.chatTemplate"
        try:
            render = Renderer(tokenizer, today).with_arguments(data.template_arguments or {})
            self.render = render.with_content_it_shows()
            """The template, with `data.templateArguments`."""
            self._endings = Endings(self.render, tokenizer)
        except RenderError as error:
            reason = Reason.MODEL_INVALID if from_model and not data.template_arguments else Reason.INVALID_SPEC
            arguments = " and data.templateArguments" if data.template_arguments else ""
            message = f"A question and its answer do not render with {self._template_name}{arguments}: {error}"
            raise JobError(reason, message) from error
        self._answers_with = lru_cache(maxsize=64)(self._make_answers)

        token_ids = {text: token_id for token_id, text in self._encode.added_tokens.items()}
        self.stop_text = self._endings.answer.stop.strip()
        """The text that ends an answer."""
        self.stop_token: int | None = token_ids.get(self.stop_text)
        """The id of `stop_text`, if that is a single token."""
        after_calls = token_ids.get(self._endings.tool_calls.stop)
        self.other_stop_tokens = [] if after_calls is None or after_calls == self.stop_token else [after_calls]
        """The token that ends a turn with tool calls, if that is another one."""
        self.stop_tokens = [token for token in (self.stop_token, *self.other_stop_tokens) if token is not None]

        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special_token = re.compile("|".join(map(re.escape, filter(str.strip, special))) or "(?!)")
        self._latest: tuple[Conversation, list[str]] | None = None

    def encode(self, conversation: Conversation) -> Example:
        """Returns the conversation's tokens, not yet truncated. The loss mask omits turns past `maxLength`."""
        notices: list[str] = []
        try:
            if conversation.is_plain_text:
                sequences = [self._encode_text(conversation.turns[0].content)]
            else:
                sequences = self._encode_dialogue(conversation, notices)
        except RenderError as error:
            problem = f"{self._template_name} refuses this row: {error}"
            if any(turn.tool_calls for turn in conversation.turns):
                problem += f"; the row has tool calls, and {_CHATML_HINT}"
            raise data_error(conversation.location, problem) from None
        self._latest = (conversation, notices)
        for sequence in sequences:
            sequence.loss_mask[:1] = False  # The first token has nothing before it to be predicted from.
        return joined(sequences)

    def notices(self, conversation: Conversation) -> Iterator[str]:
        """Yields a notice for each way in which the conversation is not trained as its author might expect."""
        if conversation.is_plain_text:
            return
        if not self._latest or self._latest[0] is not conversation:
            self.encode(conversation)
        assert self._latest
        yield from self._latest[1]
        render = self._answers(conversation.template_arguments).render
        for content_type in render.omitted_content(conversation.turns, conversation.tools):
            yield f"The rows' {content_type} are left out by {self._template_name}; {_CHATML_HINT}"
        for name in {**(self._data.template_arguments or {}), **conversation.template_arguments}:
            if not render.mentions(name):
                yield f"The template argument {name[:40]!r} changes nothing, as {self._template_name} does not use it"
        if any(self._special_token.search(turn.content) for turn in conversation.turns):
            yield "Some messages spell out a special token. It becomes that token, as on a server, and is not text"
        if self.stop_token is None:
            fix = f"give a server {self.stop_text!r} as a stop string" if self.stop_text else "end it with eos_token"
            yield f"No token ends an answer in {self._template_name}, so generation will not stop by itself; {fix}"

    def _answers(self, arguments: Mapping[str, Any]) -> Answers:
        return self._answers_with(json.dumps(arguments))

    def _make_answers(self, arguments: str) -> Answers:
        return Answers(self.render.with_arguments(json.loads(arguments)), self._endings)

    def _encode_text(self, text: str) -> Example:
        bos = self._tokenizer.bos_token_id
        eos = self._tokenizer.eos_token_id
        encoding, is_partial = self._encode(text, add_special_tokens=True)
        ids = encoding.ids if text else []
        if ids[:2] == [bos, bos]:  # The tokenizer added one, and the text spelled out another.
            del ids[0]
        if ids and eos is not None and ids[-1] != eos:
            ids.append(eos)
        return Example(np.array(ids, dtype=np.int32), np.ones(len(ids), dtype=np.bool_), is_partial=is_partial)

    def _encode_dialogue(self, conversation: Conversation, notices: list[str]) -> list[Example]:
        answers = self._answers(conversation.template_arguments)
        dialogue = Dialogue(answers, conversation.turns, conversation.tools)
        self._check_tool_use(answers.render, conversation)

        sequences: list[TokenSequence] = []
        is_cut = False
        for answer, continues in dialogue.answers(self._turns_with_loss(conversation.turns)):
            if not continues:
                sequences.append(TokenSequence(self._encode, answer.prompt))
            elif not sequences[-1].add_prompt(answer.prompt):
                sequences.append(TokenSequence(self._encode, sequences[-1].text + answer.prompt))
            is_cut = len(sequences[-1]) >= self._data.max_length
            sequences[-1].add_answer(answer.text)
            if answer.lost_reasoning:
                notices.append(self._lost_reasoning_notice())
            if is_cut:
                break
        if dialogue.has_unprompted_answer:
            notices.append(f"Answers before the first question are not trained: {self._template_name} has no prompt")
        if len(sequences) > 1:
            notices.append(
                "Some rows are trained as several sequences, since their later prompts show the earlier answers "
                "otherwise than the model writes them. That takes longer; data.lossOn: lastAssistant trains one"
            )

        # The rest of the conversation counts towards the row's length, and is in the loss under `lossOn: all`.
        trains_all = self._data.loss_on == "all"
        text = sequences[-1].text if sequences else None
        if text is not None and dialogue.text.startswith(text):
            sequences[-1].add_prompt(dialogue.text.removeprefix(text))
        elif text is None or is_cut or (trains_all and conversation.turns[-1].role != "assistant"):
            sequences.append(TokenSequence(self._encode, dialogue.text))
        examples = [sequence.example() for sequence in sequences]
        if trains_all:
            examples[-1].loss_mask[:] = True
        return examples

    def _lost_reasoning_notice(self) -> str:
        switches = [name for name in _REASONING_SWITCHES if self.render.mentions(name)]
        cure = f"see {switches[0]} in data.templateArguments" if switches else "data.chatTemplate: chatml can show it"
        return f"The rows' reasoning is not trained, as {self._template_name} has no place for it in an answer; {cure}"

    def _check_tool_use(self, render: Renderer, conversation: Conversation) -> None:
        """Raises if the template drops any tool call or tool result."""
        turns = conversation.turns
        calls = sum(len(turn.tool_calls) for turn in turns)
        results = sum(turn.role == "tool" for turn in turns)
        if not calls and not results:
            return
        marked_text = render([mark_tool_use(turn) for turn in turns], conversation.tools)
        if marked_text.count(MARKER) < calls + results:
            problem = f"{self._template_name} would drop this row's tool calls or results; {_CHATML_HINT}"
            raise data_error(conversation.location, problem)

    def _turns_with_loss(self, turns: Sequence[Turn]) -> list[int]:
        """Returns the indices of the assistant turns to train."""
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        if self._data.loss_on == "all":
            return answers
        if self._data.loss_on == "lastAssistant":
            answers = answers[-1:]
        return [index for index in answers if turns[index].has_loss]
