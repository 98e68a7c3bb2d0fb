"""Real tokenizers, and the chat templates of real models."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.kit import tiny
from tunelet_data.chat.tokenizer import load_tokenizer

TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")

# What these models' own tokenizers have as added tokens.
_SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s]+>|<\w+\|>|<\w+_of_(?:turn|utterance)>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response|assistant|arg_key|arg_value)>"
)


@cache
def hub_folder(name):
    """Downloads a model's tokenizer and config from the Hugging Face Hub, and returns their folder."""
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt"], ignore_patterns=["*/*"]))


def from_hub(name, template="auto"):
    """Returns a published tokenizer with `template` as its `data.chatTemplate`."""
    return load_tokenizer(hub_folder(name), name, template)


def with_template(family):
    """Returns the tiny tokenizer with TRL's copy of a family's chat template, and with that family's special tokens."""
    stock_template = (TRL_TEMPLATES / f"{family.removesuffix('_training')}.jinja").read_text()
    return with_tokens_of((TRL_TEMPLATES / f"{family}.jinja").read_text(), stock_template)


def with_tokens_of(template, stock_template=None):
    """Returns the tiny tokenizer with `template`, and with the markers in it as special tokens."""
    tokenizer = tiny.tokenizer(template)
    special_tokens = set(_SPECIAL_TOKEN.findall(stock_template or template))
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(special_tokens)})
    return tokenizer
