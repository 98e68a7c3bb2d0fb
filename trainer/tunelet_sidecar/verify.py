"""Checks an export against what peft, given its configuration and the base model's, will look for."""

import warnings
from pathlib import Path

import torch
from peft import PeftConfig, get_peft_model, get_peft_model_state_dict
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

from tunelet_api.reasons import JobError, Reason
from tunelet_sidecar.convert import WEIGHTS


def _expected_shapes(export: Path, model_dir: Path) -> dict[str, torch.Size]:
    config = PeftConfig.from_pretrained(export)
    config.base_model_name_or_path = None  # peft would warn that it is not the staged folder.
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_dir), trust_remote_code=False)
        state = get_peft_model_state_dict(get_peft_model(base, config), save_embedding_layers=False)
    return {name: tensor.shape for name, tensor in state.items()}


def verify(export: Path, model_dir: Path) -> None:
    expected = _expected_shapes(export, model_dir)
    with safe_open(export / WEIGHTS, "pt") as file:
        present = set(file.keys())
        faults = [f"{name} is missing" for name in expected.keys() - present]
        faults += [f"{name} is unexpected" for name in present - expected.keys()]
        for name in present & expected.keys():
            tensor = file.get_tensor(name)
            if tensor.shape != expected[name]:
                faults.append(f"{name} has the shape {list(tensor.shape)}, not {list(expected[name])}")
            elif not tensor.isfinite().all():
                faults.append(f"{name} has values that are not finite")
    if faults:
        raise JobError(Reason.EXPORT_INVALID, f"The converted adapter has {len(faults)} faults: {min(faults)}")
