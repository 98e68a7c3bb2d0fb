"""Every layout against one rank, on a model with latent attention, shared experts, and experts that get no token."""

import gc
import json
import os
import socket
import time
import weakref
from contextlib import nullcontext
from functools import cache, partial

import psutil
import pytest
import torch

from tests.kit import gang, reference, results, tiny
from tests.kit.gang import TRAINING, layout
from tunelet_api.reasons import JobError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]

FAMILY = "deepseek_v3"
METHODS = {"lora": {"lora": {"experts": True, "rank": 3}}, "full": {"method": "full"}}
# ZeRO-3 and `fsdp+ep2` run on two ranks below, with activation checkpointing. test_methods.py runs ZeRO-3, FSDP and
# both forms of expert parallelism on two ranks without it.
LAYOUTS = [("ddp", 2), ("zero1", 2), ("zero2", 2), ("zero2+offload", 3), ("fsdp", 3), ("ddp+ep2", 4), ("fsdp+ep2", 4)]
LAYOUTS += [("ddp+cp4", 4), ("fsdp+ep2+cp2", 4)]


@pytest.fixture(scope="module")
def run(saved, tiny_data, tmp_path_factory):
    validation = tmp_path_factory.mktemp("data") / "validation.jsonl"
    validation.write_text("".join(tiny_data.read_text().splitlines(keepends=True)[:7]))
    evaluated = {"data": {"validation": [str(validation)]}, "evaluation": {"everySteps": 2, "exactMatch": True}}

    def run(folder, method, **sections):
        return gang.train(folder, saved(FAMILY), tiny_data, **evaluated, **METHODS[method], **sections) / "final"

    return run


@pytest.fixture(scope="module")
def assert_as_one_rank(run, saved, tmp_path_factory):
    one_rank = cache(lambda method: run(tmp_path_factory.mktemp(method), method))

    def check(final, method):
        steps = results.metrics(one_rank(method))
        assert any(step["gradNorm"] > 1 for step in steps), "clipping is part of the comparison"
        results.assert_same_steps(results.metrics(final), steps)
        actual = results.all_tensors(final)
        expected = results.all_tensors(one_rank(method))
        if method == "lora":
            results.assert_same_adapter(actual, expected)
        else:
            results.assert_same_changes(actual, expected, results.all_tensors(saved(FAMILY)))

    return check


def test_the_model_leaves_half_of_a_layers_experts_without_a_token(saved):
    model = reference.base(saved(FAMILY))
    chosen = set()
    experts = model.model.layers[-1].mlp.experts
    experts.register_forward_pre_hook(lambda _, inputs: chosen.update(inputs[1].flatten().tolist()))
    with torch.no_grad():
        model(**reference.inputs(model, tiny.conversations()))
    assert chosen == {0, 1}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("name", "processes"), LAYOUTS)
def test_a_layout_learns_what_one_rank_learns(run, assert_as_one_rank, method, name, processes, tmp_path):
    assert_as_one_rank(run(tmp_path, method, parallel=layout(name, processes)), method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["zero3", "fsdp+ep2", "zero3+cp2"])
def test_activation_checkpointing_and_flash_attention_change_nothing(run, assert_as_one_rank, method, name, tmp_path):
    training = TRAINING | {"gradientCheckpointing": True}
    final = run(tmp_path, method, parallel=layout(name, 2), training=training, model={"attention": "flash"})
    assert_as_one_rank(final, method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "layouts",
    [
        [("ddp+ep2", 2), ("ddp", 1)],
        [("fsdp", 3), ("zero2", 2), ("zero3+offload", 3), ("fsdp+ep2", 2), ("zero3", 2)],
        [("zero2+cp2", 2), ("ddp", 1), ("fsdp+cp2", 2)],
    ],
    ids=["from expert parallel", "through every strategy", "from and into context parallel"],
)
def test_a_checkpoint_resumes_under_any_other_layout(run, assert_as_one_rank, method, layouts, tmp_path):
    """The stops at even steps come before their evaluation, which the next attempt then runs."""
    for step, (name, processes) in enumerate(layouts[:-1], 1):
        final = run(tmp_path, method, parallel=layout(name, processes), before=partial(gang.stop_after, step))
        assert not final.exists()
    assert_as_one_rank(run(tmp_path, method, parallel=layout(*layouts[-1])), method)


def record_last_step(file):
    """In a worker: writes the events of each of rank 0's backward passes in the last step to the file.

    An event is a collective of gradients with the ranks that take part, or the gradient of the embedding's output.
    """
    passes = []
    events = []

    def recording(name):
        collective = getattr(torch.distributed, name)

        def recorded(*arguments, group=None, **options):
            ranks = torch.distributed.get_process_group_ranks(group or torch.distributed.group.WORLD)
            events.append(f"{name.removesuffix('_single')} {ranks}")
            return collective(*arguments, group=group, **options)

        setattr(torch.distributed, name, recorded)

    def watch_embedding(_module, _inputs, output):
        if output.requires_grad:
            output.register_hook(lambda _grad: events.append("embedding"))

    def record(trainer):
        strategy = trainer.train_step.strategy
        backward = strategy.backward

        def recorded(*arguments, **options):
            events.clear()
            backward(*arguments, **options)
            passes.append(list(events))
            file.write_text(json.dumps(passes))

        strategy.backward = recorded
        recording("all_reduce")
        recording("reduce_scatter_single")
        trainer.train_step.train_model.model.get_input_embeddings().register_forward_hook(watch_embedding)

    if os.environ["RANK"] == "0":
        gang.before_step(TRAINING["maxSteps"], record)


