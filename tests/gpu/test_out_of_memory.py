"""A GPU that runs out of memory in a step costs no restart and changes no result.

`make test-out-of-memory` fails many more allocations.
"""

import json
import os
import random
import re
from functools import cache, partial

import pytest
import torch

from tests.kit import gang, gpus, reference, results, tiny
from tests.kit.gang import TRAINING
from tunelet_api.reasons import JobError

pytestmark = pytest.mark.slow

STEPS = int(os.environ.get("TUNELET_FAULTS", "10"))
SEED = int(os.environ.get("TUNELET_SEED", "0"))
FLOAT32 = {"dtype": "float32"}
# A real allocator maps 20 MB at a time, so there the activations must be far more, and more than the weights.
WIDE = {"initializer_range": 0.02} | ({} if gpus.IS_SIMULATED else {"intermediate_size": 16384})


def set_limit(size):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)


def lower_the_limit(trainer):
    """On the last rank alone, to 60% of what the forward and backward passes have taken so far."""
    if trainer.world.rank == trainer.world.size - 1:
        taken = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        torch.cuda.empty_cache()
        set_limit(torch.cuda.memory_reserved() + 0.6 * taken)


@pytest.mark.parametrize(("name", "ranks"), [("ddp", 1), ("ddp", 2), ("zero2", 2), ("zero3", 2), ("fsdp+ep2", 2)])
def test_a_limit_lowered_in_mid_run_changes_no_result(name, ranks, saved, tiny_data, tmp_path, record_property):
    model_dir = saved("mixtral", **WIDE)
    plain = reference.adapted(reference.base(model_dir), tmp_path / "start", target_modules=["q_proj", "v_proj"])
    training = TRAINING | {"maxSteps": 3, "globalBatchSize": tiny.ROWS, "microBatchTokens": 4096}
    sections = {
        "model": FLOAT32,
        "lora": {"targets": ["q_proj", "v_proj"], "initFrom": str(tmp_path / "start")},
        "data": {"validation": [str(tiny_data)]},
        "training": training,
        "parallel": gpus.layout(name, ranks),
    }
    report = gang.run(tmp_path, model_dir, tiny_data, partial(gang.before_step, 2, lower_the_limit), **sections)

    assert re.fullmatch(r"A GPU ran out of memory, so micro-batches now have up to [\d,]+ tokens", report.notices[0])
    final = tmp_path / "out/final"
    results.assert_same_steps(results.metrics(final), reference.fit(plain, tiny.conversations(), training))
    results.assert_same_adapter(results.tensors(final), reference.adapter_of(plain))
    loss = plain(**reference.inputs(plain, tiny.conversations())).loss.item()
    assert results.metrics(final)[-1]["evalLoss"] == pytest.approx(loss, rel=1e-4)
    record_property(f"memory limit lowered in mid-run: {name}, world size {ranks}", "the same adapter, no restart")


def fail_an_allocation_in_each_step(file, trainer):
    """On one rank or on both, anywhere in the passes. Writes the steps that halved the micro-batch size to the file.

    Each step starts at the full size again.
    """
    from simulated_cuda import device

    train_step = trainer.train_step
    train = train_step.train
    forward_backward = train_step.forward_backward
    batcher = train_step.batcher
    max_tokens = batcher.max_tokens
    rank = trainer.world.rank
    rng = random.Random(SEED)
    counts = []
    failing = []

    def counted(*arguments):
        first = device.memory.allocations
        if failing:
            device.fail_allocation(after=failing.pop())
        try:
            total = forward_backward(*arguments)
        finally:
            device.memory.failing_allocation = -1
        if not batcher.notices:  # A complete step, at the full size.
            counts.append(device.memory.allocations - first)
        return total

    def disturbed(step, *arguments):
        fractions = [rng.random(), rng.random()]
        if step > 1 and rank in rng.choice([(0,), (1,), (0, 1)]):
            failing.append(int(fractions[rank] * counts[-1]))
        result = train(step, *arguments)
        if batcher.notices and rank == 0:
            with file.open("a") as lines:
                print(step, file=lines)
        batcher.max_tokens = max_tokens
        batcher.notices = []
        return result

    train_step.train = disturbed
    train_step.forward_backward = counted


