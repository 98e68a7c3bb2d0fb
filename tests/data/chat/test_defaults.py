"""The exported chat template, which must render a bare request as the original renders the one that was trained."""

from datetime import date

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.kit import tiny
from tests.kit.manifests import spec_of
from tests.kit.tokenizers import with_template
from tunelet_data.chat.defaults import default_system_prompt, save_tokenizer, without_defaults

QUESTION = [{"role": "user", "content": "Open?"}]


def exported(tokenizer, folder, **data):
    save_tokenizer(tokenizer, spec_of(data=data).data, date.today(), folder)
    return AutoTokenizer.from_pretrained(folder)


def prompt(tokenizer, messages, **arguments):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **arguments)


def system(text):
    return [{"role": "system", "content": text}]


@pytest.mark.parametrize("family", ["qwen3", "gptoss", "gemma4", "llama3_1", "glm4moe", "mistral_medium_3_5"])
def test_a_request_gets_the_jobs_system_prompt_and_arguments_unless_it_has_its_own(family, tmp_path):
    original = with_template(family)
    arguments = {"enable_thinking": False, "reasoning_effort": "high"}
    served = exported(original, tmp_path, systemPrompt="Be the shop.", templateArguments=arguments)
    assert prompt(served, QUESTION) == prompt(original, system("Be the shop.") + QUESTION, **arguments)
    own = {"enable_thinking": True, "reasoning_effort": "none"}
    assert prompt(served, system("No.") + QUESTION, **own) == prompt(original, system("No.") + QUESTION, **own)


TEXTS = st.text(st.sampled_from([*"{}%#'\"\\\n\r\t\x00 -nu0é\u2028", "\U0001f6b2"]), min_size=1)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-1e30, 1e30) | TEXTS,
    lambda items: st.lists(items, max_size=2) | st.dictionaries(TEXTS, items, max_size=2),
    max_leaves=4,
)


@settings(max_examples=25, deadline=None)
@given(TEXTS, VALUES)
@example("{{ 7 * 7 }}\" %}{{ raise_exception('x') }}", {"a": {"b": {}}})
def test_the_users_text_stays_text(tmp_path_factory, text, value):
    original = tiny.tokenizer("  {% if true %}\n{{ option | tojson }}{% endif %}" + tiny.TEMPLATE)
    data = {"systemPrompt": text, "templateArguments": {"option": [value]}}
    served = exported(original, tmp_path_factory.mktemp("exported"), **data)
    assert prompt(served, QUESTION) == prompt(original, system(text) + QUESTION, option=[value])


def test_a_job_without_defaults_exports_the_template_as_it_is(tmp_path):
    assert exported(tiny.tokenizer(), tmp_path).chat_template == tiny.TEMPLATE


def test_each_of_a_models_templates_gets_the_defaults_once(tmp_path):
    original = tiny.tokenizer({"default": tiny.TEMPLATE, "tool_use": "tools" + tiny.TEMPLATE})
    once = exported(original, tmp_path / "once", systemPrompt="Be the shop.")
    assert "Be the shop." in prompt(once, QUESTION, chat_template="tool_use")
    assert exported(once, tmp_path / "twice", systemPrompt="Be the shop.").chat_template == once.chat_template
    assert original.chat_template["default"] == tiny.TEMPLATE
    data = spec_of(data={"systemPrompt": "Be the shop."}).data
    assert without_defaults(once, data, date.today()).chat_template == original.chat_template


@pytest.mark.parametrize(
    ("of_job", "of_sources", "expected"),
    [(None, ["A", "A"], "A"), ("J", [None, "A"], "J"), ("J", [None, ""], ""), (None, ["A", "B"], "")],
)
def test_the_default_system_prompt_of_a_mix(of_job, of_sources, expected):
    sources = [{"uri": f"/data/{index}.jsonl", "systemPrompt": text} for index, text in enumerate(of_sources)]
    data = spec_of(data={"train": [], "sources": sources, "systemPrompt": of_job}).data
    assert default_system_prompt(data) == expected


def test_documents_are_a_default_although_transformers_always_passes_them(tmp_path):
    original = tiny.tokenizer("{% for document in documents or [] %}{{ document.text }}{% endfor %}" + tiny.TEMPLATE)
    served = exported(original, tmp_path, templateArguments={"documents": [{"text": "Dry."}]})
    assert prompt(served, QUESTION).startswith("Dry.<s>")
    assert prompt(served, QUESTION, documents=[{"text": "Wet."}]).startswith("Wet.<s>")
