"""Reading a job's results as a user would, with none of our code."""

import hashlib
import json
import warnings


def tensors(folder):
    from safetensors.torch import load_file

    return load_file(folder / "adapter_model.safetensors")


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_same_adapter(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() < 1e-3 * tensor.norm(), name


def assert_whole(folder):
    files = json.loads((folder / "manifest.json").read_text())["files"]
    contents = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "manifest.json"}
    assert files == {
        name: {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in contents.items()
    }


def load_strictly(model_dir, folder):
    """peft warns of missing keys but not of unexpected ones, so the loaded tensors are held against the file's."""
    from peft import PeftModel, get_peft_model_state_dict
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model_dir)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = PeftModel.from_pretrained(base, folder)
    loaded, stored = get_peft_model_state_dict(model, save_embedding_layers=False), tensors(folder)
    assert loaded.keys() == stored.keys()
    assert all(loaded[name].equal(tensor) and tensor.any() for name, tensor in stored.items())
    return model
