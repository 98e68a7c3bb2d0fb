"""Answers OpenAI's requests with a result: makes the prompt as training did, and words the response."""

import json
import time
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from typing import Any

from tunelet_api.reasons import JobError
from tunelet_cli.manifest import UserError
from tunelet_cli.results.loading import LocalResult
from tunelet_cli.serve.decoding import Answer, Decoder
from tunelet_cli.serve.requests import ApiError, ChatRequest, CompletionRequest, Request
from tunelet_data.chat.defaults import default_system_prompt
from tunelet_data.chat.rendering import RenderError
from tunelet_data.chat.tokenizer import context_length
from tunelet_data.formats.messages import read_tools, read_turns
from tunelet_data.formats.notices import RowNotices
from tunelet_data.formats.turns import Conversation, Turn
from tunelet_data.scoring.answers import ParsedAnswer, decode_answer, learn_answer_syntax

TUNED = "tuned"
BASE = "base"

Json = dict[str, Any]
SendChunk = Callable[[Json | None], None]
"""Sends a chunk of a stream. It is called after every token, with None if there is nothing to send."""

# How many of a prompt's last tokens are decoded with its continuation. SentencePiece drops a text's first space.
_TOKENS_OF_CONTEXT = 8


def _message_with_calls(answer: ParsedAnswer) -> Json:
    message: Json = {"role": "assistant", "content": answer.content or (None if answer.tool_calls else "")}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    for call in answer.tool_calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        call_id = uuid.uuid4().hex[:9]  # Mistral's templates insist on nine characters.
        message.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
    return message


class _Response:
    """The response to one request: a single object, or the chunks of a stream."""

    def __init__(self, request: Request, send: SendChunk) -> None:
        self._request = request
        self._send = send
        if isinstance(request, ChatRequest):
            id_prefix = "chatcmpl"
            kind = "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            id_prefix = "cmpl"
            kind = "text_completion"
        self._fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": request.model,
        }

    def _with_choice(self, choice: Json, finish_reason: str | None) -> Json:
        return self._fields | {"choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}]}

    def stream(self, choice: Json | None) -> None:
        """Sends a part of the answer, if the request is for a stream."""
        self._send(self._with_choice(choice, None) if choice and self._request.stream else None)

    def finish(self, choice: Json, prompt: list[int], answer: Answer) -> Json | None:
        """Returns the response or, for a stream, sends its last chunks."""
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": answer.tokens,
            "total_tokens": len(prompt) + answer.tokens,
        }
        last = self._with_choice(choice, answer.finish_reason)
        if not self._request.stream:
            return last | {"usage": usage}
        self._send(last)
        if self._request.stream_options.include_usage:
            self._send(self._fields | {"choices": [], "usage": usage})
        return None


