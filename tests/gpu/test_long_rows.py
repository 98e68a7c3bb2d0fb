"""The tiled MLP and activation offloading: they change no result, and let a longer row train."""

import gc
import json
from functools import partial

import numpy as np
import pytest
import torch

from tests.kit import gang, gpus, reference, results
from tests.kit.gang import TRAINING
from tests.kit.train_model import gradient_of, load_train_model, loss_of, perturb, probe, trainable_parameters
from tunelet_api.reasons import JobError
from tunelet_data.example import Example
from tunelet_model.activation_offloading import offload_activations
from tunelet_model.tiled_mlp import tile_mlps
from tunelet_trainer.planner.long_rows import NEITHER, LongRows

pytestmark = pytest.mark.slow

FLOAT32 = {"dtype": "float32"}
CHECKPOINTING = {"gradientCheckpointing": True}
ROW = [Example(np.arange(3, 103, dtype=np.int32), np.arange(100) > 0)]


def write_rows(folder, lengths):
    """Returns a data file with answers of these lengths, and its conversations."""
    text = "north red seven green " * 100
    chats = [
        [{"role": "user", "content": str(length)}, {"role": "assistant", "content": text[:length]}]
        for length in lengths
    ]
    path = folder / "train.jsonl"
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path, chats


def choose(choice):
    """In a worker: takes the planner's place."""
    from tunelet_trainer.planner import plan

    plan.choose_long_rows = lambda *_: choice


def fail_one_allocation(trainer):
    from simulated_cuda import device

    if trainer.world.rank == 1:
        device.fail_allocation(after=400)


def use_both():
    choose(LongRows(tiled_mlp=True, offloading=True))
    if gpus.IS_SIMULATED:
        gang.before_step(1, fail_one_allocation)


@pytest.mark.parametrize(("name", "method"), [("fsdp", "full"), ("zero2", "full"), ("zero3", "lora")])
def test_ranks_with_unequal_tokens_learn_as_plain_transformers_does(name, method, tiny_model, tmp_path):
    """A tile has 32 tokens. In step 1 one rank runs out of memory, and in step 2 one has no example."""
    data, chats = write_rows(tmp_path, [3, 9, 30, 45, 80])
    training = TRAINING | CHECKPOINTING | {"maxSteps": 2, "globalBatchSize": 4}
    sections = {"model": FLOAT32, "method": method, "training": training, "parallel": gpus.layout(name, 2)}
    plain = reference.base(tiny_model)
    if method == "lora":
        plain = reference.adapted(plain, tmp_path / "start")
        sections["lora"] = {"initFrom": str(tmp_path / "start")}

    report = gang.run(tmp_path, tiny_model, data, use_both, **sections)

    results.assert_same_steps(results.metrics(tmp_path / "out/final"), reference.fit(plain, chats, training))
    assert any("ran out of memory" in notice for notice in report.notices) == gpus.IS_SIMULATED


def limit_memory(choice=None):
    torch.cuda.set_per_process_memory_fraction(24 * 2**20 / torch.cuda.get_device_properties(0).total_memory)
    if choice is not None:
        choose(choice)


@gpus.simulated_only
def test_a_row_that_checkpointing_alone_cannot_fit_trains(saved, tmp_path):
    model_dir = saved("llama", hidden_size=64, intermediate_size=4096, initializer_range=0.05)
    data, chats = write_rows(tmp_path, [400])
    plain = reference.adapted(reference.base(model_dir), tmp_path / "start")
    training = TRAINING | CHECKPOINTING | {"maxSteps": 2, "globalBatchSize": 1}
    sections = {
        "model": FLOAT32,
        "lora": {"initFrom": str(tmp_path / "start")},
        "training": training,
        "parallel": {"processesPerNode": 1},
    }
    with pytest.raises(JobError, match=r"One example of 4\d\d tokens does not fit"):
        gang.train(tmp_path / "without", model_dir, data, partial(limit_memory, NEITHER), **sections)

    final = gang.train(tmp_path / "planned", model_dir, data, limit_memory, **sections) / "final"

    results.assert_same_steps(results.metrics(final), reference.fit(plain, chats, training))
    results.assert_same_adapter(results.tensors(final), reference.adapter_of(plain))


def probed(model_dir, **sections):
    sections = {"model": FLOAT32, "training": CHECKPOINTING} | sections
    model = perturb(load_train_model(model_dir, torch.device("cuda", 0), **sections), 0.02)
    return model, probe(model)


@pytest.mark.parametrize(("family", "lora"), [("llama", {"dora": True}), ("deepseek_v3", {}), ("gpt2", {})])
def test_both_keep_the_gradient(family, lora, saved):
    model, plan = probed(saved(family), lora=lora)
    expected = gradient_of(model, plan, ROW)
    model.zero_grad()
    tile_mlps(model.model)
    offload_activations(model.model)
    assert (gradient_of(model, plan, ROW) - expected).norm() < 1e-5 * expected.norm()


def test_with_dropout_the_gradient_is_that_of_the_loss(tiny_model):
    """A tile that drew other masks when it is recomputed would give another slope."""
    model, plan = probed(tiny_model, lora={"dropout": 0.5, "targets": ["gate_proj", "up_proj", "down_proj"]})
    tile_mlps(model.model)
    offload_activations(model.model)
    torch.manual_seed(1)
    slope = gradient_of(model, plan, ROW).norm().item()

    def loss_after_moving(distance):
        for parameter in trainable_parameters(model):
            parameter.data += distance / slope * parameter.grad
        torch.manual_seed(1)
        return loss_of(model, plan, ROW).item()

    rise = loss_after_moving(1e-3) - loss_after_moving(-2e-3)
    assert rise / 2e-3 == pytest.approx(slope, rel=2e-3)


@gpus.simulated_only
def test_offloading_frees_each_layers_input_and_never_makes_the_host_wait(tiny_model):
    from simulated_cuda import host

    def held_and_syncs():
        gc.collect()
        host.reset_counters()
        before = torch.cuda.memory_allocated()
        loss = loss_of(model, plan, ROW)
        held = torch.cuda.memory_allocated() - before
        loss.backward()
        return held, host.syncs.total()

    model, plan = probed(tiny_model)
    held, syncs = held_and_syncs()
    offload_activations(model.model)
    held_offloading, syncs_offloading = held_and_syncs()
    layers, tokens, width = 2, 99, 32
    assert held - held_offloading >= layers * tokens * width * 4
    assert syncs_offloading == syncs
