"""Same manifest, same adapter: every layout against a plain transformers and peft loop."""

from functools import cache

import pytest

from tests.kit import gang, reference, results, tiny
from tests.kit.local import tunelet, write_job

pytestmark = pytest.mark.slow

# 23 rows in batches of 7 end each epoch with 2, which leaves one of three ranks without an example.
TRAINING = {"maxSteps": 9, "globalBatchSize": 7, "learningRate": 3e-3, "warmupSteps": 0, "weightDecay": 0.1, "seed": 5}


@pytest.fixture(scope="module")
def trained(tiny_model, tiny_data, tmp_path_factory):
    @cache
    def trained(nodes, processes, packing, recompute):
        folder, first = tmp_path_factory.mktemp("job"), (nodes, processes, packing) == (1, 1, True)
        sections = {
            "parallel": {"nodes": nodes, "processesPerNode": processes},
            "training": TRAINING | {"microBatchTokens": 230, "gradientCheckpointing": recompute},
            "checkpoint": {"everySteps": 1, "keep": 9} if first else {},
            "data": {"packing": packing},
        }
        if nodes == 1 and not first:
            return gang.train(folder, tiny_model, tiny_data, **sections)
        tunelet("run", write_job(folder, tiny_model, tiny_data, **sections))
        return folder / "out"

    return trained


@pytest.fixture(scope="module")
def expected(trained, tiny_model):
    # B starts at 0, so step 1 gives A no gradient and only decays it.
    after_one = results.tensors(trained(1, 1, True, False) / "exports/step-00000001")
    decay = 1 - TRAINING["learningRate"] * TRAINING["weightDecay"]
    first_values = {name: tensor / decay if "lora_A" in name else tensor * 0 for name, tensor in after_one.items()}
    return reference.train(tiny_model, tiny.conversations(), first_values, TRAINING)


@pytest.mark.parametrize(
    ("nodes", "processes", "packing", "recompute"),
    [
        *((nodes, 1, nodes != 2, False) for nodes in (1, 2, 3)),
        *((1, processes, processes == 2, False) for processes in (1, 2, 3)),
        (1, 2, True, True),
    ],
)
def test_every_layout_learns_what_the_plain_loop_learns(trained, expected, nodes, processes, packing, recompute):
    final, (steps, adapter) = trained(nodes, processes, packing, recompute) / "final", expected
    assert any(step["gradNorm"] > 1 for step in steps), "clipping is part of the comparison"
    for others in (steps, results.metrics(trained(1, 1, True, False) / "final")):
        for number, (ours, theirs) in enumerate(zip(results.metrics(final), others, strict=True), 1):
            assert ours["step"] == number
            assert {name: ours[name] for name in steps[0]} == pytest.approx(
                {name: theirs[name] for name in steps[0]}, rel=1e-4
            )
    results.assert_same_adapter(results.tensors(final), adapter)


def test_every_checkpoint_gets_an_export_that_loads(trained, tiny_model):
    out = trained(1, 1, True, False)
    exports = sorted((out / "exports").iterdir())
    assert [len(results.metrics(export)) for export in exports] == list(range(1, 10))
    for export in exports:
        results.assert_whole(export)
        results.load_strictly(tiny_model, export)
    assert {path.name for path in out.iterdir()} == {"checkpoints", "claim.json", "exports", "final"}


def test_the_model_cards_code_runs(trained, monkeypatch, capsys):
    final = trained(1, 1, True, False) / "final"
    monkeypatch.chdir(final)
    exec(results.card_code(final), {})
    assert capsys.readouterr().out.strip()
