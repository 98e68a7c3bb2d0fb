"""Release 0.1.0 trained Qwen3.5 as its text-only class. What it stored opens in the published class.

That release's own `tunelet run` made the two outputs, which must never be made again.
Their last checkpoint is left out.
"""

import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, Qwen3_5ForConditionalGeneration

from tests.end_to_end.test_released import RELEASE, run
from tests.kit import gang, published, results, tiny
from tunelet import Client
from tunelet_cli.results.convert import convert_folder
from tunelet_cli.results.fetch import find
from tunelet_cli.results.generate import Options, generate
from tunelet_cli.terminal import printable

pytestmark = pytest.mark.slow
BASE = RELEASE / "qwen3.5"
OLD_ADAPTER = RELEASE / "text-only-lora/out/final"


def load(model_class, folder):
    """Loads an adapter or a whole model with plain peft and transformers."""
    if not (folder / "adapter_config.json").exists():
        return model_class.from_pretrained(folder, dtype=torch.float32)
    return PeftModel.from_pretrained(model_class.from_pretrained(BASE, dtype=torch.float32), folder)


def assert_computes_as_the_release_did(folder, old_folder, atol=1e-4):
    expected = published.logits(load(AutoModelForCausalLM, old_folder))
    assert (expected - published.logits(load(AutoModelForCausalLM, BASE))).abs().max() > 0.05
    actual = published.logits(load(Qwen3_5ForConditionalGeneration, folder))
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


@pytest.mark.parametrize(("method", "layout"), [("lora", "ddp"), ("full", "fsdp")])
def test_a_checkpoint_resumes_and_ends_in_the_published_class(method, layout, tmp_path, monkeypatch):
    job = shutil.copytree(RELEASE, tmp_path / "release") / f"text-only-{method}"
    expected = (job / "out/final").rename(tmp_path / "expected")
    report = run(job, monkeypatch, parallel=gang.layout(layout, 2))
    assert report.resumed_from_step == 2
    results.assert_same_steps(results.metrics(job / "out/final"), results.metrics(expected))
    assert_computes_as_the_release_did(job / "out/final", expected)
    if method == "full":
        assert results.all_tensors(job / "out/final").keys() == results.all_tensors(BASE).keys()


def test_an_adapter_starts_a_new_job(tmp_path):
    lora = {"rank": 2, "rankPattern": {"model.layers.1.mlp.down_proj": 4}, "modulesToSave": ["model.norm"]}
    training = gang.TRAINING | {"maxSteps": 1, "learningRate": 1e-9}
    sections = {"lora": lora | {"initFrom": str(OLD_ADAPTER)}, "training": training}
    out = gang.train(tmp_path, BASE, RELEASE / "data/train.jsonl", **sections)
    assert_computes_as_the_release_did(out / "final", OLD_ADAPTER)


def test_generate_answers_with_an_adapter(capsys):
    options = Options(system=None, max_new_tokens=6, temperature=0, raw=True, compare=True, vector=None)
    generate(find(str(OLD_ADAPTER), Client(), False, None, None), ["red"], str(BASE), options)
    prompt = tiny.tokenizer()("red", return_tensors="pt")
    answers = []
    for folder in (BASE, OLD_ADAPTER):
        tokens = load(AutoModelForCausalLM, folder).generate(**prompt, max_new_tokens=6, eos_token_id=[1, 2])
        answer = tokens[0, prompt["input_ids"].shape[1] :]
        answers.append(printable(tiny.tokenizer().decode(answer, skip_special_tokens=True)))
    assert answers[0] != answers[1]
    assert capsys.readouterr().out == f"before: {answers[0]}\nafter:  {answers[1]}\n"


def test_convert_merges_an_adapter_into_the_published_class(tmp_path):
    convert_folder(str(OLD_ADAPTER), tmp_path / "merged", True, str(BASE), None)
    assert results.all_tensors(tmp_path / "merged").keys() == results.all_tensors(BASE).keys()
    assert_computes_as_the_release_did(tmp_path / "merged", OLD_ADAPTER)


def test_convert_fetches_the_towers_that_a_full_checkpoint_lacks(s3, bucket, minio, tmp_path):
    for file in BASE.iterdir():
        s3.upload_file(str(file), bucket, f"base/{file.name}")
    checkpoint = RELEASE / "text-only-full/out/checkpoints/step-00000002"
    convert_folder(str(checkpoint), tmp_path / "export", False, f"s3://{bucket}/base", minio)
    exported = results.all_tensors(tmp_path / "export")
    base = results.all_tensors(BASE)
    assert exported.keys() == base.keys()
    for name, tensor in base.items():
        assert exported[name].equal(tensor.to(exported[name].dtype)) == ("language_model" not in name), name
