"""Writes a job's system prompt and template arguments into its exported chat template, as defaults.

A model that was tuned with a system prompt answers worse without it, and a client of the server does not know of it.
"""

import copy
import json
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any

from tunelet_api.spec import Data
from tunelet_data.chat.rendering import Renderer
from tunelet_data.formats.turns import Turn


def save_tokenizer(tokenizer: Any, data: Data, today: date, folder: Path) -> None:
    """Saves the tokenizer with a template that renders a bare question as the job trained it."""
    preamble = _preamble(tokenizer, data, today)
    exported = _with_templates(tokenizer, lambda template: preamble + template.removeprefix(preamble))
    exported.save_pretrained(folder)


def without_defaults(tokenizer: Any, data: Data, today: date) -> Any:
    """Returns an exported tokenizer with the template as it was before `save_tokenizer`."""
    preamble = _preamble(tokenizer, data, today)
    return _with_templates(tokenizer, lambda template: template.removeprefix(preamble))


def default_system_prompt(data: Data) -> str:
    """Returns the system prompt for a request without one. There is none if a source was trained without."""
    of_job = data.system_prompt or ""
    prompts = {of_job if source.system_prompt is None else source.system_prompt for source in data.sources or ()}
    if len(prompts) == 1:
        return prompts.pop()
    return "" if "" in prompts else of_job


def as_served(data: Data) -> Data:
    """Returns the settings for rows that belong to no source, and so get the system prompt that a server adds."""
    return data.model_copy(update={"system_prompt": default_system_prompt(data)})


def _with_templates(tokenizer: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of the tokenizer, with `change` applied to its template or to each of its named templates."""
    templates = tokenizer.chat_template
    changed = copy.copy(tokenizer)
    if isinstance(templates, dict):
        changed.chat_template = {name: change(template) for name, template in templates.items()}
    else:
        changed.chat_template = change(templates)
    return changed


def _preamble(tokenizer: Any, data: Data, today: date) -> str:
    """Returns Jinja statements that print nothing. Chat templates are rendered with `trim_blocks`."""
    render = Renderer(tokenizer, today, data.template_arguments)
    lines = [
        f"{{%- if {_is_unset(name)} %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}\n"
        for name, value in (data.template_arguments or {}).items()
        if name.isidentifier() and render.mentions(name)
    ]
    system_prompt = default_system_prompt(data)
    if system_prompt:
        system = _literal(render.message(Turn("system", system_prompt)))
        condition = "messages and messages[0]['role'] not in ['system', 'developer']"
        lines.append(f"{{%- if {condition} %}}{{%- set messages = [{system}] + messages %}}{{%- endif %}}\n")
    return "".join(lines)


def _is_unset(name: str) -> str:
    """Returns the Jinja test that a request lacks this argument. transformers always passes `documents`, as none."""
    return f"{name} is not defined or {name} is none" if name == "documents" else f"{name} is not defined"


def _literal(value: Any) -> str:
    """Returns a JSON value as a Jinja literal. A string's text stays text, whatever braces it has."""
    if value is None:
        return "none"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
