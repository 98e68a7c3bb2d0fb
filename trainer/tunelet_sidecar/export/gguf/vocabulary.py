"""How a tokenizer and its chat template are stated in GGUF, so that llama.cpp makes the same tokens of a prompt."""

import json
import re
from collections.abc import Sequence
from typing import Any

import gguf
from gguf import TokenType

from tunelet_sidecar.export.gguf import unsupported

_SPACE = "\u2581"  # SentencePiece's sign for it.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

_DIGIT = r"\p{N}"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITESPACE
_QWEN_2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITESPACE
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _WHITESPACE
)
# llama.cpp's name for each pre-tokenizer, by the patterns that it splits on, and by BPE's `ignore_merges`.
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((_GPT_2,), False): "gpt-2",
    ((_DIGIT, _GPT_2), False): "smollm",
    ((_LLAMA_3,), True): "llama-bpe",
    ((_LLAMA_3,), False): "dbrx",
    ((_QWEN_2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


def _steps(component: Any, key: str) -> list[Any]:
    """Returns the steps of a normalizer or a pre-tokenizer of tokenizer.json, which may be a nested `Sequence`."""
    if component is None:
        return []
    if component["type"] == "Sequence":
        return [step for part in component[key] for step in _steps(part, key)]
    return [component]


def _unsupported_step(component: str, step: Any) -> Exception:
    return unsupported(f"llama.cpp does not have its tokenizer's {component}, {json.dumps(step)}")


def _pre_tokenizer_name(normalizers: list[Any], steps: list[Any], ignores_merges: bool) -> str:
    """Returns llama.cpp's name for the way in which a byte-level BPE splits text into words."""
    for step in normalizers:
        if step["type"] != "NFC":  # llama.cpp skips it, but nearly all text is in that form already.
            raise _unsupported_step("normalizer", step)
    patterns = []
    for step in steps:
        if step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(_DIGIT)
        elif step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
            patterns.append(step["pattern"].get("Regex"))
        elif step["type"] != "ByteLevel" or step["add_prefix_space"]:
            raise _unsupported_step("pre-tokenizer", step)
        elif step["use_regex"]:
            patterns.append(_GPT_2)
    name = _PRE_TOKENIZERS.get((tuple(patterns), ignores_merges))
    if name is None:
        raise _unsupported_step("pre-tokenizer", {"patterns": patterns, "ignore_merges": ignores_merges})
    return name


def _check_sentencepiece(normalizers: list[Any], steps: list[Any]) -> None:
    """Raises `JobError` if the tokenizer does more before BPE than to mark spaces, and to put one first."""
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    for step in normalizers:
        if step not in (replace, {"type": "Prepend", "prepend": _SPACE}):
            raise _unsupported_step("normalizer", step)
    for step in steps:
        is_metaspace = step["type"] == "Metaspace" and step["replacement"] == _SPACE and not step["split"]
        finds_nothing = step["type"] == "Split" and step["pattern"] == {"String": " "} and replace in normalizers
        if not is_metaspace and not finds_nothing:
            raise _unsupported_step("pre-tokenizer", step)


class Vocabulary:
    """Translates a tokenizer: byte-level BPE, or BPE in the style of SentencePiece."""

    def __init__(self, tokenizer: Any, prompt: str | None) -> None:
        """Raises `JobError` if llama.cpp would make other tokens.

        `prompt` is a conversation that the chat template has rendered, or None for a model of plain text.
        """
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        settings = json.loads(tokenizer.backend_tokenizer.to_str())
        model = settings["model"]
        if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            raise unsupported(f"its tokenizer is {model['type']}, of another kind than Llama's and GPT-2's BPE")
        self._merges: list[list[str]] = model["merges"]

        normalizers = _steps(settings["normalizer"], "normalizers")
        steps = _steps(settings["pre_tokenizer"], "pretokenizers")
        self._pre_tokenizer = None
        if any(step["type"] == "ByteLevel" for step in steps):
            self._pre_tokenizer = _pre_tokenizer_name(normalizers, steps, model["ignore_merges"])
        elif model["byte_fallback"]:
            _check_sentencepiece(normalizers, steps)
        else:
            raise unsupported("its tokenizer is neither byte-level, nor has it byte_fallback")

        # llama.cpp adds BOS to prompts and plain text alike, and then removes the one that the template has written.
        self._adds_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        if prompt is not None:
            self._adds_bos = self._adds_bos and prompt.startswith(tokenizer.bos_token)
        self._adds_spaces, self._leading_space = self._find_spaces("a" if prompt is None else prompt)

    def _find_spaces(self, text: str) -> tuple[bool, str]:
        """Returns whether llama.cpp must add a space before each run of text, and what the template must put first.

        SentencePiece's space before the first word is one that llama.cpp adds after every added token as well, or not
        at all. Most of transformers' tokenizers add it only at the very start, which the template can do instead.
        """
        ids = self._tokenizer(text, add_special_tokens=False).input_ids
        markers = {self._added[token].content for token in ids if token in self._added}
        if self._pre_tokenizer:
            tokenized = self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
        else:
            pieces = "".join(self._tokenizer.convert_ids_to_tokens(ids)).replace(_SPACE, " ")
            tokenized = re.sub(
                f"(?:{_BYTE_TOKEN.pattern})+",
                lambda run: bytes.fromhex("".join(_BYTE_TOKEN.findall(run[0]))).decode(),
                pieces,
            )
        if tokenized == text:
            return False, ""
        if not self._pre_tokenizer:
            longest_first = sorted(markers, key=len, reverse=True)
            parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text) if markers else [text]
            if tokenized == "".join(part if part in markers or not part else f" {part}" for part in parts):
                return True, ""
            if tokenized == f" {text}":
                return False, " "
        raise unsupported("its tokenizer adds or strips spaces beside special tokens in a way that llama.cpp does not")

    def as_sent(self, prompt: str) -> str:
        """Returns the text that llama.cpp turns into the tokens of a rendered prompt."""
        if self._adds_bos:
            prompt = prompt.removeprefix(self._tokenizer.bos_token)
        return self._leading_space + prompt

    def _type_of(self, token_id: int, text: str) -> TokenType:
        added = self._added.get(token_id)
        if added and added.special:
            return TokenType.CONTROL
        if self._pre_tokenizer is None and _BYTE_TOKEN.fullmatch(text):
            return TokenType.BYTE
        # Gemma has runs of spaces as added tokens. Only in a normal token does llama.cpp print the sign as a space.
        if added and (self._pre_tokenizer or _SPACE not in text):
            return TokenType.USER_DEFINED
        return TokenType.NORMAL

    def _scores(self, tokens: list[str]) -> list[float]:
        """Returns SentencePiece's scores. llama.cpp makes the token with the highest score first."""
        ranks: dict[str, int] = {}
        for left, right in self._merges:
            ranks.setdefault(left + right, len(ranks))
        return [-float(ranks.get(token, len(ranks))) for token in tokens]

    def _add_tokens(self, writer: gguf.GGUFWriter, size: int) -> None:
        texts = {token_id: text for text, token_id in self._tokenizer.get_vocab().items()}
        tokens = [texts.get(token_id, f"[PAD{token_id}]") for token_id in range(size)]
        types = [
            self._type_of(index, text) if index in texts else TokenType.UNUSED for index, text in enumerate(tokens)
        ]
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if self._pre_tokenizer:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._pre_tokenizer)
            # llama.cpp insists on a merge, so a tokenizer without any gets one that never applies.
            writer.add_token_merges([" ".join(pair) for pair in self._merges] or ["[PAD] [PAD]"])
        else:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            writer.add_token_scores(self._scores(tokens))
            writer.add_add_space_prefix(self._adds_spaces)

    def add_chat_templates(self, writer: gguf.GGUFWriter, unset_variables: Sequence[str]) -> None:
        """Adds the templates, in which `unset_variables` are undefined whatever llama.cpp sets them to."""
        preamble = "".join(f"{{%- set {name} = undefined -%}}" for name in unset_variables)
        if self._leading_space:
            preamble += "{{- ' ' -}}"
        if self._tokenizer.bos_token is None:  # llama.cpp would take some ordinary token for it.
            preamble += "{%- set bos_token = '' -%}"
        templates = self._tokenizer.chat_template
        if not isinstance(templates, dict):
            templates = {"default": templates}
        writer.add_chat_template([{"name": name, "template": preamble + text} for name, text in templates.items()])

    def add_metadata(self, writer: gguf.GGUFWriter, size: int, stop_tokens: Sequence[int]) -> None:
        """Adds the tokenizer, cut or padded to `size` tokens. `stop_tokens` has the trained ones first."""
        self._add_tokens(writer, size)
        tokenizer = self._tokenizer
        writer.add_add_bos_token(self._adds_bos)
        writer.add_add_eos_token(False)
        # The template prints EOS as `eos_token`, so it must stay the tokenizer's. llama.cpp also stops on EOT and EOM.
        others = [token for token in stop_tokens if token != tokenizer.eos_token_id]
        setters = [
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            (writer.add_eos_token_id, tokenizer.eos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False),
        ]
        for add, token in setters:
            if token is not None:
                add(token)
        writer.add_array("tokenizer.ggml.eos_token_ids", list(stop_tokens))  # Ollama's own engine reads this instead.
