"""Reading a job's results as a user would, with none of our code."""

import hashlib
import json
import warnings

import pytest


def tensors(folder):
    from safetensors.torch import load_file

    return load_file(folder / "adapter_model.safetensors")


def all_tensors(folder):
    from safetensors.torch import load_file

    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def card_code(folder):
    return (folder / "README.md").read_text().split("```")[1].removeprefix("python")


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_same_adapter(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() < 1e-3 * tensor.norm(), name


def assert_same_changes(actual, expected, start):
    """Compares the changes since `start`, for weights that training moves only a little."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= 1e-2 * (tensor - start[name]).norm(), name


def assert_same_steps(actual, expected, rel=1e-4):
    assert [line["step"] for line in actual] == list(range(1, len(expected) + 1))
    for ours, theirs in zip(actual, expected, strict=True):
        theirs = {name: value for name, value in theirs.items() if name != "seconds"}
        assert {name: ours.get(name) for name in theirs} == pytest.approx(theirs, rel=rel)


def assert_complete(folder):
    """Asserts that a folder holds exactly the files of its manifest.json, with their checksums."""
    files = json.loads((folder / "manifest.json").read_text())["files"]
    contents = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "manifest.json"}
    assert {name: (file["size"], file["sha256"]) for name, file in files.items()} == {
        name: (len(content), hashlib.sha256(content).hexdigest()) for name, content in contents.items()
    }


def load_strictly(model_dir, folder):
    """Loads an adapter with peft, and compares its tensors with the file's: peft is silent about unexpected keys."""
    from peft import PeftModel, get_peft_model_state_dict
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model_dir)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = PeftModel.from_pretrained(base, folder)
    loaded = get_peft_model_state_dict(model, save_embedding_layers=False)
    stored = tensors(folder)
    assert loaded.keys() == stored.keys()
    for name, tensor in stored.items():
        assert loaded[name].equal(tensor), name
        assert tensor.any(), name
    return model


def master(checkpoint, name, shape, prefix="parameters"):
    """Reads a float32 master weight or Adam moment from a checkpoint, with torch's own reader."""
    import torch
    import torch.distributed.checkpoint as dcp

    state = {f"{prefix}/{name}": torch.empty(shape)}
    dcp.load(state, checkpoint_id=checkpoint, no_dist=True)
    return state[f"{prefix}/{name}"]
