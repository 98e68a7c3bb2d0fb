"""An export's generation_config.json, which names the tokens that a server stops on."""

import json
from collections.abc import Sequence
from pathlib import Path

from tunelet_model.compat.transformers import FROM_MODEL_CONFIG
from tunelet_model.stop_tokens import GENERATION_CONFIG, eos_tokens_of, read_generation_config


def write_generation_config(stop_tokens: Sequence[int], folder: Path, model_dir: Path) -> None:
    """Writes generation_config.json with `stop_tokens` among the EOS tokens.

    A chat template may end its turns with a token that the base model does not stop on.
    """
    config = read_generation_config(folder, model_dir)
    eos_tokens = eos_tokens_of(config)
    added = [token for token in stop_tokens if token not in eos_tokens]
    if added:
        config["eos_token_id"] = [*added, *eos_tokens]
    config.pop(FROM_MODEL_CONFIG, None)  # With this key, transformers would use config.json's EOS token instead.
    (folder / GENERATION_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
