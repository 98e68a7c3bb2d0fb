"""The folders that a finished job has published, and `tunelet convert`, which must produce the same."""

import json
import shlex
import shutil
from xml.etree import ElementTree

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.kit import gang, results, tiny
from tests.kit.local import tunelet
from tests.kit.parts import CHECKOUT
from tunelet_api.reasons import JobError
from tunelet_api.spec import FineTuneJob
from tunelet_cli.manifest import UserError
from tunelet_cli.results.convert import convert_folder
from tunelet_sidecar.export.card import model_card

pytestmark = pytest.mark.slow

IDS = torch.arange(6, 46)[None]
LAST = "checkpoints/step-00000005"


def test_merged_is_complete_and_has_the_logits_of_final(output, tiny_model):
    results.assert_complete(output / "merged")
    expected = results.load_strictly(tiny_model, output / "final")(IDS).logits
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(output / "merged")(IDS).logits, expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("method", ["lora", "full"])
def test_generation_stops_on_the_token_that_ends_a_turn(method, output, tiny_model, tiny_data, tmp_path):
    folder = output / "merged"
    if method == "full":
        folder = gang.train(tmp_path, tiny_model, tiny_data, method=method) / "final"
    model = AutoModelForCausalLM.from_pretrained(folder)
    end = AutoTokenizer.from_pretrained(folder).vocab["<|end|>"]
    assert model.generate(IDS, max_new_tokens=9, sequence_bias=[[[end], 99.0]])[0, IDS.shape[1] :].tolist() == [end]
    assert GenerationConfig.from_pretrained(output / "final").eos_token_id == [end, 1]


@pytest.mark.parametrize("folder", ["final", "merged"])
def test_the_card_says_what_was_trained_on_and_how_to_use_it(output, data_spec, folder, tiny_model, monkeypatch):
    card = (output / folder / "README.md").read_text()
    fenced = "\n".join(card.splitlines()).split("\n```")
    code, command, facts = (block.partition("\n")[2] for block in fenced[1::2])
    monkeypatch.chdir(output / folder)
    namespace = {}
    exec(code, namespace)
    assert ("dtype='float32'" in code) == (folder == "final")
    assert namespace["model"].dtype == torch.float32
    assert shlex.split(command)[:3] == ["vllm", "serve", str(tiny_model) if folder == "final" else "."]
    facts = {key: json.loads(value) for key, _, value in (line.partition(": ") for line in facts.splitlines())}
    assert facts["dataDigest"] == json.loads((output / "final/manifest.json").read_text())["provenance"]["dataDigest"]
    assert facts["data.systemPrompt"] == data_spec["systemPrompt"]
    assert facts["lora.rank"] == 8
    system = [{"role": "system", "content": data_spec["systemPrompt"]}]
    lengths = [len(tiny.tokenizer().apply_chat_template(system + chat).input_ids) for chat in tiny.conversations()]
    assert f"(23 rows read, {sum(length > 100 for length in lengths)} truncated, 0 dropped)" in card
    curves = ElementTree.parse(output / folder / "loss.svg").findall("{*}polyline")
    heights = [float(point.split(",")[1]) for point in curves[0].get("points").split()[1:]]
    losses = [line["loss"] for line in results.metrics(output / folder)]
    assert len(curves) == 2
    assert torch.tensor(heights).argsort().tolist() == (-torch.tensor(losses)).argsort().tolist()


@pytest.fixture(scope="module")
def work(tiny_model, tiny_data, tmp_path_factory):
    return gang.staged(tmp_path_factory.mktemp("staged"), tiny_model, tiny_data)


@pytest.mark.parametrize("lora", [{"modulesToSave": ["lm_head"]}, {"dora": True}, {"rank": 513}, {"bias": "all"}])
def test_the_card_of_an_adapter_that_vllm_cannot_load_points_to_merged(lora, work):
    manifest = work.job.plain()
    manifest["spec"]["lora"] = lora
    card = model_card(FineTuneJob.model_validate(manifest), work.staged, 1)
    assert "vLLM cannot load" in card
    assert "output.merged" in card
    assert "vllm serve" not in card


@pytest.mark.parametrize(
    ("lora", "version"),
    [
        ({"rslora": True}, "0.10"),
        ({"experts": True}, "0.22"),
        ({"experts": True, "rslora": True}, "0.30"),
        ({"rankPattern": {"q_proj": 24}}, "0.32"),
        ({"alphaPattern": {"q_proj": 4}, "experts": True}, "0.32"),
    ],
)
def test_the_card_names_the_least_vllm_and_declares_stacked_experts(lora, version, work):
    manifest = work.job.plain()
    manifest["spec"]["lora"] = lora
    card = model_card(FineTuneJob.model_validate(manifest), work.staged, 1)
    assert f"It needs vLLM {version} or later" in card
    command = shlex.split(card.partition("```sh\n")[2].partition("\n")[0])
    module = command[command.index("--lora-modules") + 1]
    assert command[-2:] == ["--max-lora-rank", "32" if "rankPattern" in lora else "8"]
    assert ("--enable-mixed-moe-lora-format" in command) == ("experts" in lora)
    if "experts" in lora:
        assert json.loads(module) == {"name": "test", "path": ".", "is_3d_lora_weight": True}
    else:
        assert module == "test=."


