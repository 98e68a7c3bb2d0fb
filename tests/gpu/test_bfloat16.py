"""In bfloat16, a gradient may be at most 1.5 times as far from float32's as that of plain transformers and peft.

A job's gradient is read from its checkpoint: after one step without clipping, Adam's first moment is a tenth of it.
"""

import json
import random
from copy import deepcopy

import pytest
import torch

from tests.kit import gang, gpus, reference, results, tiny

pytestmark = pytest.mark.slow

LIMIT = 1.5
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "in_proj_qkv", "out_proj"]
MODELS = {
    "llama": {"hidden_size": 64},
    # Every token goes to every expert, or one route that rounding changes would outweigh all else.
    "mixtral": {"hidden_size": 64, "num_experts_per_tok": 4},
    "qwen3_5_text": {
        "hidden_size": 64,
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def gradients(model, chats, dtype):
    """Returns the gradients of transformers' Trainer: under autocast, with trainable weights in float32."""
    model = deepcopy(model)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    model.to("cpu" if dtype == torch.float32 else "cuda")
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
        loss = model(**reference.inputs(model, chats)).loss
    loss.backward()
    trained = {name: parameter.grad.cpu() for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {name.removeprefix("base_model.model.").replace(".default", ""): grad for name, grad in trained.items()}


def distance(ours, exact):
    differences = torch.cat([(ours[name] - gradient).flatten() for name, gradient in exact.items()])
    return float(differences.norm() / torch.cat([gradient.flatten() for gradient in exact.values()]).norm())


def errors(folder, model_dir, chats, method, **sections):
    """Returns how far the job's gradient is from float32's, and how far the reference's is."""
    plain = reference.base(model_dir, attn_implementation="sdpa")
    if method == "lora":
        plain = reference.adapted(
            plain, folder / "start", target_modules=LINEAR[:4] if model_dir.name == "mixtral" else LINEAR
        )
        sections["lora"] = {
            "targets": sorted(plain.peft_config["default"].target_modules),
            "initFrom": str(folder / "start"),
        }
    data = folder / "train.jsonl"
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    training = {"maxSteps": 1, "globalBatchSize": len(chats), "maxGradNorm": 0} | sections.pop("training", {})
    out = gang.train(folder, model_dir, data, method=method, training=training, model={"dtype": "bfloat16"}, **sections)

    exact = gradients(plain, chats, torch.float32)
    checkpoint = out / "checkpoints/step-00000001"
    ours = {name: 10 * results.master(checkpoint, name, grad.shape, "exp_avg") for name, grad in exact.items()}
    return distance(ours, exact), distance(gradients(plain, chats, torch.bfloat16), exact)


def assert_near(ours, theirs, check, record_property):
    record_property(f"bfloat16: {check}", f"gradient {ours:.2%} from float32's; the reference's {theirs:.2%}")
    assert ours <= LIMIT * theirs


@pytest.mark.parametrize(
    ("family", "method", "name", "ranks", "sm"),
    [
        ("llama", "lora", "ddp", 1, 80),
        ("llama", "lora", "zero1", 2, 90),
        ("llama", "lora", "zero3", 2, 80),
        ("llama", "lora", "fsdp", 2, 90),
        ("llama", "lora", "fsdp+cp2", 2, 80),
        ("llama", "full", "zero2", 2, 90),
        ("llama", "full", "zero3", 2, 90),
        ("llama", "full", "fsdp", 2, 80),
        ("mixtral", "lora", "fsdp+ep2", 2, 80),
        ("mixtral", "full", "ddp+ep2", 2, 90),
        ("mixtral", "lora", "expertsOnCpu", 1, 90),
        ("qwen3_5_text", "lora", "ddp", 1, 90),
    ],
)
def test_a_layouts_gradient(family, method, name, ranks, sm, tmp_path, capability, record_property):
    capability(sm)
    model_dir = tiny.save_model(tmp_path / family, family, initializer_range=0.1, **MODELS[family])
    parallel = {"processesPerNode": 1, "expertsOnCpu": True} if name == "expertsOnCpu" else gpus.layout(name, ranks)
    sections = {"parallel": parallel, "training": {"microBatchTokens": 400}}
    ours, theirs = errors(tmp_path, model_dir, tiny.conversations(), method, **sections)
    assert_near(ours, theirs, f"{family}, {method}, {name}", record_property)


@pytest.mark.parametrize("sm", [80, 90])
def test_256_examples_behind_one_prompt(sm, tmp_path, capability, record_property):
    capability(sm)
    rng = random.Random(0)
    system = {"role": "system", "content": "Sort it."}
    # The answers begin alike, so the first supervised tokens are shared too.
    answers = [f"is {''.join(rng.choices('abcdefgh', k=3))}" for _ in range(256)]
    chats = [[system, {"role": "user", "content": "?"}, {"role": "assistant", "content": text}] for text in answers]
    model_dir = tiny.save_model(tmp_path / "model", initializer_range=0.1, **MODELS["llama"])
    sections = {"parallel": {"processesPerNode": 1}, "training": {"microBatchTokens": 16384}}
    ours, theirs = errors(tmp_path, model_dir, chats, "lora", **sections)
    assert_near(ours, theirs, "256 examples behind one prompt", record_property)
