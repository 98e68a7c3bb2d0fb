"""`output.gguf` in whole jobs, and in `tunelet convert` and `tunelet pull`."""

import json
import shutil
from datetime import date

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.kit import gang, llama_cpp, results, tiny
from tests.kit.local import tunelet
from tests.kit.manifests import spec_of
from tunelet_api.reasons import JobError
from tunelet_cli.manifest import UserError
from tunelet_cli.results.convert import convert_folder
from tunelet_sidecar.export import shards
from tunelet_sidecar.export.gguf.writer import write_gguf

pytestmark = pytest.mark.slow

SYSTEM_PROMPT = 'Say """ \nFROM ./other {{ .System }} {{ 7 * 7 }} \\n \té 🦙'
QUESTION = [{"role": "user", "content": "north é"}]
SECTIONS = {
    "data": {"systemPrompt": SYSTEM_PROMPT},
    "training": gang.TRAINING | {"learningRate": 0.03},
    "checkpoint": {"export": "final"},
}


@pytest.fixture(scope="module")
def finished(tiny_model, tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return gang.train(folder, tiny_model, tiny_data, output={"gguf": {}}, **SECTIONS)


def assert_answers_as(model, output, folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(output / "final")
    with llama_cpp.llama_server(output / "gguf/model.gguf", folder) as request:
        llama_cpp.assert_same_answer(request, model, tokenizer, QUESTION, **options)


def stored_types(folder):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}


def test_an_adapter_answers_as_in_peft_with_the_jobs_system_prompt(finished, tiny_model, tmp_path):
    results.assert_complete(finished / "gguf")
    assert not (finished / "merged").exists()
    assert "llama-server --model model.gguf" in (finished / "gguf/README.md").read_text()
    model = results.load_strictly(tiny_model, finished / "final")
    assert_answers_as(model, finished, tmp_path)
    with model.disable_adapter(), pytest.raises(AssertionError, match="Obtained"):
        assert_answers_as(model, finished, tmp_path)


def test_the_system_prompt_stays_text_in_ollama(finished, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(finished / "final")
    conversations = [llama_cpp.CONVERSATION, [{"role": "system", "content": "{{ other }}"}, *QUESTION]]
    with llama_cpp.ollama(finished / "gguf/Modelfile", tmp_path) as request:
        for messages in conversations:
            body = {"model": "tuned", "messages": messages, "stream": False, "_debug_render_only": True}
            prompt = request("/api/chat", body)["_debug_info"]["rendered_template"]
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            assert f"<s>{prompt}" == expected
            assert (SYSTEM_PROMPT in prompt) == (messages[0]["role"] == "user")


def test_qlora_answers_as_its_merged_model(tiny_model, tiny_data, tmp_path):
    sections = SECTIONS | {"model": {"quantization": {}}, "output": {"gguf": {}}}
    output = gang.train(tmp_path, tiny_model, tiny_data, **sections)
    convert_folder(str(output / "final"), tmp_path / "merged", merged=True, model=None, endpoint=None)
    assert_answers_as(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), output, tmp_path)


def test_a_full_model_is_converted_from_the_shards_that_have_left_the_disk(
    tiny_model, tiny_data, tmp_path, monkeypatch
):
    pods = gang.work_dirs(tmp_path, tiny_model, tiny_data, SECTIONS | {"method": "full", "output": {"gguf": {}}})
    gang.stage_and_launch(pods)
    monkeypatch.setattr(shards, "SHARD_BYTES", 40_000)
    gang._publish([pods[0].placement])
    output = tmp_path / "out"
    assert len(list(output.glob("final/*.safetensors"))) > 2
    assert_answers_as(AutoModelForCausalLM.from_pretrained(output / "final"), output, tmp_path)


def test_another_quantization_is_converted_once_without_training(finished, tiny_model, tiny_data, tmp_path):
    output = shutil.copytree(finished, tmp_path / "out")
    assert stored_types(output / "gguf") == {"F16", "F32"}
    times = []
    for _attempt in range(2):
        work = gang.staged(tmp_path, tiny_model, tiny_data, output={"gguf": {"quantization": "q8_0"}}, **SECTIONS)
        assert work.is_published()
        times.append((output / "gguf/model.gguf").stat().st_mtime_ns)
    assert times[0] == times[1]
    assert stored_types(output / "gguf") == {"Q8_0", "F32"}
    results.assert_complete(output / "gguf")
    assert (output / "final/manifest.json").read_bytes() == (finished / "final/manifest.json").read_bytes()

    exact = {tensor.name: tensor.data for tensor in gguf.GGUFReader(finished / "gguf/model.gguf").tensors}
    for tensor in gguf.GGUFReader(output / "gguf/model.gguf").tensors:
        error = abs(gguf.dequantize(tensor.data, tensor.tensor_type) - exact[tensor.name]).max()
        assert error <= abs(exact[tensor.name]).max() / 127, tensor.name
    # This model's logits are large, and llama.cpp rounds the activations to 8 bits as well.
    assert_answers_as(results.load_strictly(tiny_model, output / "final"), output, tmp_path, tolerance=0.3)


def test_convert_writes_the_jobs_files_and_pull_fetches_them(finished, tmp_path):
    tunelet("pull", finished, tmp_path / "pulled", "--gguf")
    for index, source in enumerate(("final", "checkpoints/step-00000005")):
        converted = tmp_path / str(index)
        convert_folder(str(finished / source), converted, merged=False, model=None, endpoint=None, gguf="f16")
        results.assert_complete(converted)
        for name in ("model.gguf", "Modelfile"):
            assert (converted / name).read_bytes() == (tmp_path / "pulled" / name).read_bytes()
    with pytest.raises(UserError, match="is GGUF"):
        convert_folder(str(finished / "gguf"), tmp_path / "x", merged=False, model=None, endpoint=None, gguf="q8_0")


def test_a_weight_that_float16_cannot_hold_is_an_error(tmp_path):
    model = tiny.model()
    with torch.no_grad():
        model.lm_head.weight[3, 4] = 1e5
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(JobError, match=r"output\.weight has values that are not finite in float16"):
        write_gguf(tmp_path, tmp_path, spec_of(method="full"), date.today(), "f16", tmp_path / "gguf")


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("family", "settings", "sections", "cause"),
    [
        ("mixtral", {}, {}, "its type is mixtral"),
        ("llama", DYNAMIC_ROPE, {}, "its rope_type is dynamic"),
        ("llama", {"hidden_act": "relu"}, {}, "its activation function is relu"),
        ("gemma2", {"head_dim": 8}, {}, "does not have its query_pre_attn_scalar"),
        ("gemma", {"head_dim": 8}, {"lora": {"modulesToSave": ["lm_head"]}}, "one matrix for embed_tokens and lm_head"),
    ],
)
def test_a_model_that_llama_cpp_lacks_is_refused_before_training(
    family, settings, sections, cause, tiny_data, tmp_path
):
    model = tiny.save_model(tmp_path / "model", family, **settings)
    with pytest.raises(JobError, match=cause):
        gang.staged(tmp_path, model, tiny_data, output={"gguf": {}}, **sections)


@pytest.mark.parametrize(
    ("component", "step", "cause"),
    [
        ("normalizer", {"type": "Lowercase"}, "normalizer.*Lowercase"),
        ("pre_tokenizer", {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}, "pre-tokenizer.*true"),
        ("pre_tokenizer", {"type": "Whitespace"}, "neither byte-level"),
    ],
)
def test_so_is_a_tokenizer(component, step, cause, tiny_model, tiny_data, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {component: step}))
    with pytest.raises(JobError, match=cause):
        gang.staged(tmp_path, file.parent, tiny_data, output={"gguf": {}})