def assert_same_model(folder, expected):
    results.assert_complete(folder)
    torch.testing.assert_close(results.all_tensors(folder), results.all_tensors(expected), atol=0, rtol=0)
    assert (folder / "chat_template.jinja").read_text() == (expected / "chat_template.jinja").read_text()


def test_merged_can_be_asked_for_after_the_job_has_finished(output, stage_again, tmp_path):
    shutil.copytree(output / "final", tmp_path / "out/final")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "out/final").iterdir()}
    assert stage_again(output={"merged": True}).is_published()
    assert_same_model(tmp_path / "out/merged", output / "merged")
    assert before == {path: path.stat().st_mtime_ns for path in before}


@pytest.mark.parametrize("change", ["by hand", "a file added", "a file removed"])
def test_a_merged_folder_that_is_not_as_a_job_wrote_it_is_neither_trusted_nor_deleted(
    output, change, stage_again, tmp_path
):
    merged = shutil.copytree(output, tmp_path / "out") / "merged"
    if change == "by hand":
        shutil.rmtree(merged)
        convert_folder(str(output / "final"), merged, merged=True, model=None, endpoint=None)
    elif change == "a file added":
        (merged / "mine.gguf").touch()
    else:
        (merged / "config.json").unlink()
    files = set(merged.iterdir())
    if change == "a file removed":
        with pytest.raises(JobError, match="has files that no job wrote, or lacks some"):
            stage_again(output={"merged": True})
    shutil.rmtree(tmp_path / "out/final")
    with pytest.raises(JobError, match="has files that no job wrote"):
        stage_again(output={"merged": True})
    assert stage_again().report().resumed_from_step == 5
    assert set(merged.iterdir()) == files


def test_merging_later_keeps_the_template_that_was_trained_with_and_refuses_other_weights(output, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    (base / "chat_template.jinja").write_text("{{ messages }}")
    convert_folder(str(output / "final"), tmp_path / "a", merged=True, model=str(base), endpoint=None)
    assert_same_model(tmp_path / "a", output / "merged")
    tiny.model(initializer_range=0.1).save_pretrained(base)
    with pytest.raises(UserError, match="other weights"):
        convert_folder(str(output / "final"), tmp_path / "b", merged=True, model=str(base), endpoint=None)


def test_convert_matches_the_sidecar_and_needs_no_optimizer_state(output, s3, minio, bucket, tmp_path):
    for path in (path for path in (output / LAST).iterdir() if "adam" not in path.name):
        s3.upload_file(path, bucket, f"{LAST}/{path.name}")
    assert tunelet("convert", f"s3://{bucket}/{LAST}/", tmp_path / "a", "--endpoint", minio).stdout == f"{tmp_path}/a\n"
    assert_same_model(tmp_path / "a", output / "final")
    for source, target in ((LAST, "b"), ("final", "c")):
        convert_folder(str(output / source), tmp_path / target, merged=True, model=None, endpoint=None)
        assert_same_model(tmp_path / target, output / "merged")


def test_convert_opens_a_checkpoint_of_format_1(tmp_path):
    tiny_model = CHECKOUT / "tests/end_to_end/format-1/model"
    checkpoint = max(tiny_model.parent.glob("out/checkpoints/step-*"))
    for merged in (False, True):
        convert_folder(str(checkpoint), tmp_path / str(merged), merged, str(tiny_model), None)
    expected = results.load_strictly(tiny_model, tmp_path / "False")(IDS).logits
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "True")(IDS).logits, expected, atol=1e-4, rtol=1e-4
    )


def test_convert_leaves_nothing_behind_when_it_refuses(output, tmp_path):
    damaged = shutil.copytree(output / LAST, tmp_path / "damaged")
    (damaged / "__0_0.distcp").write_bytes(b"x")
    for source, target, model, message in (
        (damaged, "out", None, "does not match its checksum"),
        (output, "out", None, "has no readable manifest.json"),
        (output / "final", "out", None, "only --merged"),
        (output / LAST, "damaged", None, "is not empty"),
        (output / LAST, "out", "/no/such/model", "--model says where"),
    ):
        with pytest.raises((JobError, UserError), match=message):
            convert_folder(str(source), tmp_path / target, False, model, None)
    assert "must be a directory" in tunelet("convert", output / LAST, "s3://a/b", code=1, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == [damaged]
