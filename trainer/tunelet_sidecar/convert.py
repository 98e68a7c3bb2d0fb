"""Turns a checkpoint into a PEFT adapter."""

import shutil
from pathlib import Path

from safetensors.torch import save_file

from tunelet_trainer.checkpoint import read_parameters

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"


def convert(checkpoint: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    tensors = {f"base_model.model.{name}": tensor for name, tensor in read_parameters(checkpoint).items()}
    save_file(tensors, target / WEIGHTS, metadata={"format": "pt"})
    shutil.copyfile(checkpoint / CONFIG, target / CONFIG)
