"""`tunelet generate`: prompts a result as it was trained."""

import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file

from tunelet_api.stored import PROJECTION_FILE
from tunelet_cli.manifest import UserError
from tunelet_cli.results.fetch import Result
from tunelet_cli.results.loading import LocalResult, open_result
from tunelet_cli.terminal import printable
from tunelet_data.chat.defaults import default_system_prompt
from tunelet_data.chat.rendering import RenderError
from tunelet_data.chat.tokenizer import position_limit
from tunelet_data.formats.turns import Turn
from tunelet_model.graph_prefix import PrefixModel


@dataclass(frozen=True)
class Options:
    """The flags of `tunelet generate`."""

    system: str | None
    max_new_tokens: int
    temperature: float
    raw: bool
    compare: bool
    vector: str | None
    owns_process: bool = False
    """Whether nothing else runs in this process, so that libraries which the model does not need may be hidden."""


def _parse_vector(text: str | None, width: int) -> torch.Tensor:
    """Returns `--vector` as a graph embedding of shape [width]."""
    try:
        return torch.tensor(json.loads(text or "null"), dtype=torch.float32).view(width)
    except (RuntimeError, TypeError, ValueError):
        raise UserError(f"this job has a graphPrefix, so --vector must be a JSON list of {width} numbers") from None


def _generation_settings(tokenizer: Any, eos_tokens: list[int], temperature: float) -> dict[str, Any]:
    """Returns the arguments for `model.generate`: greedy or sampled decoding that stops on any EOS token."""
    settings = {
        "eos_token_id": eos_tokens or None,
        "do_sample": temperature > 0,
        "repetition_penalty": 1.0,
        "pad_token_id": tokenizer.pad_token_id or tokenizer.eos_token_id,
    }
    if temperature:
        settings["temperature"] = temperature
    return settings


class _Generator:
    """Answers prompts with a result."""

    def __init__(self, local: LocalResult, options: Options) -> None:
        spec = local.spec
        tokenizer = local.tokenizer
        encoder = local.encoder
        self._tokenizer = tokenizer
        self._render = encoder.render
        self._options = options
        self._is_raw = options.raw or spec.data.is_plain_text
        self._system = default_system_prompt(spec.data) if options.system is None else options.system

        # The flags are validated before the base model is downloaded.
        projection = load_file(local.folder / PROJECTION_FILE) if spec.graph_prefix else None
        if options.vector and not projection:
            raise UserError("--vector is for a job with graphPrefix")
        if options.compare and not local.can_disable_adapter:
            raise UserError("--compare needs an adapter that can be turned off: no whole model, and no lora.bias")
        self._vector = _parse_vector(options.vector, projection["weight"].shape[1]) if projection else None

        self._model, base = local.load_model(options.owns_process)
        self._max_positions = position_limit(base)
        self._prefix_model = PrefixModel(self._model, tokenizer, projection) if projection else None

        self._settings = _generation_settings(tokenizer, local.eos_tokens(self._model), options.temperature)
        self._stop_text = ""
        if encoder.stop_token is None and encoder.stop_text and not self._is_raw:
            self._stop_text = encoder.stop_text
            self._settings |= {"stop_strings": encoder.stop_text, "tokenizer": tokenizer}

    def _tokenize(self, prompt: str) -> Any:
        """Returns the prompt's token ids, [1, tokens], with the chat template applied unless the prompt is raw."""
        if self._is_raw:
            return self._tokenizer(prompt, return_tensors="pt")["input_ids"]
        turns = [Turn("user", prompt)]
        if self._system:
            turns.insert(0, Turn("system", self._system))
        try:
            text = self._render(turns, prompt=True)
        except RenderError as error:
            raise UserError(f"the chat template refuses this prompt: {error}") from None
        return self._tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]

    @torch.no_grad()
    def answer(self, prompt: str, use_adapter: bool = True) -> str:
        """Returns the model's answer, with control characters escaped."""
        input_ids = self._tokenize(prompt).to(self._model.device)
        prompt_length = input_ids.shape[1]
        max_new_tokens = self._options.max_new_tokens
        if self._max_positions:
            max_new_tokens = min(max_new_tokens, self._max_positions - prompt_length - 1)
        if max_new_tokens < 1 or prompt_length == 0:
            raise UserError("the prompt is empty, or longer than the model has positions for")

        with nullcontext() if use_adapter else self._model.disable_adapter():
            if use_adapter and self._prefix_model and self._vector is not None:
                embeddings = self._prefix_model.embed(self._vector, input_ids)  # [1, tokens + 1, hidden]
                inputs = {"inputs_embeds": embeddings}
                mask_shape = embeddings.shape[:2]
                answer_start = 0  # Given embeddings, `generate` returns only the new tokens.
            else:
                inputs = {"input_ids": input_ids}
                mask_shape = input_ids.shape
                answer_start = prompt_length
            mask = torch.ones(mask_shape, dtype=torch.long, device=input_ids.device)
            tokens = self._model.generate(
                **inputs, attention_mask=mask, max_new_tokens=max_new_tokens, **self._settings
            )
        text = self._tokenizer.decode(tokens[0, answer_start:], skip_special_tokens=True)
        return printable(text.removesuffix(self._stop_text))


def _prompts_from_stdin() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")


def generate(result: Result, prompts: list[str], model: str | None, options: Options) -> None:
    """Prints the result's answer to each prompt or, given none, to each line of the standard input."""
    with open_result(result, model) as local:
        generator = _Generator(local, options)
        for prompt in prompts or _prompts_from_stdin():
            if options.compare:
                print(f"before: {generator.answer(prompt, use_adapter=False)}\nafter:  ", end="")
            print(generator.answer(prompt), flush=True)
