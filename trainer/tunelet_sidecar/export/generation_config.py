"""An export's generation_config.json, which names the tokens that a server stops on."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from tunelet_model.compat.transformers import FROM_MODEL_CONFIG

GENERATION_CONFIG = "generation_config.json"


def _read_generation_config(folder: Path, model_dir: Path) -> Any:
    for source in (folder, model_dir):
        if (source / GENERATION_CONFIG).exists():
            return json.loads((source / GENERATION_CONFIG).read_bytes())
    model_config = json.loads((model_dir / "config.json").read_bytes())
    return GenerationConfig.from_model_config(model_config).to_diff_dict()


def _eos_tokens(config: Any) -> list[int]:
    tokens = config.get("eos_token_id")
    if tokens is None:
        return []
    return tokens if isinstance(tokens, list) else [tokens]


def base_stop_tokens(model_dir: Path) -> list[int]:
    """Returns the tokens that the base model stops on."""
    return _eos_tokens(_read_generation_config(model_dir, model_dir))


def write_generation_config(stop_tokens: Sequence[int], folder: Path, model_dir: Path) -> None:
    """Writes generation_config.json with `stop_tokens` among the EOS tokens.

    A chat template may end its turns with a token that the base model does not stop on.
    """
    config = _read_generation_config(folder, model_dir)
    eos_tokens = _eos_tokens(config)
    added = [token for token in stop_tokens if token not in eos_tokens]
    if added:
        config["eos_token_id"] = [*added, *eos_tokens]
    config.pop(FROM_MODEL_CONFIG, None)  # With this key, transformers would use config.json's EOS token instead.
    (folder / GENERATION_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
