"""Options that need more together than each does alone, against plain transformers and peft."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.kit import gang, reference, results, tiny
from tests.kit.gang import TRAINING, layout
from tests.kit.train_model import PADDED, load_train_model, loss_of
from tunelet import Client
from tunelet_api.reasons import JobError
from tunelet_cli.results.fetch import find
from tunelet_cli.results.generate import Options, generate
from tunelet_cli.terminal import printable
from tunelet_data.example import Example
from tunelet_model.checkpoint import reader, writer
from tunelet_model.checkpoint.flat_shard import FlatShard

pytestmark = pytest.mark.slow


def dequantized(model_dir, bits):
    """Returns a plain model with the rounded weights. peft's own DoRA fails on 8-bit layers on a CPU."""
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(load_in_4bit=bits == 4, load_in_8bit=bits == 8, llm_int8_threshold=0.0, **nf4)
    return reference.base(model_dir, quantization_config=config, device_map="cpu").dequantize()


@pytest.mark.parametrize(("bits", "name", "processes"), [(8, "ddp", 1), (4, "zero3", 2)])
def test_dora_on_quantized_layers(bits, name, processes, tiny_model, tiny_data, tmp_path):
    plain = reference.adapted(dequantized(tiny_model, bits), tmp_path / "start", use_dora=True)
    sections = {
        "model": {"quantization": {"bits": bits}},
        "lora": {"dora": True, "initFrom": str(tmp_path / "start")},
        "parallel": layout(name, processes),
    }
    final = gang.train(tmp_path, tiny_model, tiny_data, **sections) / "final"
    results.assert_same_steps(results.metrics(final), reference.fit(plain, tiny.conversations(), TRAINING))
    results.assert_same_adapter(results.tensors(final), reference.adapter_of(plain))


def test_generate_answers_with_dora_on_8_bit_layers(tiny_model, tiny_data, tmp_path, capsys):
    out = gang.train(tmp_path, tiny_model, tiny_data, model={"quantization": {"bits": 8}}, lora={"dora": True})
    plain = PeftModel.from_pretrained(dequantized(tiny_model, 8), out / "final")
    chat = [{"role": "user", "content": "red"}]
    prompt = tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = plain.generate(**prompt, max_new_tokens=3, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    capsys.readouterr()

    generate(find(str(out), Client(), False, None, None), ["red"], None, Options(None, 3, 0, False, False, None))

    assert capsys.readouterr().out == printable(tiny.tokenizer().decode(tokens, skip_special_tokens=True)) + "\n"


def test_all_biases_beside_saved_modules_that_have_one(saved, tiny_data, tmp_path):
    model_dir = saved("gpt2")
    modules = ["ln_1", "ln_f"]
    options = {"bias": "all", "modules_to_save": modules, "fan_in_fan_out": True}
    plain = reference.adapted(reference.base(model_dir), tmp_path / "start", **options)
    lora = {"bias": "all", "modulesToSave": modules, "initFrom": str(tmp_path / "start")}

    out = gang.train(tmp_path, model_dir, tiny_data, lora=lora, output={"merged": True}, parallel=layout("zero3", 2))

    results.assert_same_steps(results.metrics(out / "final"), reference.fit(plain, tiny.conversations(), TRAINING))
    batch = reference.inputs(plain, tiny.conversations()[:3])
    adapted = PeftModel.from_pretrained(reference.base(model_dir), out / "final")
    for model in (adapted, AutoModelForCausalLM.from_pretrained(out / "merged")):
        torch.testing.assert_close(model(**batch).logits, plain(**batch).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("lora", [{"bias": "all"}, {"modulesToSave": ["wte"]}], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_layer_norm_takes_mixed_dtypes_on_a_cpu(dtype, lora, saved):
    model_dir = saved("gpt2", initializer_range=0.05)
    ids = torch.arange(6, 46)
    example = Example(ids.int().numpy(), (ids > 6).numpy())

    loss = loss_of(load_train_model(model_dir, model={"dtype": dtype}, lora=lora), PADDED, [example])

    expected = reference.base(model_dir)(ids[None], labels=ids[None]).loss
    assert loss.item() / (len(ids) - 1) == pytest.approx(expected.item(), rel=2e-3)


def test_the_names_that_release_0_1_0_gave_such_a_bias_still_load(tmp_path):
    names = {"ln_f.original_module.bias": 1.0, "ln_f.modules_to_save.bias": 2.0}
    prefixes = ("parameters", "exp_avg")
    stored = {f"{prefix}/{name}": torch.full([3], value) for name, value in names.items() for prefix in prefixes}
    writer.save({name: FlatShard.whole(tensor) for name, tensor in stored.items()}, tmp_path)
    moment = torch.zeros(3)

    reader.load({"exp_avg/ln_f.bias": FlatShard.whole(moment)}, tmp_path)

    tensors = reader.StoredTensors(tmp_path)
    assert moment.tolist() == [2, 2, 2]
    assert tensors.names == ["ln_f.bias"]
    assert tensors.read("ln_f.bias").tolist() == [2, 2, 2]


def test_a_lora_rank_that_fits_no_memory_is_refused(tiny_model, tiny_data, tmp_path):
    with pytest.raises(JobError, match="rank 2147483647 fits in memory"):
        gang.staged(tmp_path, tiny_model, tiny_data, lora={"rank": 2**31 - 1})
