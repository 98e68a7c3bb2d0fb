"""Whole jobs with `model.ropeScaling`, compared with plain transformers that is given the same parameters."""

import json
import shlex
import shutil

import gguf
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, Gemma3ForConditionalGeneration

from tests.kit import families, gang, llama_cpp, reference, results, tiny
from tests.kit.gang import TRAINING
from tunelet import Client
from tunelet_api.reasons import JobError
from tunelet_api.spec import RopeScaling
from tunelet_cli.results.fetch import find
from tunelet_cli.results.loading import open_result
from tunelet_cli.serve.completions import Completions
from tunelet_sidecar.export.verify import verify

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

YARN = {"rope_type": "yarn", "factor": 4}
PARAMETERS = YARN | {"rope_theta": 10000.0, "original_max_position_embeddings": 64}
TOKENS = torch.arange(10, 210)[None]


@pytest.fixture(scope="module")
def short_model(saved):
    """A model whose context is shorter than most rows."""
    return saved("llama", max_position_embeddings=64)


@pytest.fixture(scope="module")
def job(short_model, tiny_data, tmp_path_factory):
    """The output of a LoRA job, its report, and what plain peft makes of the same job: its steps and its model."""
    folder = tmp_path_factory.mktemp("job")
    plain = reference.adapted(reference.base(short_model, rope_parameters=dict(PARAMETERS)), folder / "start")
    sections = {
        "model": {"ropeScaling": YARN},
        "lora": {"initFrom": str(folder / "start")},
        "output": {"merged": True, "gguf": {}},
    }
    report = gang.run(folder, short_model, tiny_data, **sections)
    return folder / "out", report, reference.fit(plain, tiny.conversations(), TRAINING), plain


@torch.no_grad()
def assert_same_logits(model, expected):
    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits, atol=2e-3, rtol=0)


def model_of_card(folder, monkeypatch):
    monkeypatch.chdir(folder)
    variables = {}
    exec(results.card_code(folder).partition("tokenizer =")[0], variables)
    return variables["model"]


def serve_option(folder, name):
    command = shlex.split((folder / "README.md").read_text().split("```sh")[1].split("```")[0])
    return json.loads(command[command.index(name) + 1])


def test_an_adapter_learns_as_in_peft(job):
    output, report, steps, plain = job
    results.assert_same_steps(results.metrics(output / "final"), steps)
    results.assert_same_adapter(results.tensors(output / "final"), reference.adapter_of(plain))
    assert [notice for notice in report.notices if "context" in notice] == []


def test_an_adapters_card_gives_the_scaling_to_transformers_and_to_vllm(job, monkeypatch):
    output, _, _, plain = job
    assert_same_logits(model_of_card(output / "final", monkeypatch), plain)
    overrides = serve_option(output / "final", "--hf-overrides")
    assert overrides == {"rope_parameters": PARAMETERS, "max_position_embeddings": 256}
    assert serve_option(output / "final", "--max-model-len") == 256


def test_the_merged_model_and_gguf_have_the_scaling(job, tmp_path):
    output, _, _, plain = job
    assert_same_logits(AutoModelForCausalLM.from_pretrained(output / "merged"), plain)
    assert gguf.GGUFReader(output / "gguf/model.gguf").fields["llama.context_length"].contents() == 256
    with llama_cpp.llama_server(output / "gguf/model.gguf", tmp_path) as request:
        llama_cpp.assert_same_answer(request, plain, tiny.tokenizer(), tiny.conversations()[0][:1])


@pytest.mark.parametrize("merged", [False, True])
def test_the_commands_load_the_result_with_its_scaling(job, merged):
    output, _, _, plain = job
    with open_result(find(str(output), Client(), merged, None, None), None) as local:
        assert_same_logits(local.load_model()[0], plain)
        with plain.disable_adapter():
            assert_same_logits(local.load_base(), plain)
        assert Completions(local, 8, owns_process=False)._context == 256


def test_an_export_that_has_lost_the_scaling_is_refused(job, short_model, tmp_path):
    export = shutil.copytree(job[0] / "merged", tmp_path / "export")
    shutil.copyfile(short_model / "config.json", export / "config.json")
    with pytest.raises(JobError, match=r"is not what model\.ropeScaling gives"):
        verify(export, short_model, rope_scaling=RopeScaling(**YARN))


def test_a_job_that_starts_from_the_adapter_must_keep_a_scaling(job, short_model, tiny_data, tmp_path):
    def stage(name, **model):
        return gang.staged(tmp_path / name, short_model, tiny_data, model=model, lora={"initFrom": str(job[0])})

    with pytest.raises(JobError, match=r'trained with model\.ropeScaling: \{"rope_type": "yarn", "factor": 4\.0\}'):
        stage("none")
    assert stage("same", ropeScaling=YARN).report().notices == []
    assert stage("longer", ropeScaling=YARN | {"factor": 8}).report().notices == [
        "lora.initFrom was trained with another model.ropeScaling: yarn, factor 4"
    ]


def test_a_scaling_that_gguf_lacks_is_refused_before_training(short_model, tiny_data, tmp_path):
    model = {"ropeScaling": {"rope_type": "dynamic", "factor": 4}}
    with pytest.raises(JobError, match="its rope_type is dynamic"):
        gang.staged(tmp_path, short_model, tiny_data, model=model, output={"gguf": {}})


def test_full_fine_tuning_under_fsdp_learns_and_exports_as_transformers_does(short_model, tiny_data, tmp_path):
    sections = {"model": {"ropeScaling": YARN}, "method": "full", "parallel": gang.layout("fsdp", 2)}
    final = gang.train(tmp_path, short_model, tiny_data, **sections) / "final"
    plain = reference.base(short_model, rope_parameters=dict(PARAMETERS))
    results.assert_same_steps(results.metrics(final), reference.fit(plain, tiny.conversations(), TRAINING))
    assert_same_logits(AutoModelForCausalLM.from_pretrained(final), plain)


def test_the_card_scales_a_multimodal_models_text_config(tiny_data, tmp_path, monkeypatch):
    base = families.build("gemma3-4b", tmp_path / "base")
    sections = {"model": {"ropeScaling": YARN}, "training": TRAINING | {"maxSteps": 1}}
    final = gang.train(tmp_path, base, tiny_data, **sections) / "final"
    config = Gemma3ForConditionalGeneration.config_class.from_pretrained(base)
    config.text_config.rope_parameters["full_attention"] |= YARN
    plain = Gemma3ForConditionalGeneration.from_pretrained(base, config=config, dtype=torch.float32)
    assert_same_logits(model_of_card(final, monkeypatch), PeftModel.from_pretrained(plain, final))
