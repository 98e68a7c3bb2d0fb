"""Generates one answer with transformers' `generate`, and passes its text on as it grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunelet_cli.serve.requests import Request

_LOWEST_TEMPERATURE = 1e-5  # Dividing by less could overflow, and gives the greedy answer anyway.
_INCOMPLETE_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    """How many were generated, with the one that stopped it."""
    finish_reason: str


class _Text:
    """The text of an answer so far. It holds back an end that may become another character, or a stop text."""

    def __init__(self, decode: Callable[[list[int]], str], stop_texts: Sequence[str], send: Callable[[str], None]):
        self._decode = decode
        self._stop_texts = stop_texts
        self._send = send
        self.sent = ""
        self.is_stopped = False

    def update(self, ids: list[int], is_last: bool) -> None:
        """Sends what is new and final in the text of `ids`, which may be nothing."""
        text = self._decode(ids)
        if not is_last:
            text = text.rstrip(_INCOMPLETE_CHARACTER)
        stops = [text.index(stop) for stop in self._stop_texts if stop in text]
        self.is_stopped = bool(stops)
        if stops:
            text = text[: min(stops)]
        elif not is_last:
            text = text[: self._start_of_possible_stop(text)]
        new = text[len(self.sent) :]
        self.sent += new
        self._send(new)

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(self.sent), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_texts):
                return start
        return len(text)


def _penalties(request: Request, prompt_length: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a logits processor for `logit_bias` and OpenAI's penalties, which count only the answer's tokens."""

    def process(ids: Tensor, logits: Tensor) -> Tensor:
        """`ids` is [1, tokens], and `logits` [1, vocabulary]."""
        counts = torch.bincount(ids[0, prompt_length:], minlength=logits.shape[1])
        logits = logits - request.frequency_penalty * counts - request.presence_penalty * (counts > 0)
        for token, bias in request.logit_bias.items():
            logits[0, token] += bias
        return logits

    return process


def _sampling(request: Request) -> dict[str, Any]:
    """Returns arguments of `generate` that replace the model's own defaults, so that only the request counts."""
    settings = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    if request.temperature < _LOWEST_TEMPERATURE:
        return settings | {"do_sample": False}
    truncation = {"top_p": request.top_p, "top_k": max(request.top_k, 0), "min_p": 0.0, "typical_p": 1.0}
    return settings | truncation | {"do_sample": True, "temperature": request.temperature}


@dataclass(frozen=True)
class Decoder:
    """Generates with a loaded model."""

    model: Any
    eos_tokens: list[int]

    def answer(
        self,
        prompt: list[int],
        request: Request,
        decode: Callable[[list[int]], str],
        send: Callable[[str], None],
    ) -> Answer:
        """Continues the prompt. `send` gets the new text after every token, and may raise to give up."""
        text = _Text(decode, request.stop_texts, send)

        def is_done(ids: Tensor, _scores: Tensor, **_: Any) -> Tensor:
            generated = ids[0, len(prompt) :].tolist()
            has_ended = generated[-1] in self.eos_tokens
            text.update(generated[:-1] if has_ended else generated, has_ended or len(generated) == request.max_tokens)
            return torch.tensor([text.is_stopped], device=ids.device)

        if request.seed is None:
            torch.seed()
        else:
            torch.manual_seed(request.seed)
        input_ids = torch.tensor([prompt], device=self.model.device)
        ids = self.model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=request.max_tokens,
            eos_token_id=self.eos_tokens or None,
            pad_token_id=self.eos_tokens[0] if self.eos_tokens else None,
            logits_processor=[_penalties(request, len(prompt))],
            stopping_criteria=[is_done],
            **_sampling(request),
        )[0].tolist()
        has_stopped = text.is_stopped or ids[-1] in self.eos_tokens
        return Answer(text.sent, len(ids) - len(prompt), "stop" if has_stopped else "length")
