"""Every family, as it is published, against plain transformers and peft. families.toml says which jobs each runs."""

import json
import logging
import os
import tomllib
import warnings
from functools import cache
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel

from tests.kit import families, gang, published, reference, results, scoring, tiny
from tests.kit.local import write_job
from tests.kit.train_model import checkpoint_of, export, load_train_model, loss_of, perturb, probe
from tunelet_cli.local.plan import show
from tunelet_cli.manifest import load_job
from tunelet_data.example import Example
from tunelet_sidecar.export.exporter import Exporter
from tunelet_trainer.generation import Decoder, Prompt, StopRule

TESTED = tomllib.loads(Path(__file__).with_name("families.toml").read_text())
JOBS = {
    "LoRA, FSDP": {"parallel": gang.layout("fsdp", 2)},
    "LoRA, ZeRO-3": {"parallel": gang.layout("zero3", 2)},
    "full, FSDP": {"parallel": gang.layout("fsdp", 2), "method": "full"},
    "expert LoRA, expert parallel": {"parallel": gang.layout("fsdp+ep2", 2), "lora": {"experts": True}},
    "LoRA, context parallel": {"parallel": gang.layout("ddp+cp2", 2)},
}
SELECTION = "jobs" if os.environ.get("TUNELET_FAMILIES") == "all" else "quick"
CHATS = tiny.conversations()[:6]
EXACT = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return cache(lambda name: published.Family(name, tmp_path_factory.mktemp(name)))


def examples():
    batch = tiny.tokenizer().apply_chat_template(CHATS, return_assistant_tokens_mask=True)
    pairs = zip(batch["input_ids"], batch["assistant_masks"], strict=True)
    return [Example(np.array(ids, np.int32), np.array(mask, np.bool_)) for ids, mask in pairs]


def test_the_table_of_families_is_that_of_the_kit():
    assert {name: entry["class"] for name, entry in TESTED.items()} == families.SERVED_AS
    for entry in TESTED.values():
        assert set(entry.get("quick", ())) <= set(entry["jobs"]) <= set(JOBS)


@pytest.mark.parametrize("name", TESTED)
def test_loss_adapter_and_merged_model_are_those_of_the_published_class(name, built, tmp_path, caplog):
    family = built(name)
    trained = perturb(load_train_model(family.folder), std=0.02)
    our_logits = published.logits(trained.model)
    supervised = sum(example.loss_mask.sum() for example in examples())
    our_loss = loss_of(trained, probe(trained), examples()).item() / supervised

    tiny.tokenizer().save_pretrained(tmp_path / "tokenizer")
    exporter = Exporter(trained.spec, family.folder, tmp_path / "tokenizer", [2], None)
    with caplog.at_level(logging.INFO, "tunelet"):
        exporter.export(checkpoint_of(trained, tmp_path), tmp_path / "final")
        exporter.merge(tmp_path / "final", tmp_path / "merged")
    assert caplog.text.count(f"Loaded as {families.SERVED_AS[name]}, the export changes the output of") == 2

    adapted = family.with_adapter(tmp_path / "final")
    assert our_loss == pytest.approx(published.mean_loss(adapted, CHATS), abs=1e-4)
    assert (our_logits - published.logits(family.load())).abs().max() > 0.01
    torch.testing.assert_close(published.logits(adapted), our_logits, **EXACT)
    torch.testing.assert_close(published.logits(family.load_whole(tmp_path / "merged")), our_logits, **EXACT)


@pytest.mark.parametrize("name", TESTED)
def test_batched_answers_are_those_that_the_published_class_gives_to_each_prompt_alone(name, built):
    model = built(name).load()
    prompts = [[0, 7, 8, 9, 10, *range(20 + length, 20 + 2 * length)] for length in (1, 9, 4, 9)]

    def alone(ids):
        settings = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": families.VOCAB}
        return model.generate(input_ids=torch.tensor([ids]), **settings)[0, len(ids) :].tolist()

    unstopped = [alone(ids) for ids in prompts]
    stop = unstopped[1][2]  # So that a row leaves the batch early.
    expected = [str(list(takewhile(lambda token: token != stop, answer))) for answer in unstopped]
    decoder = Decoder(model, StopRule(frozenset([stop]), "", str), max_new_tokens=5, positions=None)
    assert [answer.text for answer in decoder.answer_all([Prompt(ids) for ids in prompts])] == expected


