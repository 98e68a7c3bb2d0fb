import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from tests.kit import tiny
from tests.kit.manifests import spec_of
from tunelet_api.reasons import JobError
from tunelet_sidecar.convert import convert
from tunelet_sidecar.verify import verify
from tunelet_trainer import checkpoint
from tunelet_trainer.data.chat import Example
from tunelet_trainer.model.base import load_base, recompute_activations
from tunelet_trainer.model.lora import add_adapter, target_modules
from tunelet_trainer.model.loss import packing_is_safe, summed_loss

CPU = torch.device("cpu")
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
FAMILIES = {
    "llama": {},
    "gpt2": {},  # Conv1D layers, learned positions, and dropout of its own.
    "gemma2": {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0},
    "qwen3_moe": MOE,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2},  # Its layers apply dropout themselves.
}


def examples():
    chance = np.random.RandomState(0)
    return [Example(chance.randint(6, 262, n).astype(np.int32), np.arange(n) >= n // 2) for n in (12, 2, 7)]


def adapted(folder, family, **sections):
    spec = spec_of(**sections)
    model = load_base(tiny.save_model(folder, family, **FAMILIES[family]), spec, CPU)
    packed = packing_is_safe(model)
    return model, add_adapter(model, spec.lora, 0), packed


@pytest.mark.parametrize("family", FAMILIES)
def test_the_export_in_plain_peft_gives_the_loss_that_was_trained_on(family, tmp_path):
    model, adapter, packed = adapted(tmp_path / "base", family)
    for parameter in adapter.parameters.values():
        torch.nn.init.normal_(parameter, std=0.1)
    state = {checkpoint.key(checkpoint.PARAMETERS, name): p.detach() for name, p in adapter.parameters.items()}
    checkpoint.save(state, tmp_path / "checkpoint")
    adapter.config.save_pretrained(tmp_path / "checkpoint")
    convert(tmp_path / "checkpoint", tmp_path / "export")
    verify(tmp_path / "export", tmp_path / "base")

    plain, expected = PeftModel.from_pretrained(tiny.model(family, **FAMILIES[family]), tmp_path / "export"), 0
    for example in examples():
        ids, trained = torch.tensor(example.ids).long()[None], torch.tensor(example.trained)
        expected += plain(input_ids=ids, labels=ids.masked_fill(~trained, -100)).loss.item() * trained.sum().item()
    for layout in {packed, False}:
        assert summed_loss(model, examples(), layout).item() == pytest.approx(expected, rel=1e-5)
    # Packing is given up exactly where it would be wrong.
    assert packed == (summed_loss(model, examples(), True).item() == pytest.approx(expected, rel=1e-5))
    assert packed == (family not in ("bloom", "lfm2"))


def test_the_head_sees_supervised_positions_only(tmp_path):
    model, _, _ = adapted(tmp_path, "llama")
    seen = []
    model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.shape[1]))
    summed_loss(model, examples(), packed=True)
    assert seen == [sum(example.trained.sum() for example in examples())]


def test_an_empty_micro_batch_gives_every_parameter_a_zero_gradient(tmp_path):
    model, adapter, _ = adapted(tmp_path, "llama")
    summed_loss(model, [], packed=True).backward()
    assert all(not parameter.grad.any() for parameter in adapter.parameters.values())


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_gradient_checkpointing_runs_a_layer_twice_and_changes_nothing(family, tmp_path):
    model, _, _ = adapted(tmp_path, family)
    plain, calls = summed_loss(model, examples(), packed=False), []
    recompute_activations(model)
    model.get_decoder().layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    loss = summed_loss(model, examples(), packed=False)
    loss.backward()
    assert (loss, len(calls)) == (plain, 2)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_the_adapters_dropout_is_the_only_chance(dropout, tmp_path):
    model, adapter, _ = adapted(tmp_path, "gpt2", lora={"dropout": dropout})
    for parameter in adapter.parameters.values():
        torch.nn.init.normal_(parameter, std=0.1)
    assert len({summed_loss(model, examples(), False).item() for _ in range(2)}) == (2 if dropout else 1)


def test_a_bfloat16_model_trains_a_float32_adapter(tmp_path):
    model, adapter, packed = adapted(tmp_path, "llama", model={"dtype": "bfloat16"})
    summed_loss(model, examples(), packed).backward()
    assert (packed, model.lm_head.weight.dtype) == (True, torch.bfloat16)
    assert {parameter.grad.dtype for parameter in adapter.parameters.values()} == {torch.float32}


def test_first_values_depend_on_seed_and_name_alone():
    def first_value(seed, targets):
        adapter = add_adapter(tiny.model(), spec_of(lora={"targets": targets}).lora, seed)
        return adapter.parameters["model.layers.1.self_attn.v_proj.lora_A.weight"]

    assert first_value(0, ["v_proj"]).equal(first_value(0, ["all-linear"]))
    assert not first_value(0, ["v_proj"]).equal(first_value(1, ["v_proj"]))


def test_all_linear_leaves_out_head_routers_and_experts_and_an_unknown_name_warns(caplog):
    names = target_modules(tiny.model("qwen3_moe", **MOE), ["all-linear", "proj"])
    assert {name.rpartition(".")[2] for name in names} == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert "'proj' matches no layer" in caplog.text


def test_a_model_that_lacks_a_weight_is_refused(tmp_path):
    file = tiny.save_model(tmp_path) / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items() if name != "model.norm.weight"}, file)
    with pytest.raises(JobError, match=r"lacks 1 of the weights .* model.norm.weight"):
        load_base(tmp_path, spec_of(), CPU)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "is missing"),
        (lambda tensors, name: tensors.update({f"module.{name}": torch.ones(1)}), "is unexpected"),
        (lambda tensors, name: tensors.update({name: torch.ones(0)}), "has the shape"),
        (lambda tensors, name: tensors[name].fill_(torch.nan), "not finite"),
    ],
)
def test_a_faulty_export_is_caught(damage, message, tmp_path):
    _, adapter, _ = adapted(tmp_path / "base", "llama")
    tensors = {f"base_model.model.{name}": parameter.detach() for name, parameter in adapter.parameters.items()}
    damage(tensors, min(tensors))
    adapter.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(JobError, match=message):
        verify(tmp_path, tmp_path / "base")
