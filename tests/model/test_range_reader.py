"""Weights that are read by range equal those that the safetensors library reads in place."""

import shutil
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.quantizers.base import SequentialLlama4TextExperts

from tests.kit import families, tiny
from tunelet_api.reasons import JobError
from tunelet_model.base import meta_model
from tunelet_model.fingerprint import fingerprint
from tunelet_model.range_reader import RangeReader
from tunelet_model.ranged_safetensors import open_ranged
from tunelet_model.weights import StoredWeights
from tunelet_pod.mounts import MAX_READ_BYTES, ByteRange, mount, read_ahead


@dataclass
class CountingFile:
    content: bytes
    reads: list = field(default_factory=list)

    @property
    def size(self):
        return len(self.content)

    def read(self, start, length):
        self.reads.append(length)
        return self.content[start : start + length]


def mounted_copy(model, target):
    """Copies a model without its weights, and mounts those. Returns them."""
    shutil.copytree(model, target, ignore=shutil.ignore_patterns("*.safetensors"))
    files = {path.name: CountingFile(path.read_bytes()) for path in model.glob("*.safetensors")}
    mount(target, lambda: files)
    return files


def llama4_with_split_experts(folder):
    """Writes Llama 4 as its FP8 releases store it: each expert as three linear layers, with their scales."""
    model = tiny.model("llama4_text", num_local_experts=4, head_dim=8)
    for layer in model.model.layers:
        layer.feed_forward.experts = SequentialLlama4TextExperts(model.config)
    model.config.quantization_config = {"quant_method": "fp8"}
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if ".experts." in key]:
        tensors[key] = (tensors[key] * 64).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale"] = torch.full((1,), 1 / 64)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


FAMILIES = ("gpt-oss", "kimi-k2", "llama4", "llama-ct-fp8", "qwen-awq", "qwen-gptq", "phi4", "gemma3-4b", "qwen3.5-fp8")
BUILDERS = {name: partial(families.build, name) for name in FAMILIES} | {"llama4-fp8": llama4_with_split_experts}


@pytest.mark.parametrize("family", BUILDERS)
def test_every_read_was_announced_and_gives_the_weight_that_is_read_in_place(family, tmp_path, monkeypatch):
    model_dir = BUILDERS[family](tmp_path / "model")
    (file,) = mounted_copy(model_dir, tmp_path / "mounted").values()
    assert fingerprint(tmp_path / "mounted") == fingerprint(model_dir)
    in_place = StoredWeights(model_dir, meta_model(model_dir), family)
    model = meta_model(tmp_path / "mounted")
    by_range = StoredWeights(tmp_path / "mounted", model, family)
    reads = [(name, slice(1, 3) if ".experts." in name else slice(None)) for name, _ in model.named_parameters()]

    expected = {name: in_place.read(name, torch.float32, experts) for name, experts in reads}

    file.reads.clear()
    monkeypatch.setattr("tunelet_model.range_reader.ALONE", None)  # A read that was not announced would use it.
    with by_range.reading_ahead(reads):
        for name, experts in reads:
            assert by_range.read(name, torch.float32, experts).equal(expected[name]), name
    assert sum(file.reads) < file.size


def test_scalars_empty_tensors_and_tensors_of_several_blocks_are_read(tmp_path):
    tensors = {
        "scalar": torch.tensor(3.5),
        "empty": torch.zeros(0, 3),
        "flags": torch.tensor([True, False, True]),
        "large": torch.randn(MAX_READ_BYTES // 4000 + 7, 1000),
    }
    save_file(tensors, tmp_path / "file")
    stored = CountingFile((tmp_path / "file").read_bytes())
    (file,) = open_ranged(RangeReader({"file": stored}), ["file"])
    for key, expected in load_file(tmp_path / "file").items():
        assert file.get_tensor(key).dtype == expected.dtype
        assert file.get_tensor(key).equal(expected)
    assert file.get_slice("large")[5:9].equal(tensors["large"][5:9])
    assert max(stored.reads) == MAX_READ_BYTES


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-1],
        lambda content: content[:5],
        lambda content: b"version https://git-lfs.github.com/spec/v1\n",
        lambda content: content.replace(b"[262,32]", b"[262,31]"),
        lambda content: content.replace(b'"shape"', b'"shope"'),
        lambda content: content.replace(b'"F32"', b'"F33"'),
    ],
)
def test_a_damaged_file_is_refused_before_any_weight_is_read(damage, tiny_model, tmp_path):
    (file,) = mounted_copy(tiny_model, tmp_path / "mounted").values()
    file.content = damage(file.content)
    with pytest.raises(JobError, match="tiny does not load") as refusal:
        StoredWeights(tmp_path / "mounted", meta_model(tiny_model), "tiny")
    assert refusal.value.reason == "ModelInvalid"


def test_reading_ahead_is_bounded():
    taken = []

    def ranges():
        for index in range(100):
            taken.append(index)
            yield ByteRange("file", index, MAX_READ_BYTES)

    contents = read_ahead({"file": CountingFile(bytes(range(100)))}, ranges(), requests=4)
    for index, content in enumerate(contents):
        assert content[0] == index
        assert len(taken) <= index + 5
