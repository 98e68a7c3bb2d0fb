"""Each family and each kind of tokenizer answers in llama.cpp as in transformers. `make test-families` has them all."""

import os
from datetime import date
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer, Gemma3Config, Gemma3ForConditionalGeneration

from tests.kit import llama_cpp, tiny, vocabularies
from tests.kit.llama_cpp import CONVERSATION
from tests.kit.manifests import spec_of
from tests.kit.tokenizers import from_hub, with_template
from tunelet_data.chat.defaults import save_tokenizer
from tunelet_data.chat.templates import TEMPLATES
from tunelet_sidecar.export.gguf.writer import write_gguf

pytestmark = pytest.mark.slow
everything = pytest.mark.skipif(os.environ.get("TUNELET_FAMILIES") != "all", reason="make test-families runs it")

LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 12}
GEMMA_3 = GEMMA | {"num_hidden_layers": 7}
GEMMA_3["rope_parameters"] = {
    "full_attention": LINEAR,
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}

smollm = partial(from_hub, "HuggingFaceTB/SmolLM2-135M-Instruct")
granite = partial(from_hub, "ibm-granite/granite-3.1-1b-a400m-instruct")

CASES = {
    "llama-3": ("llama", {"rope_parameters": LLAMA_3_ROPE, "head_dim": 16}, vocabularies.llama_3),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR}, smollm),
    "llama-tiny": ("llama", {}, tiny.tokenizer),
    "llama-without-bos": ("llama", {}, partial(vocabularies.mistral, TEMPLATES["zephyr"])),
    "llama-legacy": ("llama", {}, partial(vocabularies.mistral, TEMPLATES["zephyr"], legacy=True)),
    "mistral": ("mistral", {"sliding_window": None}, vocabularies.mistral),
    "mistral-tekken": ("mistral", {"head_dim": 16}, vocabularies.tekken),
    "ministral": ("ministral", {"head_dim": 8}, vocabularies.mistral),
    "qwen2": (
        "qwen2",
        {"rope_parameters": YARN, "max_position_embeddings": 512},
        partial(vocabularies.qwen, "qwen2_5"),
    ),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}, vocabularies.qwen),
    "gemma": ("gemma", {"head_dim": 16}, partial(vocabularies.gemma, "gemma")),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0}, partial(vocabularies.gemma, "gemma")),
    "gemma3": ("gemma3_text", GEMMA_3, vocabularies.gemma),
    "gemma3-multimodal": ("gemma3", GEMMA_3, vocabularies.gemma),
    "granite": ("granite", GRANITE, granite),
}
QUICK = ("llama-3", "qwen3", "gemma3-multimodal")
IN_OLLAMA = ("llama-3", "llama-without-bos", "qwen3", "gemma2", "gemma3")


def build(family, settings):
    if family != "gemma3":
        return tiny.model(family, **settings)
    text = tiny.model("gemma3_text", **settings).config
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=text, vision_config=vision, image_token_index=10**6, initializer_range=0.2)
    return Gemma3ForConditionalGeneration(config).eval()


def converted(case, folder):
    """Writes a random model as GGUF into `folder / "gguf"`. Returns the model, and its tokenizer as a user loads it."""
    family, settings, make_tokenizer = CASES[case]
    tokenizer = make_tokenizer()
    model = build(family, settings | {"vocab_size": len(tokenizer) + 3})
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Norms and biases start as constants, which would hide a mix-up.
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_gguf(folder, folder, spec_of(method="full"), date.today(), "f16", folder / "gguf")
    return model, AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("case", [pytest.param(case, marks=() if case in QUICK else everything) for case in CASES])
def test_llama_cpp_makes_the_same_prompt_and_the_same_answer(case, tmp_path):
    model, tokenizer = converted(case, tmp_path)
    with llama_cpp.llama_server(tmp_path / "gguf/model.gguf", tmp_path) as request:
        llama_cpp.assert_same_answer(request, model, tokenizer, CONVERSATION)


def test_llama_cpp_does_not_override_the_jobs_template_arguments(tmp_path):
    spec = spec_of(method="full", data={"templateArguments": {"enable_thinking": False}})
    tokenizer = with_template("qwen3")
    tiny.model(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    save_tokenizer(tokenizer, spec.data, date.today(), tmp_path)
    write_gguf(tmp_path, tmp_path, spec, date.today(), "f16", tmp_path / "gguf")
    with llama_cpp.llama_server(tmp_path / "gguf/model.gguf", tmp_path) as request:
        prompt = request("/apply-template", {"messages": CONVERSATION})["prompt"]
    options = {"add_generation_prompt": True, "tokenize": False}
    assert prompt == tokenizer.apply_chat_template(CONVERSATION, enable_thinking=False, **options)
    assert prompt != tokenizer.apply_chat_template(CONVERSATION, **options)


@everything
@pytest.mark.parametrize("case", IN_OLLAMA)
def test_ollama_makes_as_long_a_prompt_and_the_same_answer(case, tmp_path):
    model, tokenizer = converted(case, tmp_path)
    if case == "gemma3":  # Ollama's own engine, which runs this family, looks one token further back.
        model.config.sliding_window += 1
    prompt = llama_cpp.prompt_ids(tokenizer, CONVERSATION)
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(-1).topk(3)
    body = {"model": "tuned", "messages": CONVERSATION, "stream": False, "logprobs": True, "top_logprobs": 3}
    with llama_cpp.ollama(tmp_path / "gguf/Modelfile", tmp_path) as request:
        answer = request("/api/chat", body | {"options": {"temperature": 0, "num_predict": 4, "num_thread": 1}})
    assert answer["prompt_eval_count"] == len(prompt)
    top = answer["logprobs"][0]["top_logprobs"]
    assert top[0]["token"].strip() == tokenizer.decode(expected.indices[0]).strip()
    assert [candidate["logprob"] for candidate in top] == pytest.approx(expected.values.tolist(), abs=0.02)
