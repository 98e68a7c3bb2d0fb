"""The tokens that a model's generation config stops on."""

import json
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

GENERATION_CONFIG = "generation_config.json"


def read_generation_config(folder: Path, model_dir: Path) -> Any:
    """Returns the generation config of `folder` or, if it has none, that of the base model."""
    for source in (folder, model_dir):
        if (source / GENERATION_CONFIG).exists():
            return json.loads((source / GENERATION_CONFIG).read_bytes())
    model_config = json.loads((model_dir / "config.json").read_bytes())
    return GenerationConfig.from_model_config(model_config).to_diff_dict()


def eos_tokens_of(config: Any) -> list[int]:
    """Returns a generation config's `eos_token_id` as a list."""
    tokens = config.get("eos_token_id")
    if tokens is None:
        return []
    return tokens if isinstance(tokens, list) else [tokens]


def base_stop_tokens(model_dir: Path) -> list[int]:
    """Returns the tokens that the base model stops on."""
    return eos_tokens_of(read_generation_config(model_dir, model_dir))
