"""Warns of a stop token that the base model never learned, and that an adapter cannot teach it.

Pretraining moves the embeddings of all the tokens that it never sees in the same way. They end up alike, or zero, and
no change to the hidden states can make one of them likelier than the others.
"""

from pathlib import Path
from typing import Any

import torch

from tunelet_model.range_reader import ALONE, RangeReader
from tunelet_model.ranged_safetensors import open_ranged
from tunelet_model.stop_tokens import base_stop_tokens
from tunelet_model.train_model import TrainModel
from tunelet_pod.mounts import files_in

# SmolLM2-135M's unused tokens have 1.000 with each other, and ordinary tokens about 0.7 with their nearest.
_SAME_DIRECTION = 0.99
_ZERO = 1e-6
_MAX_COMPARED_TOKENS = 256


def notices(model: TrainModel, folder: Path, tokenizer: Any, stop_token: int | None) -> list[str]:
    """Returns a notice if the output head stays frozen and cannot tell `stop_token` from another added token."""
    if stop_token is None or stop_token in (tokenizer.eos_token_id, *base_stop_tokens(folder)):
        return []
    if any(weight.requires_grad for weight in model.model.get_output_embeddings().parameters()):
        return []
    others = sorted(tokenizer.added_tokens_decoder.keys() - {stop_token}, key=lambda token: abs(token - stop_token))
    vocabulary = model.model.config.get_text_config().vocab_size
    tokens = [token for token in (stop_token, *others[:_MAX_COMPARED_TOKENS]) if token < vocabulary]
    if not any(map(_first_is_untrained, _embeddings(folder, vocabulary, tokens))):
        return []
    return [
        f"The model never learned {tokenizer.convert_ids_to_tokens(stop_token)}, so it will not end its answers. Add "
        "its head and embeddings (lm_head, embed_tokens) to lora.modulesToSave, or use data.chatTemplate: zephyr"
    ]


def _embeddings(folder: Path, vocabulary: int, tokens: list[int]) -> list[torch.Tensor]:
    """Returns the tokens' rows, [tokens, width], of each stored matrix that has a row for every token."""
    reader = RangeReader(files_in(folder))
    rows = [slice(token, token + 1) for token in tokens]
    embeddings = []
    for file in open_ranged(reader, sorted(name for name in reader.files if name.endswith(".safetensors"))):
        for stored in map(file.get_slice, file.offset_keys()):
            if stored.get_shape()[:-1] == [vocabulary]:
                with reader.reading_ahead(map(stored.byte_range, rows), ALONE):
                    embeddings.append(torch.cat([stored[row] for row in rows]).float())
    return embeddings


def _first_is_untrained(rows: torch.Tensor) -> bool:
    similarities = torch.cosine_similarity(rows[:1], rows[1:])
    return bool(rows[0].abs().max() < _ZERO or (similarities > _SAME_DIRECTION).any())
