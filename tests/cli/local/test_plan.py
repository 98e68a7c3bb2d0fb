"""`tunelet plan`, and the same check in `stage`. benchmarks/plan.py validates the estimates against real runs."""

import re

import pytest
import torch
from transformers import AutoConfig

from tests.kit import gang, mixes, reference, tiny
from tests.kit.local import write_job
from tests.kit.manifests import spec_of
from tunelet_api.spec.values import amount
from tunelet_cli.local.plan import show
from tunelet_cli.manifest import UserError, load_job
from tunelet_model.base import trainable_meta_model
from tunelet_model.train_model import TrainModel
from tunelet_trainer.planner.estimate import estimate
from tunelet_trainer.planner.sizes import sizes_of

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A fifth of the layers of Llama 3 70B, and no weights."""
    folder = tmp_path_factory.mktemp("large")
    AutoConfig.for_model("llama", vocab_size=128256, num_hidden_layers=16, **LLAMA_70B).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def plan(tiny_data, tmp_path, capsys):
    def plan(model, gpu_memory=None, **sections):
        return show(load_job(write_job(tmp_path, model, tiny_data, **sections)), gpu_memory), capsys.readouterr().out

    return plan


def test_steps_tokens_and_parameters_are_those_of_a_plain_loop(plan, tiny_model):
    code, text = plan(tiny_model, training=gang.TRAINING)
    model = reference.adapted(reference.base(tiny_model))
    tokens = sum(step["tokens"] for step in reference.fit(model, tiny.conversations(), gang.TRAINING))
    trained, total = model.get_nb_trainable_parameters()
    assert code == 0
    assert re.findall(r"(?:Steps|Tokens) +([\d,]*\d)", text) == ["5", f"{tokens:,}"]
    assert f"{total:,} parameters, {trained:,} of them trained" in text


def test_the_steps_and_tokens_of_a_mix_count_its_repeats(plan, tiny_model, tmp_path):
    data = mixes.three_sources(tmp_path, repeats=(2, 3, 1))
    _, text = plan(tiny_model, data=data, training={"epochs": 1, "globalBatchSize": 4})
    chats = mixes.chats("chats") * 2 + mixes.chats("tickets") * 3 + mixes.chats("tasks")
    tokens = sum(map(len, tiny.tokenizer().apply_chat_template(chats).input_ids))
    assert re.findall(r"(?:Steps|Tokens) +([\d,]*\d)", text) == ["9", f"{tokens:,}"]
    assert re.search(r"tickets +4 +3 +12 +35\.3%", text)


@pytest.mark.parametrize(
    ("gpu_memory", "method", "settings", "expected"),
    [
        ("80Gi", "lora", {}, "within each of 4 nodes (HSDP); gradients are reduced once"),
        ("80Gi", "lora", {"hybridShard": False}, "across all 32 ranks; gradients are reduced once"),
        (None, "lora", {}, "across all 32 ranks; gradients are reduce-scattered after each"),
        ("141Gi", "full", {}, "within each of 4 nodes (HSDP); gradients are reduce-scattered after each"),
        ("48Gi", "full", {}, "across all 32 ranks; gradients are reduce-scattered after each"),
    ],
)
def test_fsdp_communicates_less_only_with_memory_to_spare(plan, large, gpu_memory, method, settings, expected):
    parallel = {"nodes": 4, "strategy": "fsdp"} | settings
    code, text = plan(large, gpu_memory, method=method, parallel=parallel, resources={"limits": {"nvidia.com/gpu": 8}})
    assert code == 0, text
    assert f"Sharding    {expected}" in text


def test_an_example_of_many_sequences_needs_the_memory_of_its_longest(plan, large, tmp_path):
    def planned(turns, **settings):
        file = mixes.write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}])
        data = {"train": [file], "chatTemplate": mixes.REWRITING_TEMPLATE} | settings
        return plan(large, data=data, training={"microBatchTokens": 1})[1]

    turns = mixes.exchange("a" * 100, "b" * 100) * 8
    every_answer = planned(turns)
    last_answer = planned(turns, lossOn="lastAssistant")
    longest = len(tiny.tokenizer(mixes.REWRITING_TEMPLATE).apply_chat_template(turns).input_ids)
    assert f"{longest:,} at most in one sequence" in every_answer
    assert re.findall(r".* activations", every_answer) == re.findall(r".* activations", last_answer)


@pytest.mark.parametrize(
    ("gpus", "sections", "expected"),
    [
        (8, {}, {"parallel.strategy": "fsdp"}),
        (1, {}, {"parallel.strategy": "deepspeed", "parallel.deepspeed.offloadParams": "true"}),
        (8, {"method": "full"}, {"parallel.strategy": "fsdp", "parallel.nodes": "4"}),
    ],
)
def test_a_suggested_layout_fits(plan, large, gpus, sections, expected, tmp_path):
    resources = {"limits": {"nvidia.com/gpu": gpus, "memory": "64Gi"}}
    code, text = plan(large, "32Gi", resources=resources, **sections)
    changes = dict(re.findall(r"^  ([\w.]+): (\w+)$", text, re.MULTILINE))
    assert code == 1, text
    assert expected.items() <= changes.items(), text
    sections = dict(sections)
    for field, value in changes.items():
        *parents, name = field.split(".")
        section = sections
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = int(value) if value.isdigit() else {"true": True}.get(value, value)
    assert plan(large, "32Gi", resources=resources, **sections)[0] == 0


def test_a_row_that_fits_no_gpu_is_shared_by_as_few_as_it_takes(plan, saved, tmp_path):
    model = saved("llama", max_position_embeddings=2**18)
    data = {"train": [mixes.write_jsonl(tmp_path / "a.jsonl", [{"text": "a" * 200_000}])], "maxLength": 2**18}
    sections = {"data": data, "resources": {"limits": {"nvidia.com/gpu": 8}}}

    code, text = plan(model, "256Mi", **sections)
    assert code == 1
    advised = int(re.search(r"parallel.contextParallel: (\d+)", text)[1])

    def code_with(size):
        parallel = {"processesPerNode": 8, "contextParallel": size}
        return plan(model, "256Mi", parallel=parallel, training={"gradientCheckpointing": True}, **sections)[0]

    assert 1 < advised < 8
    assert code_with(advised) == 0
    assert code_with(advised // 2) == 1


def test_a_gpu_of_unknown_size_gets_no_verdict(plan, large):
    code, text = plan(large, resources={"limits": {"nvidia.com/gpu": 1}})
    assert code == 0
    assert "Give --gpu-memory" in text


def test_a_gpu_size_without_a_unit_is_refused(plan, large):
    with pytest.raises(UserError, match="add a unit"):
        plan(large, "80")


def test_stage_warns_before_it_looks_for_weights(large, tiny_data, tmp_path, monkeypatch, caplog):
    small = gang.placement(tmp_path).model_copy(update={"memory": 2**35})
    monkeypatch.setattr(
        gang,
        "placement",
        lambda root, _node: small.model_copy(update={"work_dir": root, "job_file": root / "job.json"}),
    )
    with pytest.raises(Exception, match="has no safetensors weights"):
        gang.staged(tmp_path, large, tiny_data)
    assert re.search(r"needs about 6\d\.\d GiB of memory, and has 28.8 GiB", caplog.text)
    assert re.search(r"It would fit with parallel.nodes: \d+, parallel.strategy: fsdp", caplog.text)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "mixtral", "deepseek_v3"])
def test_the_activations_are_about_what_autograd_keeps(family, method, saved):
    folder = saved(family, num_hidden_layers=8)
    spec = spec_of(method=method, training={"kernels": "none"})
    ids = torch.arange(200)[None]
    meta_model = TrainModel(trainable_meta_model(folder, spec), spec)
    model = reference.base(folder, attn_implementation="sdpa")
    if meta_model.adapter:
        model = reference.adapted(model, r=1, target_modules=meta_model.adapter.config.target_modules)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    kept = {}

    def record(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        output = model(ids, labels=ids, use_cache=False)
    gradients = 2 * output.logits.nbytes  # Of the logits and their log-probabilities.
    expected = gradients + sum(size for address, size in kept.items() if address not in weights)
    estimated = estimate(sizes_of(meta_model), spec, "cpu", 1, [[(200, 200)]])
    assert estimated.activations == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize(
    ("text", "value"), [("80Gi", 80 * 2**30), ("1.5G", 15e8), ("2k", 2000), ("3e2", 300), ("2000m", 2), (4, 4)]
)
def test_a_quantity_is_read_as_kubernetes_reads_it(text, value):
    assert amount(text) == value


def test_a_pair_is_planned_as_one_micro_batch_after_a_reference_pass(large, tmp_path, capsys):
    def activations(row, **sections):
        rows = mixes.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", **row}] * 2)
        show(load_job(write_job(tmp_path, large, rows, training={"microBatchTokens": 100}, **sections)), "80Gi")
        printed = capsys.readouterr().out
        return float(re.search(r"([\d.]+) GiB  activations", printed)[1]), printed

    one, _ = activations({"completion": "a" * 1500})
    both, printed = activations({"chosen": "a" * 1500, "rejected": "b" * 1500}, objective={"type": "dpo"})
    assert both > 1.5 * one
    assert "the reference takes a forward pass over 6,040 tokens" in printed


@pytest.mark.parametrize(
    ("gpu_memory", "host_memory", "expected"),
    [
        ("400Gi", "200Gi", None),
        ("84Gi", "200Gi", "a tiled MLP"),
        ("64Gi", "200Gi", "a tiled MLP and activations offloaded to the host"),
        ("64Gi", "23Gi", "a tiled MLP"),  # It would do, if the rank itself needed none.
    ],
)
def test_a_long_row_gets_a_tiled_mlp_and_then_offloading(plan, large, tmp_path, gpu_memory, host_memory, expected):
    rows = tmp_path / "long.jsonl"
    rows.write_text(f'{{"prompt": "{"a" * 65000}", "completion": "b"}}\n')
    sections = {
        "data": {"train": [str(rows)], "maxLength": 2**16},
        "training": {"gradientCheckpointing": True},
        "resources": {"limits": {"nvidia.com/gpu": 1, "memory": host_memory}},
    }
    _, text = plan(large, gpu_memory, **sections)
    assert re.findall(r"Long rows +(.*)", text) == ([expected] if expected else [])
    host = sum(map(float, re.findall(r"Host memory ([\d.]+) GiB", text)))
    layer_inputs = 16 * 65000 * 8192 * 2 / 2**30
    assert host == pytest.approx(layer_inputs if "offloaded" in text else 0, rel=0.01)
