"""Finds a tokenizer's added tokens, such as `<|im_end|>` and `</think>`, in rendered text."""

import re
from collections.abc import Iterable

_CLOSING_TAG = re.compile(r"</[\w:]*(?:think|thought|reason)\w*>\s*$")
# More than a generation prompt takes.
_END_OF_PROMPT = 200


class AddedTokens:
    """A set of added tokens. `pattern` matches any of them."""

    def __init__(self, texts: Iterable[str]) -> None:
        longest_first = sorted(filter(str.strip, texts), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def last(self, text: str) -> str:
        """Returns the last of the tokens in `text`, or nothing."""
        return "".join(self.pattern.findall(text)[-1:])

    def closes_block(self, prompt: str) -> bool:
        """Whether a prompt ends in a closed reasoning block: in `</think>`, or `<|channel>thought <channel|>`."""
        end = prompt[-_END_OF_PROMPT:].rstrip()
        if _CLOSING_TAG.search(end):
            return True
        tokens = self.pattern.findall(end)
        if len(tokens) < 2 or not end.endswith(tokens[-1]):
            return False
        opening, closing = tokens[-2:]
        is_pair = opening != closing and _letters(opening) == _letters(closing)
        return is_pair and bool(re.search("think|thought|reason", end[end.rindex(opening) :], re.IGNORECASE))


def _letters(token: str) -> str:
    return re.sub(r"\W", "", token)
