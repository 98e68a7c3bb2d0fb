"""A job on a published family, and the same training in plain transformers and peft on its unquantized twin."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from tests.kit import families, gang, reference, results, tiny
from tests.kit.quantized import dequantized_copy

_TARGETS = ("in_proj", "q_proj", "v_proj")
_STACKS = ("experts.gate_up_proj", "experts.up_proj", "experts.down_proj")
IDS = torch.arange(6, 60)[None]


def load_published(name, folder):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return getattr(transformers, families.SERVED_AS[name]).from_pretrained(folder, **plain)


@dataclass(frozen=True)
class Release:
    """What plain peft learns on a family, with LoRA on its attention, its Mamba layers and its experts."""

    name: str
    folder: Path
    twin: Path
    lora: dict
    steps: list
    adapter: dict
    logits: torch.Tensor

    @classmethod
    def train(cls, name, scratch):
        folder = families.build(name, scratch / "base")
        base = load_published(name, dequantized_copy(folder, scratch / "twin"))
        layers = [path for path, _ in base.named_modules() if path.endswith(_TARGETS) and "vision" not in path]
        stacks = [path for path, _ in base.named_parameters() if path.endswith(_STACKS)]
        plain = reference.adapted(base, scratch / "start", r=4, target_modules=layers, target_parameters=stacks or None)
        targets = sorted({path.rpartition(".")[2] for path in layers})
        lora = {"rank": 4, "targets": targets, "experts": bool(stacks), "initFrom": str(scratch / "start")}
        steps = reference.fit(plain, tiny.conversations(), gang.TRAINING)
        return cls(name, folder, scratch / "twin", lora, steps, reference.adapter_of(plain), plain(IDS).logits.detach())

    def run(self, scratch, data, **sections):
        """Runs the job, and returns its output folder."""
        job = {"model": {"dtype": "float32"}, "lora": self.lora, "output": {"merged": True}}
        return gang.train(scratch, self.folder, data, **job | sections)

    def assert_learned_the_same(self, output):
        results.assert_same_steps(results.metrics(output / "final"), self.steps)
        results.assert_same_adapter(results.tensors(output / "final"), self.adapter)
        assert "quantization_config" not in json.loads((output / "merged/config.json").read_text())
        merged = load_published(self.name, output / "merged")
        torch.testing.assert_close(merged(IDS).logits, self.logits, rtol=1e-3, atol=1e-3)
