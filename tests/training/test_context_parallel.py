"""Ranks that share each sequence, against plain transformers and peft. test_layouts.py has every strategy."""

import json

import pytest

from tests.kit import gang, reference, results, tiny
from tests.kit.gang import TRAINING, layout
from tunelet_api.reasons import JobError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

WINDOW = {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
CASES = {
    "fewer key-value heads than ranks": ("llama", {"num_key_value_heads": 1}, 2, {}),
    "heads that the ranks do not divide": ("llama", {"hidden_size": 48, "num_attention_heads": 6}, 4, {}),
    "a sliding window, and no kernels": ("gemma3_text", WINDOW, 2, {"kernels": "none"}),
    "learned positions": ("gpt2", {"resid_pdrop": 0, "attn_pdrop": 0, "embd_pdrop": 0}, 2, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_ranks_that_share_sequences_learn_what_plain_peft_learns(name, tiny_data, tmp_path):
    family, settings, ranks, training = CASES[name]
    model_dir = tiny.save_model(tmp_path / "model", family, **settings)
    targets = ["c_attn"] if family == "gpt2" else ["q_proj", "k_proj", "v_proj", "down_proj"]
    plain = reference.adapted(reference.base(model_dir), tmp_path / "start", target_modules=targets)
    out = gang.train(
        tmp_path,
        model_dir,
        tiny_data,
        lora={"targets": targets, "initFrom": str(tmp_path / "start")},
        training=TRAINING | training,
        parallel=layout(f"ddp+cp{ranks}", ranks),
    )
    results.assert_same_steps(results.metrics(out / "final"), reference.fit(plain, tiny.conversations(), TRAINING))
    results.assert_same_adapter(results.tensors(out / "final"), reference.adapter_of(plain))


def test_a_long_row_has_its_own_rotary_frequencies_on_every_rank(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model_dir = tiny.save_model(tmp_path / "model", max_position_embeddings=32, rope_parameters=rope)
    data = tmp_path / "train.jsonl"
    rows = [{"prompt": "a", "completion": "north " * count} for count in (1, 9, 4, 14)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    training = TRAINING | {"maxSteps": 2}
    alone = gang.train(tmp_path / "alone", model_dir, data, training=training)
    shared = gang.train(tmp_path / "shared", model_dir, data, training=training, parallel=layout("ddp+cp2", 2))
    results.assert_same_steps(results.metrics(shared / "final"), results.metrics(alone / "final"))


def test_a_model_with_linear_attention_is_refused_before_its_weights_are_read(tiny_data, tmp_path):
    model_dir = tiny.save_model(tmp_path / "model", "qwen3_5_text", layer_types=["linear_attention", "full_attention"])
    (model_dir / "model.safetensors").unlink()
    with pytest.raises(JobError, match=r"contextParallel does not work here: .* type linear_attention") as refusal:
        gang.staged(tmp_path, model_dir, tiny_data, parallel=layout("ddp+cp2", 2))
    assert refusal.value.reason == "InvalidSpec"


def test_attention_that_only_a_trial_shows_to_be_unusual_is_refused_before_the_first_step(tiny_data, tmp_path):
    model_dir = tiny.save_model(tmp_path / "model", "gemma2", head_dim=8)
    with pytest.raises(JobError, match=r"contextParallel does not work here: .* has softcap") as refusal:
        gang.train(tmp_path, model_dir, tiny_data, parallel=layout("ddp+cp2", 2))
    assert refusal.value.reason == "InvalidSpec"
