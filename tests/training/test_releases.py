"""Quantized releases, Mamba hybrids and the rarer layouts of experts, against plain transformers and peft."""

from functools import cache, partial

import pytest

from tests.kit import gang, results, tiny
from tests.kit.gang import TRAINING, layout
from tests.kit.reference import fit
from tests.kit.releases import Release, load_published

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return cache(lambda name: Release.train(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("gpt-oss", "fsdp+ep2"),
        ("nemotron3-nano", "zero3"),
        ("nemotron3-nano", "ddp+ep2"),
        ("granite4-h", "fsdp"),
        ("llama4", "zero3"),
        ("llama4", "fsdp+ep2"),
        ("qwen-awq", "zero3"),
        ("qwen-gptq", "zero2"),
        ("llama-ct-fp8", "fsdp"),
        ("llama-bnb4", "ddp"),
    ],
)
def test_lora_learns_what_plain_peft_learns_and_merges(name, strategy, release, tiny_data, tmp_path):
    release(name).assert_learned_the_same(release(name).run(tmp_path, tiny_data, parallel=layout(strategy, 2)))


def test_expert_lora_on_mxfp4_resumes_under_other_layouts(release, tiny_data, tmp_path):
    run = partial(release("gpt-oss").run, tmp_path, tiny_data)
    for step, strategy in enumerate(["ddp+ep2", "zero3"], 1):
        output = run(parallel=layout(strategy, 2), before=partial(gang.stop_after, step))
        assert not (output / "final").exists()
    release("gpt-oss").assert_learned_the_same(run(training=TRAINING | {"gradientCheckpointing": True}))


@pytest.mark.parametrize(("name", "strategy"), [("gpt-oss", "fsdp+ep2"), ("nemotron3-nano", "zero3")])
def test_full_fine_tuning_learns_what_plain_transformers_learns(name, strategy, release, tiny_data, tmp_path):
    job = {"method": "full", "parallel": layout(strategy, 2)}
    final = gang.train(tmp_path, release(name).folder, tiny_data, **job) / "final"
    plain = load_published(name, release(name).twin)
    start = {key: tensor.clone() for key, tensor in plain.state_dict().items()}
    results.assert_same_steps(results.metrics(final), fit(plain, tiny.conversations(), TRAINING))
    results.assert_same_changes(load_published(name, final).state_dict(), plain.state_dict(), start)