@pytest.mark.parametrize(
    ("method", "name", "memory", "settings", "between_micro_batches"),
    [
        ("lora", "fsdp", 2**34, {}, set()),
        ("full", "fsdp+ep2", None, {"hybridShard": True}, {"reduce_scatter [0, 1]", "embedding"}),
    ],
    ids=["with memory to spare", "on request"],
)
def test_hsdp_sends_gradients_between_nodes_only_in_the_last_backward_pass(
    run, assert_as_one_rank, method, name, memory, settings, between_micro_batches, tmp_path
):
    parallel = layout(name, 2, nodes=2, **settings)
    before = partial(record_last_step, tmp_path / "passes")
    training = TRAINING | {"microBatchTokens": 100}
    final = run(tmp_path, method, parallel=parallel, training=training, before=before, memory=memory)
    assert_as_one_rank(final, method)

    *earlier, last = json.loads((tmp_path / "passes").read_text())
    assert earlier
    assert {event for events in earlier for event in events} == between_micro_batches
    assert set(last) - {"embedding"} == {"reduce_scatter [0, 1]", "all_reduce [0, 2]"}


def delay_the_heads_gradient(trainer):
    """On rank 1, makes the embedding's output depend on the head, whose gradient is then the last to arrive."""
    model = trainer.train_step.train_model.model
    if trainer.world.rank == 1:
        embedding = model.get_input_embeddings()
        embedding.register_forward_hook(lambda _module, _inputs, output: output + 0 * model.lm_head.weight.sum())


def record_with_a_late_gradient(file):
    gang.before_step(2, delay_the_heads_gradient)
    record_last_step(file)


def test_full_ddp_all_reduces_during_the_last_backward_pass_and_loses_no_late_gradient(
    run, assert_as_one_rank, tmp_path
):
    before = partial(record_with_a_late_gradient, tmp_path / "passes")
    assert_as_one_rank(run(tmp_path, "full", parallel=layout("ddp", 2), before=before), "full")

    *earlier, last = json.loads((tmp_path / "passes").read_text())
    assert earlier
    assert all(events == ["embedding"] for events in earlier)
    assert last == ["all_reduce [0, 1]", "all_reduce [0, 1]", "embedding"]  # Two of the three layers.


def watch_gathered_weights(trainer):
    """Notes the storage of each frozen weight as its module runs, and fails if one outlives the forward pass."""
    train_step = trainer.train_step
    in_layers = {module for name, module in train_step.train_model.named_modules() if ".layers." in name}
    used = []

    def note(module, _inputs, _output):
        if module in in_layers:
            matrices = (p for p in module.parameters(recurse=False) if not p.requires_grad and p.numel() > 200)
            used.extend(weakref.ref(matrix.untyped_storage()) for matrix in matrices)

    def count_kept():
        gc.collect()
        storages = [weak() for weak in used]
        return sum(storage is not None and storage.nbytes() > 0 for storage in storages)

    def checked(forward_passes):
        for sums in forward_passes:
            kept = count_kept()
            assert used
            assert not kept, f"{kept} of {len(used)} gathered weights are kept"
            used.clear()
            yield sums

    torch.nn.modules.module.register_module_forward_hook(note)
    forward_backward = train_step.forward_backward
    train_step.forward_backward = lambda passes, *arguments: forward_backward(checked(passes), *arguments)


@pytest.mark.parametrize("name", ["zero3", "fsdp", "ddp"])
def test_gathered_experts_and_4_bit_weights_are_not_kept_for_the_backward_pass(name, saved, tiny_data, tmp_path):
    parallel = layout(name, 2)
    if name == "zero3":  # By default it may keep a billion values for their next use.
        parallel["deepspeed"]["config"]["zero_optimization"] |= {
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": 0,
        }
    sections = {"model": {"quantization": {}}, "parallel": parallel, "training": TRAINING | {"maxSteps": 2}}
    # DDP shards nothing, and so shows that the check can fail.
    outcome = pytest.raises(JobError, match="are kept") if name == "ddp" else nullcontext()
    with outcome:
        gang.train(
            tmp_path, saved("mixtral"), tiny_data, partial(gang.before_step, 1, watch_gathered_weights), **sections
        )


def rank_1_goes_silent():
    def vanish(_trainer):
        """Its connections break, and torchrun sees no exit."""
        for connection in psutil.Process().net_connections():
            if connection.status == psutil.CONN_ESTABLISHED:
                socket.fromfd(connection.fd, connection.family, connection.type).shutdown(socket.SHUT_RDWR)
        time.sleep(60)

    if os.environ["RANK"] == "1":
        gang.before_step(1, vanish)


@pytest.mark.parametrize("name", ["zero3", "fsdp", "ddp+ep2"])
def test_a_peer_that_goes_away_within_a_pass_is_no_crash_of_this_rank(run, name, tmp_path):
    with pytest.raises(JobError) as failure:
        run(tmp_path, "lora", parallel=layout(name, 2), before=rank_1_goes_silent)
    assert failure.value.reason == "PeerLost"
