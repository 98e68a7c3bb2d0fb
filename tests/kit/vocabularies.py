"""The real vocabularies of Llama 3, Qwen and Mistral, from their makers' Python packages, as transformers' tokenizers.

Their copies on the Hub need a login. Gemma's is in no such package, so its tokenizer gets Mistral's vocabulary.
"""

import base64
import json
import zipfile

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode, import_protobuf

from tests.kit import installs
from tests.kit.tokenizers import TRL_TEMPLATES

_MISTRAL = "mistral-common==1.13.1"
_MISTRAL_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'assistant' %}"
    "{{ ' ' + message.content + eos_token }}{% else %}{{ '[INST] ' + message.content + '[/INST]' }}{% endif %}"
    "{% endfor %}"
)
_LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _read(requirement, name):
    with zipfile.ZipFile(installs.wheel(requirement)) as archive:
        return archive.read(name)


def template(name):
    """Returns TRL's copy of a family's chat template."""
    return (TRL_TEMPLATES / f"{name}.jinja").read_text()


def _merges(vocabulary, tokens):
    """Returns every way to make each of `tokens` from two others, in their order."""
    merges = []
    for token in tokens:
        pairs = [(token[:cut], token[cut:]) for cut in range(1, len(token))]
        pairs = [(left, right) for left, right in pairs if left in vocabulary and right in vocabulary]
        merges += sorted(pairs, key=lambda pair: (vocabulary[pair[0]], vocabulary[pair[1]]))
    return merges


def _from_tiktoken(encoded_tokens):
    characters = bytes_to_unicode()
    tokens = [base64.b64decode(token).decode("latin-1").translate(characters) for token in encoded_tokens]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return vocabulary, _merges(vocabulary, tokens)


def _byte_level(encoded_tokens, pattern, special_tokens, chat_template):
    """The first two of `special_tokens` are BOS and EOS."""
    backend = Tokenizer(models.BPE(*_from_tiktoken(encoded_tokens), ignore_merges=True))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    bos, eos = special_tokens[:2]
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, backend.token_to_id(bos))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=chat_template)


def llama_3():
    tokens = _read("llama-models==0.3.0", "llama_models/llama3/tokenizer.model").split()[::2]
    names = ["begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id", "eom_id", "python_tag"]
    return _byte_level(tokens, _LLAMA_3_PATTERN, [f"<|{name}|>" for name in names], template("llama3_1"))


def tekken():
    """The tokenizer of Mistral NeMo and later models."""
    stored = json.loads(_read(_MISTRAL, "mistral_common/data/tekken_240718.json"))
    config = stored["config"]
    size = config["default_vocab_size"] - config["default_num_special_tokens"]
    tokens = [token["token_bytes"] for token in stored["vocab"][:size]]
    return _byte_level(tokens, config["pattern"], ["<s>", "</s>", "[INST]", "[/INST]"], _MISTRAL_TEMPLATE)


def qwen(template_name="qwen3"):
    vocabulary, merges = _from_tiktoken(_read("dashscope==2.0.2", "dashscope/resources/qwen.tiktoken").split()[::2])
    tokenizer = Qwen2Tokenizer(vocabulary, merges, chat_template=template(template_name))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


def _sentencepiece():
    model = import_protobuf().ModelProto()
    model.ParseFromString(_read(_MISTRAL, "mistral_common/data/mistral_instruct_tokenizer_240323.model.v3"))
    vocabulary = {piece.piece: index for index, piece in enumerate(model.pieces)}
    by_score = sorted(model.pieces, key=lambda piece: -piece.score)
    return vocabulary, _merges(vocabulary, [piece.piece for piece in by_score if piece.type == piece.NORMAL])


def mistral(chat_template=_MISTRAL_TEMPLATE, **options):
    """Mistral 7B's SentencePiece tokenizer, which is of the same kind as Llama 2's."""
    tokenizer = LlamaTokenizer(*_sentencepiece(), chat_template=chat_template, add_bos_token=True, **options)
    tokenizer.add_special_tokens({"extra_special_tokens": ["[INST]", "[/INST]"]})
    return tokenizer


def gemma(template_name="gemma3"):
    tokenizer = GemmaTokenizer(*_sentencepiece(), chat_template=template(template_name), add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<start_of_turn>", "<end_of_turn>"]})
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n\n", "\u2581\u2581", "<table>")])
    return tokenizer
