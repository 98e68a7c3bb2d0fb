"""Writes a job's system prompt and template arguments into its exported chat template, as defaults.

A model that was tuned with a system prompt answers worse without it, and a client of the server does not know of it.
"""

import copy
import json
from datetime import date
from pathlib import Path
from typing import Any

from tunelet_api.spec import Data
from tunelet_data.chat.rendering import Renderer
from tunelet_data.formats.turns import Turn


def save_tokenizer(tokenizer: Any, data: Data, today: date, folder: Path) -> None:
    """Saves the tokenizer with a template that renders a bare question as the job trained it."""
    templates = tokenizer.chat_template
    preamble = _preamble(tokenizer, data, today)
    exported = copy.copy(tokenizer)
    if isinstance(templates, dict):
        exported.chat_template = {name: _with_preamble(preamble, template) for name, template in templates.items()}
    else:
        exported.chat_template = _with_preamble(preamble, templates)
    exported.save_pretrained(folder)


def default_system_prompt(data: Data) -> str:
    """Returns the system prompt for a request without one. There is none if a source was trained without."""
    of_job = data.system_prompt or ""
    prompts = {of_job if source.system_prompt is None else source.system_prompt for source in data.sources or ()}
    if len(prompts) == 1:
        return prompts.pop()
    return "" if "" in prompts else of_job


def _with_preamble(preamble: str, template: str) -> str:
    return template if template.startswith(preamble) else preamble + template


def _preamble(tokenizer: Any, data: Data, today: date) -> str:
    """Returns Jinja statements that print nothing. Chat templates are rendered with `trim_blocks`."""
    render = Renderer(tokenizer, today, data.template_arguments)
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}\n"
        for name, value in (data.template_arguments or {}).items()
        if name.isidentifier() and render.mentions(name)
    ]
    system_prompt = default_system_prompt(data)
    if system_prompt:
        system = _literal(render.message(Turn("system", system_prompt)))
        condition = "messages and messages[0]['role'] not in ['system', 'developer']"
        lines.append(f"{{%- if {condition} %}}{{%- set messages = [{system}] + messages %}}{{%- endif %}}\n")
    return "".join(lines)


def _literal(value: Any) -> str:
    """Returns a JSON value as a Jinja literal. A string's text stays text, whatever braces it has."""
    if value is None:
        return "none"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