class Completions:
    """The loaded result. Its methods must not run at the same time."""

    def __init__(self, local: LocalResult, max_new_tokens: int, owns_process: bool) -> None:
        """`max_new_tokens` is for a request without a limit."""
        if local.spec.graph_prefix:
            raise UserError("a request cannot hold a graph prefix; use `tunelet generate --vector`")
        self._local = local
        self._max_new_tokens = max_new_tokens
        model, base = local.load_model(owns_process)
        self._decoder = Decoder(model, local.eos_tokens(model))
        self._context = context_length(base, local.spec.model.rope_scaling)
        self._started = int(time.time())
        self.model_names = [TUNED, BASE] if local.can_disable_adapter else [TUNED]

    def describe(self, name: str) -> Json:
        """Returns an entry of `/v1/models`, or raises `ApiError` if there is no such model."""
        if name not in self.model_names:
            raise ApiError(f"model must be {' or '.join(self.model_names)}", "model", HTTPStatus.NOT_FOUND)
        return {"id": name, "object": "model", "created": self._started, "owned_by": "tunelet"}

    def _generate(
        self, prompt: list[int], request: Request, decode: Callable[[list[int]], str], send: Callable[[str], None]
    ) -> Answer:
        self.describe(request.model)
        model = self._decoder.model
        if not prompt:
            raise ApiError("the prompt is empty")
        if max(request.logit_bias, default=0) >= model.config.get_text_config().vocab_size:
            raise ApiError("logit_bias has a token that the model does not have", "logit_bias")
        max_tokens = request.max_tokens or self._max_new_tokens
        if self._context:
            max_tokens = min(max_tokens, self._context - len(prompt))
        if max_tokens < 1:
            raise ApiError(f"the prompt has {len(prompt)} tokens, and the model's context is {self._context}")
        with model.disable_adapter() if request.model == BASE else nullcontext():
            return self._decoder.answer(prompt, request.model_copy(update={"max_tokens": max_tokens}), decode, send)

    def _decode(self, ids: list[int]) -> str:
        return str(self._local.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def complete(self, request: CompletionRequest, send: SendChunk) -> Json | None:
        """Continues a text, without the chat template."""
        text = request.prompt if isinstance(request.prompt, str) else request.prompt[0]
        prompt = self._local.tokenizer(text).input_ids
        context = prompt[-_TOKENS_OF_CONTEXT:]
        start = len(self._decode(context))
        response = _Response(request, send)
        answer = self._generate(
            prompt,
            request,
            lambda ids: self._decode(context + ids)[start:],
            lambda new: response.stream({"text": new} if new else None),
        )
        return response.finish({"text": "" if request.stream else answer.text}, prompt, answer)

    def _conversation(self, request: ChatRequest) -> Conversation:
        """Reads the messages as a row of training data is read."""
        notices = RowNotices()
        try:
            turns = read_turns(request.messages, "the request", "messages", notices)
            tools = read_tools(request.tools if request.tool_choice == "auto" else [], "the request", "tools")
        except JobError as error:
            raise ApiError(str(error), "messages") from None
        if notices.unused_keys:
            raise ApiError(f"tunelet serve does not support {min(notices.unused_keys)} in a message", "messages")
        for tool in tools:
            if not isinstance(tool["function"], dict) or not tool["function"].get("name"):
                raise ApiError("each tool must be a function with a name", "tools")
            if tool["function"].get("strict"):
                raise ApiError("tunelet serve does not support strict, as it cannot enforce a schema", "tools")
        system_prompt = default_system_prompt(self._local.spec.data)
        if system_prompt and turns[0].role not in ("system", "developer"):
            turns.insert(0, Turn("system", system_prompt))
        return Conversation(turns, "the request", tools=tools, template_arguments=request.chat_template_kwargs)

    def _chat_prompt(self, conversation: Conversation) -> list[int]:
        try:
            answers = self._local.encoder.answers(conversation)
            turns = [answers.normalized(turn) for turn in conversation.turns]
            text = answers.render(turns, conversation.tools, prompt=True)
            omitted = list(answers.render.omitted_content(turns, conversation.tools))
        except RenderError as error:
            raise ApiError(f"the chat template refuses this request: {error}", "messages") from None
        if omitted:
            raise ApiError(f"the chat template does not show {' and '.join(omitted)} to the model", "messages")
        for name in conversation.template_arguments:
            if not answers.render.mentions(name):
                raise ApiError(f"the chat template has no variable {name}", "chat_template_kwargs")
        return list(self._local.tokenizer(text, add_special_tokens=False).input_ids)

    def chat(self, request: ChatRequest, send: SendChunk) -> Json | None:
        """Answers a conversation."""
        if self._local.spec.data.is_plain_text:
            raise ApiError("this model was tuned on plain text; use /v1/completions")
        conversation = self._conversation(request)
        prompt = self._chat_prompt(conversation)
        encoder = self._local.encoder
        stop = request.stop_texts
        if encoder.stop_token is None and encoder.stop_text:
            stop = [*stop, encoder.stop_text]
        max_tokens = request.max_completion_tokens or request.max_tokens
        request = request.model_copy(update={"max_tokens": max_tokens, "stop": stop})
        response = _Response(request, send)
        if conversation.tools:
            return self._chat_with_tools(request, conversation, prompt, response)

        role = {"role": "assistant"}

        def stream(new: str) -> None:
            response.stream({"delta": {**role, "content": new}} if new or role else None)
            role.clear()  # Clients join the texts of all chunks, and would do so with this one too.

        answer = self._generate(prompt, request, self._decode, stream)
        choice = {"delta": {}} if request.stream else {"message": {"role": "assistant", "content": answer.text}}
        return response.finish(choice, prompt, answer)

    def _chat_with_tools(
        self, request: ChatRequest, conversation: Conversation, prompt: list[int], response: _Response
    ) -> Json | None:
        """Only a whole answer can be parsed, so a stream gets it in one chunk."""
        syntax = learn_answer_syntax(self._local.encoder.answers(conversation))
        if syntax.calls is None:
            raise ApiError("the chat template has no tool calls", "tools")
        decode = partial(decode_answer, self._local.tokenizer)
        answer = self._generate(prompt, request, decode, lambda _new: response.stream(None))
        parsed = syntax.parse(answer.text, conversation.tools)
        if parsed.tool_calls and answer.finish_reason == "stop":
            answer = replace(answer, finish_reason="tool_calls")
        message = _message_with_calls(parsed)
        if not request.stream:
            return response.finish({"message": message}, prompt, answer)
        for index, call in enumerate(message.get("tool_calls", [])):
            call["index"] = index
        response.stream({"delta": message})
        return response.finish({"delta": {}}, prompt, answer)
