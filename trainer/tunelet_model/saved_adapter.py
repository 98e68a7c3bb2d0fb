"""`SavedAdapter`: peft's files of an adapter, read under the names of the model's published class."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from tunelet_api.stored import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tunelet_model.peft_layout import PREFIX
from tunelet_model.text_only_names import published_name


def published_config(model: PreTrainedModel, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the content of an adapter_config.json with the module names that `model` has."""
    renamed = dict(config)
    for field in ("target_modules", "target_parameters", "modules_to_save"):
        if isinstance(config.get(field), list):
            renamed[field] = [published_name(model, name) for name in config[field]]
    for field in ("rank_pattern", "alpha_pattern"):
        if config.get(field):
            renamed[field] = {published_name(model, name): value for name, value in config[field].items()}
    return renamed


def published_key(model: PreTrainedModel, key: str) -> str:
    """Returns a key of adapter_model.safetensors with the module name that `model` has."""
    return PREFIX + published_name(model, key.removeprefix(PREFIX)) if key.startswith(PREFIX) else key


class SavedAdapter:
    """An exported adapter, whose tensors are read one at a time."""

    def __init__(self, folder: Path, model: PreTrainedModel) -> None:
        stored_config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        self.config = published_config(model, stored_config)
        file: Any = safe_open(folder / ADAPTER_WEIGHTS, "pt", backend="pread")
        self._file = file
        self._stored_keys = {published_key(model, key): key for key in file.offset_keys()}
        self.keys = self._stored_keys.keys()
        self.is_renamed = self.keys != set(self._stored_keys.values())
        """Whether it was saved for the text-only class."""

    def read(self, key: str) -> Tensor:
        tensor: Tensor = self._file.get_tensor(self._stored_keys[key])
        return tensor


def load_adapter(model: PreTrainedModel, folder: Path) -> Any:
    """Has peft load an adapter onto `model`, also one that was saved for its text-only class."""
    adapter = SavedAdapter(folder, model)
    if not adapter.is_renamed:
        return PeftModel.from_pretrained(model, folder)
    with tempfile.TemporaryDirectory(prefix="tunelet-") as renamed:
        Path(renamed, ADAPTER_CONFIG).write_text(json.dumps(adapter.config), encoding="utf-8")
        save_file({key: adapter.read(key) for key in adapter.keys}, Path(renamed, ADAPTER_WEIGHTS))
        return PeftModel.from_pretrained(model, renamed)