# Examples of one length, so that every step has the same micro-batches: two on each rank, of two examples.
EVEN_ROWS = [{"prompt": f"{number * 37:03}", "completion": f"{number * 91:03}"} for number in range(8)]
EVEN_CHATS = [
    [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
    for row in EVEN_ROWS
]
EVEN_TRAINING = {
    "maxSteps": STEPS,
    "globalBatchSize": 8,
    "microBatchTokens": 30,
    "learningRate": 1e-4,
    "warmupSteps": 0,
}


def write_rows(folder, rows):
    path = folder / "train.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def all_experts_model(saved):
    """A model that sends every token to every expert."""
    return saved("mixtral", initializer_range=0.05, num_experts_per_tok=4)


@pytest.fixture(scope="module")
def undisturbed(all_experts_model, tmp_path_factory):
    """A function that returns a method's metrics on `EVEN_ROWS`: of one rank for LoRA, else of plain transformers."""

    @cache
    def metrics(method):
        if method == "lora":
            folder = tmp_path_factory.mktemp("undisturbed")
            sections = {"model": FLOAT32, "training": EVEN_TRAINING, "parallel": {"processesPerNode": 1}}
            out = gang.train(folder, all_experts_model, write_rows(folder, EVEN_ROWS), **sections)
            return results.metrics(out / "final")
        training = EVEN_TRAINING | {"weightDecay": 0, "seed": 0}
        return reference.fit(reference.base(all_experts_model), EVEN_CHATS, training)

    return metrics


@gpus.simulated_only
@pytest.mark.timeout(300 + 10 * STEPS)
@pytest.mark.parametrize(
    ("name", "method", "dtype", "checkpointing"),
    [
        ("ddp+ep2", "full", "float32", False),
        ("fsdp", "full", "float32", False),
        ("fsdp+ep2", "lora", "float32", True),
        ("ddp+cp2", "lora", "float32", True),
        ("zero1", "lora", "float32", False),
        ("zero2", "full", "float32", False),
        ("zero2+offload", "full", "bfloat16", False),
        ("zero3", "lora", "float32", True),
        ("zero3+offload", "full", "float32", False),
    ],
)
def test_any_allocation_of_a_pass_may_fail(
    name, method, dtype, checkpointing, all_experts_model, undisturbed, tmp_path
):
    sections = {
        "method": method,
        "model": {"dtype": dtype},
        "training": EVEN_TRAINING | {"gradientCheckpointing": checkpointing},
        "parallel": gang.layout(name, 2),
    }
    before = partial(gang.before_step, 1, partial(fail_an_allocation_in_each_step, tmp_path / "halved"))

    out = gang.train(tmp_path, all_experts_model, write_rows(tmp_path, EVEN_ROWS), before, **sections)

    assert len((tmp_path / "halved").read_text().split()) >= 0.8 * (STEPS - 1)
    rel = 1e-4 if dtype == "float32" else 2e-2
    results.assert_same_steps(results.metrics(out / "final"), undisturbed(method), rel=rel)


@gpus.simulated_only
@pytest.mark.timeout(300 + 10 * STEPS)
def test_any_allocation_may_fail_under_hsdp(all_experts_model, undisturbed, tmp_path):
    parallel = gang.layout("fsdp", 1, nodes=2, hybridShard=True)
    sections = {"method": "full", "model": FLOAT32, "training": EVEN_TRAINING, "parallel": parallel}
    before = partial(gang.before_step, 1, partial(fail_an_allocation_in_each_step, tmp_path / "halved"))

    out = gang.train(tmp_path, all_experts_model, write_rows(tmp_path, EVEN_ROWS), before, **sections)

    assert len((tmp_path / "halved").read_text().split()) >= 0.8 * (STEPS - 1)
    results.assert_same_steps(results.metrics(out / "final"), undisturbed("full"))


def mislead_the_planner(limit, file):
    """The planner is told of 80 GiB. Each mesh that the job tries is written to the file."""
    from tunelet_trainer.parallel.world import World
    from tunelet_trainer.planner import choices

    shard_over = World.shard_over

    def noted(world, shards):
        if world.rank == 0:
            with file.open("a") as lines:
                print(shards, file=lines)
        return shard_over(world, shards)

    World.shard_over = noted
    choices.gpu_capacity = lambda: 80 * 2**30
    set_limit(limit)


@gpus.simulated_only
def test_a_job_that_fits_only_across_nodes_trains_although_the_planner_chose_hsdp(saved, tmp_path):
    """A replica takes 12 bytes for each parameter once it is loaded, and 16 in a step."""
    model_dir = saved("llama", hidden_size=128, intermediate_size=1024, num_hidden_layers=8, initializer_range=0.02)
    plain = reference.base(model_dir)
    training = EVEN_TRAINING | {"maxSteps": 2, "weightDecay": 0, "seed": 0}
    sections = {"method": "full", "model": FLOAT32, "training": training, "parallel": gang.layout("fsdp", 1, nodes=2)}
    before = partial(mislead_the_planner, 15 * plain.num_parameters(), tmp_path / "shards")

    out = gang.train(tmp_path, model_dir, write_rows(tmp_path, EVEN_ROWS), before, **sections)

    assert (tmp_path / "shards").read_text().split() == ["1", "2"]
    results.assert_same_steps(results.metrics(out / "final"), reference.fit(plain, EVEN_CHATS, training))


def fail_one_allocation(_trainer):
    from simulated_cuda import device

    device.fail_allocation(after=50)


def fail_rank_0s_collectives(trainer):
    from simulated_cuda import nccl

    def refuse(_group):
        raise torch.distributed.DistBackendError("ncclUnhandledCudaError: Failed to CUDA calloc 10485760 bytes")

    if trainer.world.rank == 0:
        nccl.host_group = refuse


@gpus.simulated_only
def test_an_example_that_fails_once_alone_is_tried_again(tiny_model, tiny_data, tmp_path):
    sections = {"training": {"maxSteps": 3, "globalBatchSize": 1}, "parallel": {"processesPerNode": 1}}
    report = gang.run(tmp_path, tiny_model, tiny_data, partial(gang.before_step, 2, fail_one_allocation), **sections)
    assert report.progress.step == 3


@gpus.simulated_only
@pytest.mark.timeout(120)
def test_a_collective_that_finds_no_memory_ends_the_job_and_does_not_hang_it(tiny_model, tiny_data, tmp_path):
    before = partial(gang.before_step, 2, fail_rank_0s_collectives)
    with pytest.raises(JobError, match="A collective found no GPU memory") as failure:
        gang.run(tmp_path, tiny_model, tiny_data, before, parallel=gang.layout("fsdp", 2))
    assert failure.value.reason == "GpuOutOfMemory"


def test_when_one_example_does_not_fit_the_failure_says_what_would(saved, tmp_path):
    model_dir = saved("llama", hidden_size=128, intermediate_size=2048, num_hidden_layers=8, initializer_range=0.02)
    rows = [{"prompt": "a", "completion": "b" * length} for length in (5, 1500, 9)]
    data = write_rows(tmp_path, rows)
    training = {"maxSteps": 1, "microBatchTokens": 512}
    run = partial(gang.train, model=FLOAT32, training=training, parallel={"processesPerNode": 1})
    limit = partial(set_limit, (280 if gpus.IS_SIMULATED else 340) * 2**20)
    with pytest.raises(JobError) as failure:
        run(tmp_path / "as it is", model_dir, data, limit)

    assert failure.value.reason == "GpuOutOfMemory"
    assert re.match(r"One example of 1,5\d\d tokens does not fit in the GPU's 0\.\d\d GiB", str(failure.value))
    assert "it would fit with training.gradientCheckpointing: true" in str(failure.value)
    length = int(re.search(r"With data.maxLength: (\d+) it does", str(failure.value))[1])
    shorter = run(tmp_path / "shorter", model_dir, data, limit, data={"maxLength": length})
    assert results.metrics(shorter / "final")[0]["tokens"] > length
    checkpointed = run(
        tmp_path / "checkpointed", model_dir, data, limit, training=training | {"gradientCheckpointing": True}
    )
    assert results.metrics(checkpointed / "final")[0]["tokens"] > 1500


def test_a_model_that_does_not_fit_has_the_same_reason(tiny_model, tiny_data, tmp_path):
    with pytest.raises(JobError, match=r"the weights.* do not fit.* no layout fits") as failure:
        gang.train(tmp_path, tiny_model, tiny_data, partial(set_limit, 2**15), parallel={"processesPerNode": 1})
    assert failure.value.reason == "GpuOutOfMemory"


def note_micro_batch_size(limit, file):
    set_limit(limit)
    gang.before_step(1, lambda trainer: file.write_text(str(trainer.train_step.batcher.max_tokens)))


@gpus.simulated_only
def test_memory_that_does_not_grow_with_tokens_does_not_hold_the_micro_batch_down(saved, tiny_data, tmp_path):
    """ZeRO-2's bucket takes 128 MiB in every backward pass, which is over half of what is free."""
    sections = {
        "training": {"maxSteps": 1, "globalBatchSize": 11},
        "parallel": {"processesPerNode": 1, "strategy": "deepspeed"},
    }
    before = partial(note_micro_batch_size, 200 * 2**20, tmp_path / "tokens")
    gang.train(tmp_path, saved("llama"), tiny_data, before, **sections)
    assert int((tmp_path / "tokens").read_text()) == 2048
