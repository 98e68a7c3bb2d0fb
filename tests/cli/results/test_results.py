"""`tunelet pull` and `tunelet generate`, on an output that no cluster is needed for."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from tests.kit import gang, results, tiny
from tests.kit.local import tunelet
from tunelet import Client
from tunelet_cli.manifest import UserError
from tunelet_cli.results.fetch import find, pull
from tunelet_cli.results.generate import Options, generate
from tunelet_cli.terminal import printable

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def output(tiny_model, tiny_data, tmp_path_factory):
    sections = {"data": {"systemPrompt": "Be brief."}, "output": {"merged": True}, "checkpoint": {"everySteps": 3}}
    return gang.train(tmp_path_factory.mktemp("job"), tiny_model, tiny_data, **sections)


def locate(source, merged=False, step=None, endpoint=None):
    return find(str(source), Client(), merged, step, endpoint)


def test_a_result_is_pulled_from_a_bucket_by_its_outputs_uri_or_its_own(output, s3, bucket, minio, tmp_path):
    for path in filter(lambda path: path.is_file(), output.rglob("*")):
        s3.upload_file(str(path), bucket, f"run/{path.relative_to(output)}")
    assert tunelet("pull", f"s3://{bucket}/run/", "--endpoint", minio, cwd=tmp_path).stdout == "run\n"
    pull(locate(f"s3://{bucket}/run/merged", endpoint=minio), tmp_path / "merged")
    pull(locate(f"s3://{bucket}/run", step=3, endpoint=minio), tmp_path / "third")
    for folder, original in (("run", "final"), ("merged", "merged"), ("third", "exports/step-00000003")):
        results.assert_complete(tmp_path / folder)
        assert (tmp_path / folder / "manifest.json").read_bytes() == (output / original / "manifest.json").read_bytes()


def test_a_result_that_was_never_made_is_reported_as_missing_with_a_hint(output, s3, bucket, minio, tmp_path):
    s3.upload_file(str(output / "final/manifest.json"), bucket, "run/exports/step-00000003/manifest.json")
    for source, endpoint in ((output, None), (f"s3://{bucket}/run", minio)):
        with pytest.raises(UserError, match="the steps beside it are: 3"):
            pull(locate(source, step=2, endpoint=endpoint), tmp_path / "pulled")
    with pytest.raises(UserError, match="convert --merged"):
        pull(locate(f"s3://{bucket}/run", merged=True, endpoint=minio), tmp_path / "pulled")


def test_a_file_that_has_changed_is_named_and_nothing_is_left(output, tmp_path):
    weights = shutil.copytree(output / "final", tmp_path / "final") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(UserError, match=r"adapter_model\.safetensors is missing or does not match"):
        pull(locate(tmp_path / "final"), tmp_path / "pulled")
    assert [path.name for path in tmp_path.iterdir()] == ["final"]


def test_a_folder_manifest_cannot_name_a_file_outside_the_folder(output, tmp_path):
    manifest = shutil.copytree(output / "final", tmp_path / "final") / "manifest.json"
    content = json.loads(manifest.read_text())
    content["files"]["../final/README.md"] = content["files"]["README.md"]
    manifest.write_text(json.dumps(content))
    with pytest.raises(UserError, match="no readable manifest"):
        pull(locate(tmp_path / "final"), tmp_path / "pulled")


def plain_answer(model, text, system="Be brief."):
    messages = [{"role": "user", "content": text}]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    prompt = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        tokens = model.generate(**prompt, max_new_tokens=6, do_sample=False, eos_token_id=[1, 2])
    return tiny.tokenizer().decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_generate_answers_as_plain_peft_does_with_the_jobs_system_prompt(output, tiny_model, capsys):
    model = results.load_strictly(tiny_model, output / "final")
    after = [printable(plain_answer(model, text)) for text in ("red", "north é")]
    with model.disable_adapter():
        before = printable(plain_answer(model, "red"))
    assert tunelet("generate", output, "--max-new-tokens=6", input="red\r\n\nnorth é").stdout == "\n".join([*after, ""])
    options = Options(system=None, max_new_tokens=6, temperature=0, raw=False, compare=False, vector=None)
    generate(locate(output, merged=True), ["red"], None, options)
    assert capsys.readouterr().out == f"{after[0]}\n"
    generate(locate(output), ["red"], None, replace(options, compare=True))
    assert capsys.readouterr().out == f"before: {before}\nafter:  {after[0]}\n"


def test_an_empty_system_prompt_turns_off_the_default_of_the_exported_template(output, tiny_model, capsys):
    model = results.load_strictly(tiny_model, output / "final")
    expected = plain_answer(model, "red", system=None)
    assert expected != plain_answer(model, "red")
    options = Options(system="", max_new_tokens=6, temperature=0, raw=False, compare=False, vector=None)
    generate(locate(output), ["red"], None, options)
    assert capsys.readouterr().out == f"{printable(expected)}\n"