@pytest.mark.parametrize("name", TESTED)
def test_the_plan_counts_the_parameters_that_peft_would_train(name, built, tiny_data, tmp_path, capsys):
    family = built(name)
    assert show(load_job(write_job(tmp_path, family.folder, tiny_data)), gpu_memory=None) == 0
    adapter = export(load_train_model(family.folder), tmp_path)
    trainable, _ = PeftModel.from_pretrained(family.load(), adapter, is_trainable=True).get_nb_trainable_parameters()
    assert f"{trainable:,}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("plain_matmuls")
@pytest.mark.parametrize(
    ("name", "job"), [(name, job) for name, entry in TESTED.items() for job in entry.get(SELECTION, ())]
)
def test_a_sharded_job_gives_what_the_published_class_does(name, job, built, tmp_path, monkeypatch):
    family = built(name)
    data = tmp_path / "train.jsonl"
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in CHATS))
    is_full = job.startswith("full")
    out = gang.train(
        tmp_path,
        family.folder,
        data,
        data={"validation": [str(data)]},
        training=gang.TRAINING | {"maxSteps": 2, "globalBatchSize": len(CHATS)},
        evaluation={"graders": [{"type": "exact"}], "maxNewTokens": scoring.MAX_NEW_TOKENS},
        output={"merged": not is_full},
        **JOBS[job],
    )
    first, last = results.metrics(out / "final")
    tuned = family.load_whole(out / "final") if is_full else family.with_adapter(out / "final")
    assert first["loss"] == pytest.approx(published.mean_loss(family.load(), CHATS), abs=1e-4)
    assert last["evalLoss"] == pytest.approx(published.mean_loss(tuned, CHATS), abs=1e-4)
    assert last["evalLoss"] < first["loss"] - 1e-3
    stop_tokens = json.loads((out / "final/generation_config.json").read_text())["eos_token_id"]
    answers = [line["tuned"]["answer"] for line in scoring.predictions(out / "final")]
    assert answers == scoring.answers(tuned, CHATS, stop_tokens)
    if is_full:
        # A plain loop's gradient has the same norm, so no weight that text reaches was left frozen.
        steps = reference.fit(family.load(), CHATS, gang.TRAINING | {"maxSteps": 1})
        assert first["gradNorm"] == pytest.approx(steps[0]["gradNorm"], rel=1e-3)
    else:
        torch.testing.assert_close(
            published.logits(family.load_whole(out / "merged")), published.logits(tuned), **EXACT
        )

    if "quantization_config" not in (family.folder / "config.json").read_text():
        monkeypatch.chdir(out / "final")
        card = {}
        exec(results.card_code(out / "final").replace("max_new_tokens=128", "max_new_tokens=2"), card)
        torch.testing.assert_close(published.logits(card["model"]), published.logits(tuned), **EXACT)


@pytest.mark.parametrize("name", ["gemma3-4b", "qwen3.5"])
def test_all_biases_are_those_that_text_reaches(name, built, tmp_path):
    family = built(name)
    trained = perturb(load_train_model(family.folder, lora={"bias": "all"}), std=0.02)
    our_logits = published.logits(trained.model)
    tiny.tokenizer().save_pretrained(tmp_path / "tokenizer")
    exporter = Exporter(trained.spec, family.folder, tmp_path / "tokenizer", [2], None)
    exporter.export(checkpoint_of(trained, tmp_path), tmp_path / "final")
    exporter.merge(tmp_path / "final", tmp_path / "merged")
    with warnings.catch_warnings(action="error", category=UserWarning):
        adapted = PeftModel.from_pretrained(family.load(), tmp_path / "final")
    torch.testing.assert_close(published.logits(adapted), our_logits, **EXACT)
    torch.testing.assert_close(published.logits(family.load_whole(tmp_path / "merged")), our_logits, **EXACT)
