"""Quantized releases, towers, less common experts and LongRoPE on a GPU, against plain peft on the CPU."""

import json
from functools import cache, partial

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.kit import families, gang, gpus, published, results
from tests.kit.releases import Release, load_published
from tests.kit.train_model import load_train_model, probe, scores_of
from tests.training import test_rewritten_history as history
from tunelet_data.example import Example

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return cache(lambda name: Release.train(name, tmp_path_factory.mktemp(name)))


def test_expert_lora_on_mxfp4_trains_resumes_and_merges(release, tiny_data, tmp_path):
    run = partial(release("gpt-oss").run, tmp_path, tiny_data, parallel=gpus.layout("fsdp+ep2", 2))
    assert not (run(before=partial(gang.stop_after, 2)) / "final").exists()
    release("gpt-oss").assert_learned_the_same(run())


@pytest.mark.parametrize("name", ["gpt-oss", "nemotron3-nano", "llama4", "llama-bnb4"])
def test_bfloat16_has_nearly_the_losses_of_float32(name, release, tiny_data, tmp_path, capability):
    capability(90)
    output = release(name).run(tmp_path, tiny_data, model={"dtype": "bfloat16"}, parallel=gpus.layout("ddp", 1))
    losses = [{"loss": step["loss"]} for step in release(name).steps]
    results.assert_same_steps(results.metrics(output / "final"), losses, rel=2e-2)


def test_longrope_scores_a_short_example_beside_a_long_one_as_it_is_alone(tmp_path):
    folder = families.build("phi4-mini", tmp_path)
    train_model = load_train_model(folder, torch.device("cuda", 0), model={"dtype": "float32"})
    rows = [np.random.RandomState(0).randint(6, 200, length).astype(np.int32) for length in (100, 1025)]
    examples = [Example(ids, np.arange(len(ids)) > 0) for ids in rows]
    log_probs = scores_of(train_model, probe(train_model), examples).log_probs.split([99, 1024])
    plain = load_published("phi4-mini", folder)
    for ids, ours in zip(rows, log_probs, strict=True):
        ids = torch.from_numpy(ids).long()[None]
        assert -ours.mean().item() == pytest.approx(plain(ids, labels=ids).loss.item(), rel=1e-5)


def test_a_model_with_towers_trains_answers_that_each_have_a_sequence_of_their_own(tmp_path):
    family = published.Family("gemma3-4b", tmp_path)
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in history.CHATS))
    sections = {
        "model": {"dtype": "float32"},
        "data": history.DATA | {"validation": [str(rows)]},
        "training": history.TRAINING,
        "parallel": gpus.layout("fsdp", 2),
    }
    final = gang.train(tmp_path, family.folder, rows, **sections) / "final"
    tokenizer = AutoTokenizer.from_pretrained(final)
    first, *_, last = results.metrics(final)
    assert first["loss"] == pytest.approx(history.served_loss(family.load(), tokenizer), rel=1e-4)
    assert last["evalLoss"] == pytest.approx(history.served_loss(family.with_adapter(final), tokenizer), rel=1e-4)
