"""Under expert parallelism the host waits for the device once in a layer, over its forward and backward pass."""

import json
import os
from functools import partial

import pytest

from tests.kit import gang, gpus
from tests.kit.gang import TRAINING

pytestmark = [pytest.mark.slow, gpus.simulated_only]

LAYERS = 2
"""The model's MoE layers. In the last, the second rank gets no token."""


def count_syncs(folder, trainer):
    """Writes how many micro-batches this rank has in the next step, and the host syncs of their passes."""
    from simulated_cuda import host

    forward_backward = trainer.train_step.forward_backward

    def counted(passes, *arguments):
        micro_batches = []
        before = host.syncs.total()
        total = forward_backward((micro_batches.append(None) or sums for sums in passes), *arguments)
        counts = {"micro_batches": len(micro_batches), "syncs": host.syncs.total() - before}
        (folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(counts))
        return total

    trainer.train_step.forward_backward = counted


@pytest.mark.parametrize(("name", "checkpointing"), [("ddp+ep2", False), ("fsdp+ep2", True)])
def test_the_host_waits_once_in_a_layer(name, checkpointing, saved, tiny_data, tmp_path):
    sections = {
        "model": {"dtype": "bfloat16"},
        "lora": {"experts": True},
        "parallel": gpus.layout(name, 2),
        "training": TRAINING | {"maxSteps": 1, "gradientCheckpointing": checkpointing},
    }
    before = partial(gang.before_step, 1, partial(count_syncs, tmp_path))
    gang.train(tmp_path, saved("deepseek_v3", qk_rope_head_dim=8), tiny_data, before, **sections)

    for rank in range(2):
        counts = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert counts["micro_batches"] > 1
        assert counts["syncs"] == LAYERS * counts["micro_batches"]
