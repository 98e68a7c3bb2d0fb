"""Turns a conversation into an example: each answer after the prompt that a server would send, through its stop token.

Answers share a sequence for as long as each prompt starts with the prompts and answers before it. A template that
rewrites history, as by dropping old reasoning, breaks that, and the next answer starts a new sequence.
"""

import json
from collections.abc import Iterator, Sequence
from datetime import date
from functools import lru_cache
from typing import Any

import numpy as np

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Data
from tunelet_data.chat.answers import Answers
from tunelet_data.chat.dialogue import Dialogue
from tunelet_data.chat.endings import Endings
from tunelet_data.chat.notices import CHATML_HINT, Findings, TemplateNotices
from tunelet_data.chat.rendering import MARKER, Renderer, RenderError, mark_tool_use
from tunelet_data.chat.sequences import TextEncoder, TokenSequence
from tunelet_data.example import Example, joined
from tunelet_data.formats.turns import Conversation, Turn
from tunelet_data.readers.values import data_error


class ChatEncoder:
    """Turns conversations into examples with a tokenizer's chat template. `today` is for templates that print it."""

    def __init__(self, tokenizer: Any, data: Data, today: date) -> None:
        self._tokenizer = tokenizer
        self._data = data
        self._today = today
        self._encode = TextEncoder(tokenizer, data.max_length)
        from_model = data.chat_template == "auto"
        self._template_name = "the model's chat template" if from_model else "data.chatTemplate"
        try:
            self.render = Renderer(tokenizer, today, data.template_arguments)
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

        self._notices = TemplateNotices(tokenizer, self.render, self._template_name, self.stop_text)
        self._latest: Conversation | None = None
        self._latest_findings = Findings()

    def encode(self, conversation: Conversation) -> Example:
        """Returns the conversation's tokens, not yet truncated. The loss mask omits turns past `maxLength`."""
        findings = Findings()
        try:
            if conversation.is_plain_text:
                sequences = [self._encode_text(conversation.turns[0].content)]
            else:
                sequences = self._encode_dialogue(conversation, findings)
        except RenderError as error:
            raise self._refusal(conversation, error) from None
        self._latest = conversation
        self._latest_findings = findings
        for sequence in sequences:
            sequence.loss_mask[:1] = False  # The first token has nothing before it to be predicted from.
        return joined(sequences)

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """Returns the ids that a server makes for all turns but the last. It may cut them far past `maxLength`."""
        answers = self.answers(conversation)
        context = [answers.normalized(turn) for turn in conversation.turns[:-1]]
        try:
            self._check_tool_use(answers.render, conversation)
            encoding, _ = self._encode(answers.render(context, conversation.tools, prompt=True))
        except RenderError as error:
            raise self._refusal(conversation, error) from None
        return list(encoding.ids)

    def _refusal(self, conversation: Conversation, error: RenderError) -> JobError:
        problem = f"{self._template_name} refuses this row: {error}"
        if any(turn.tool_calls for turn in conversation.turns):
            problem += f"; the row has tool calls, and {CHATML_HINT}"
        return data_error(conversation.location, problem)

    def notices(self, conversation: Conversation) -> Iterator[str]:
        """Yields a notice for each way in which the conversation is not trained as its author might expect."""
        if conversation.is_plain_text:
            return
        if self._latest is not conversation:
            self.encode(conversation)
        yield from self._notices.of_encoding(self._latest_findings)
        render = self.answers(conversation).render
        yield from self._notices.of_content(conversation, render, self._arguments(conversation))
        if self.stop_token is None:
            yield self._notices.of_missing_stop_token()

    def _arguments(self, conversation: Conversation) -> dict[str, Any]:
        return {**(self._data.template_arguments or {}), **conversation.template_arguments}

    def answers(self, conversation: Conversation) -> Answers:
        """Returns the template with the job's and the conversation's arguments."""
        return self._answers_with(json.dumps(self._arguments(conversation)))

    def _make_answers(self, arguments: str) -> Answers:
        return Answers(Renderer(self._tokenizer, self._today, json.loads(arguments)), self._endings)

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

    def _encode_dialogue(self, conversation: Conversation, findings: Findings) -> list[Example]:
        answers = self.answers(conversation)
        dialogue = Dialogue(answers, conversation.turns, conversation.tools)
        self._check_tool_use(answers.render, conversation)

        finished: list[Example] = []
        sequence = None
        is_cut = False
        for answer, continues in dialogue.answers(self._turns_with_loss(conversation.turns)):
            if sequence is None:
                sequence = TokenSequence(self._encode, answer.prompt)
            elif not continues or not sequence.add_prompt(answer.prompt):
                finished.append(sequence.example())
                sequence = TokenSequence(self._encode, sequence.text + answer.prompt if continues else answer.prompt)
            is_cut = len(sequence) >= self._data.max_length
            sequence.add_answer(answer.text)
            findings.lost_reasoning |= answer.lost_reasoning
            if is_cut:
                break
        findings.unprompted_answer = dialogue.has_unprompted_answer
        findings.several_sequences = bool(finished)

        # The rest of the conversation counts towards the row's length, and is in the loss under `lossOn: all`.
        trains_all = self._data.loss_on == "all"
        if sequence is None:
            sequence = TokenSequence(self._encode, dialogue.text)
        elif dialogue.text.startswith(sequence.text):
            sequence.add_prompt(dialogue.text.removeprefix(sequence.text))
        elif is_cut or (trains_all and conversation.turns[-1].role != "assistant"):
            finished.append(sequence.example())
            sequence = TokenSequence(self._encode, dialogue.text)
        last = sequence.example()
        if trains_all:
            last.loss_mask[:] = True
        return [*finished, last]

    def _check_tool_use(self, render: Renderer, conversation: Conversation) -> None:
        """Raises if the template drops any tool call or tool result."""
        turns = conversation.turns
        calls = sum(len(turn.tool_calls) for turn in turns)
        results = sum(turn.role == "tool" for turn in turns)
        if not calls and not results:
            return
        marked_text = render([mark_tool_use(turn) for turn in turns], conversation.tools)
        if marked_text.count(MARKER) < calls + results:
            problem = f"{self._template_name} would drop this row's tool calls or results; {CHATML_HINT}"
            raise data_error(conversation.location, problem)

    def _turns_with_loss(self, turns: Sequence[Turn]) -> list[int]:
        """Returns the indices of the assistant turns to train."""
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        if self._data.loss_on == "all":
            return answers
        if self._data.loss_on == "lastAssistant":
            answers = answers[-1:]
        return [index for index in answers if turns[index].has_loss]
