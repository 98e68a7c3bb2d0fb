"""Ollama's Modelfile, with the chat template translated from Jinja to Go's template language.

The translation renders conversations with markers as their messages, and keeps the text between the markers.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tunelet_api.stored import GGUF_MODEL
from tunelet_data.chat.rendering import MARKER, RenderError
from tunelet_data.formats.turns import Turn
from tunelet_pod.process import log

Prompt = Callable[[list[Turn]], str]
"""Returns the prompt for a conversation, or raises `RenderError`."""


def _texts_around(prompt: Prompt, *roles: str) -> list[str] | None:
    """Returns the text before, between and after messages with these roles, unless the template refuses or reorders."""
    try:
        text = prompt([Turn(role, f"{MARKER}{index}") for index, role in enumerate(roles)])
    except RenderError:
        return None
    parts = re.split(f"{MARKER}([0-9])", text)
    return parts[::2] if parts[1::2] == [str(index) for index in range(len(roles))] else None


@dataclass(frozen=True)
class _Layout:
    """The texts that a chat template puts around the messages."""

    start: str
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    end: str


def _layout(prompt: Prompt) -> _Layout | None:
    question = _texts_around(prompt, "user")
    if question is None:
        return None
    start, end = question
    # Where the template has no system prompt, one goes before the first question.
    with_system = _texts_around(prompt, "system", "user") or [start, "\n\n", end]
    dialogue = _texts_around(prompt, "user", "assistant", "user") or [start, end, "\n", end]
    return _Layout(start, with_system[0], with_system[1], dialogue[1], dialogue[2], end)


def _fits_later_turns(layout: _Layout, prompt: Prompt) -> bool:
    """Returns whether the layout gives the template's prompt for a longer conversation too."""
    exchanges = ("user", "assistant", "user", "assistant", "user")
    later = [layout.before_answer, layout.after_answer, layout.before_answer, layout.after_answer, layout.end]
    if _texts_around(prompt, *exchanges) != [layout.start, *later]:
        return False
    if _texts_around(prompt, "system", "user") is None:
        return True
    return _texts_around(prompt, "system", *exchanges) == [layout.before_system, layout.after_system, *later]


def _literal(text: str) -> str:
    """Returns a Go action that prints the text. Nothing in it can end the action, or the Modelfile's string."""
    escaped = []
    for character in text:
        if character == "\n":
            escaped.append("\\n")
        elif " " <= character <= "~" and character not in '"\\':
            escaped.append(character)
        elif ord(character) < 0x10000:
            escaped.append(f"\\u{ord(character):04x}")
        else:
            escaped.append(f"\\U{ord(character):08x}")
    return '{{ "' + "".join(escaped) + '" }}'


def _go_template(layout: _Layout) -> str:
    lines = [
        "{{- if .System }}",
        _literal(layout.before_system) + "{{ .System }}" + _literal(layout.after_system),
        "{{- else }}",
        _literal(layout.start),
        "{{- end }}",
        "{{- $answered := false }}",
        "{{- range .Messages }}",
        '{{- if eq .Role "user" }}',
        "{{- if $answered }}" + _literal(layout.after_answer) + "{{ end }}{{ .Content }}{{ $answered = false }}",
        '{{- else if eq .Role "assistant" }}',
        _literal(layout.before_answer) + "{{ .Content }}{{ $answered = true }}",
        "{{- end }}",
        "{{- end }}",
        "{{- if not $answered }}" + _literal(layout.end) + "{{ end }}",
    ]
    return "\n".join(line if line.startswith("{{-") else "{{-" + line.removeprefix("{{") for line in lines)


def modelfile(prompt: Prompt | None, stop_text: str) -> str:
    """Returns the Modelfile. `prompt` is None for a model of plain text; `stop_text` is empty if a token stops it."""
    warnings = []
    layout = _layout(prompt) if prompt else None
    if prompt and layout is None:
        warnings.append("The chat template cannot be translated for Ollama, so requests must hold the whole prompt")
    if prompt and layout and not _fits_later_turns(layout, prompt):
        warnings.append("After a conversation's first answer, Ollama's prompt differs from the chat template's")
    template = _go_template(layout) if layout else "{{ .Prompt }}"

    # Ollama's default penalty for repeated tokens would change even the greedy answer.
    lines = [f"FROM ./{GGUF_MODEL}", f'TEMPLATE """{template}"""', "PARAMETER repeat_penalty 1"]
    if '"' in stop_text or not stop_text.replace("\n", "").isprintable():  # A Modelfile has no escapes.
        warnings.append("A Modelfile cannot hold the text that ends an answer, so requests to Ollama must give `stop`")
    elif stop_text:
        lines.append(f'PARAMETER stop "{stop_text}"')
    for warning in warnings:
        log.warning("%s", warning)
    return "\n".join([*(f"# {warning}." for warning in warnings), *lines, ""])
