"""A graph embedding as a soft token, against transformers' `inputs_embeds`."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.kit import gang, reference, results, scoring, tiny
from tests.kit.gang import TRAINING, layout
from tunelet_model.graph_prefix import load_with_prefix

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

TABLE = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
IDS = [(7 * row) % len(TABLE) for row in range(tiny.ROWS)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("layouts", "packing"),
    [(["zero3", "fsdp+ep2"], True), (["zero1+cp2", "ddp+ep2"], True), (["fsdp", "zero2"], False)],
    ids=lambda value: ", ".join(value) if isinstance(value, list) else f"packing {value}",
)
def test_the_prefix_trains_as_inputs_embeds_would_and_survives_a_resume(layouts, packing, saved, tmp_path):
    model_dir = saved("granitemoe", embedding_multiplier=3.0)
    plain = reference.adapted(reference.base(model_dir), tmp_path / "start", target_modules=["q_proj", "v_proj"])
    projection = torch.nn.Linear(6, 32)
    save_file(projection.state_dict(), tmp_path / "start/graph_prefix.safetensors")
    save_file({"table": TABLE}, tmp_path / "table.safetensors")
    np.save(tmp_path / "other.npy", -TABLE.numpy())
    rows = [{"messages": turns, "node": IDS[row]} for row, turns in enumerate(tiny.conversations())]
    data = write_rows(tmp_path / "train.jsonl", rows)
    start = str(tmp_path / "start")
    run = partial(
        gang.train,
        *(tmp_path, model_dir, data),
        lora={"targets": ["q_proj", "v_proj"], "initFrom": start},
        data={"packing": packing, "validation": [str(data)]},
        graphPrefix={
            "embeddings": str(tmp_path / "table.safetensors"),
            "validationEmbeddings": str(tmp_path / "other.npy"),
            "idColumn": "node",
            "initFrom": start,
        },
    )
    run(parallel=layout(layouts[0], 2), before=partial(gang.stop_after, 3))
    final = run(parallel=layout(layouts[1], 2)) / "final"

    steps = reference.fit(plain, tiny.conversations(), TRAINING, projection, TABLE[IDS])
    steps[-1]["evalLoss"] = plain(**reference.inputs(plain, tiny.conversations(), projection(-TABLE[IDS]))).loss.item()
    results.assert_same_steps(results.metrics(final), steps)
    results.assert_same_adapter(results.tensors(final), reference.adapter_of(plain))
    results.assert_same_adapter(load_file(final / "graph_prefix.safetensors"), projection.state_dict())


@pytest.mark.parametrize("method", ["lora", "full"])
def test_an_answer_that_only_the_vector_holds_is_learned_with_the_prefix_and_not_without(
    method, saved, tmp_path, monkeypatch
):
    """Every row asks the same. Its answer is the largest of its vector's first four values, and no id occurs twice."""
    table = np.random.RandomState(0).normal(0, 0.2, (300, 8)).astype(np.float32)
    table[range(300), np.arange(300) % 4] += 2
    torch.save(torch.tensor(table), tmp_path / "table.pt")
    rows = [{"prompt": "?", "completion": "abcd"[row % 4], "graph_id": row} for row in range(300)]
    train = write_rows(tmp_path / "train.jsonl", rows[:240])
    test = write_rows(tmp_path / "test.jsonl", rows[240:])
    sections = {
        "method": method,
        "data": {"validation": [str(test)]},
        "training": {"maxSteps": 80, "globalBatchSize": 16, "learningRate": 5e-3},
        "evaluation": {"everySteps": 80, "exactMatch": True, "graders": [{"type": "exact"}], "maxNewTokens": 3},
    }
    prefix = {"embeddings": str(tmp_path / "table.pt")}
    final = gang.train(tmp_path / "with", saved("llama"), train, graphPrefix=prefix, **sections) / "final"
    without = gang.train(tmp_path / "without", saved("llama"), train, **sections) / "final"
    assert results.metrics(final)[-1]["exactMatch"] == 1
    assert results.metrics(without)[-1]["exactMatch"] == 0.25
    assert scoring.scores(final)["exact"]["tuned"] == 1
    assert scoring.scores(without)["exact"]["tuned"] == 0.25

    model = load_with_prefix(final)
    question = [{"role": "user", "content": "?"}]
    assert [model.generate(table[row], question, eos_token_id=2) for row in range(240, 248)] == list("abcdabcd")
    monkeypatch.chdir(final)
    exec(results.card_code(final), {})
