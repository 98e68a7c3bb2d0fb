"""`tunelet plan` against what a job allocates. benchmarks/plan.py has all strategies, with larger models."""

import pytest

from tests.kit import gang, gpus, peak_memory

pytestmark = [pytest.mark.slow, gpus.simulated_only]

SIZES = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 3, "vocab_size": 4096}
ROW_TOKENS = 64


@pytest.mark.parametrize(
    ("name", "method"),
    [("zero1", "full"), ("zero2+offload", "full"), ("zero3", "lora"), ("fsdp", "full"), ("ddp+cp2", "lora")],
)
def test_the_plan_is_within_15_percent_of_the_peak(name, method, saved, tmp_path):
    data = peak_memory.save_rows(tmp_path / "rows.jsonl", 4, ROW_TOKENS)
    training = {"maxSteps": 1, "globalBatchSize": 4, "microBatchTokens": ROW_TOKENS}
    model = saved("llama", initializer_range=0.02, **SIZES)
    work = gang.staged(tmp_path, model, data, method=method, training=training, parallel=gpus.layout(name, 2))

    measured = peak_memory.on_gpus(work)

    planned = peak_memory.planned(work, "cuda")
    assert planned >= 0.95 * measured  # A plan counts on 90% of a GPU, so that this still fits.
    assert planned <= 1.15 * measured
