"""Inference with a graph prefix: a graph embedding, projected to one soft token that precedes the prompt."""

from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from peft import PeftConfig
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer

from tunelet_api.stored import ADAPTER_CONFIG, PROJECTION_FILE
from tunelet_model.architecture import from_pretrained
from tunelet_model.rope_scaling import scaling_of
from tunelet_model.saved_adapter import load_adapter

PROJECTION = "graph_prefix"

Messages = list[dict[str, str]]


class PrefixModel:
    """A model with its tokenizer and the trained projection of graph embeddings."""

    def __init__(self, model: Any, tokenizer: Any, projection: dict[str, Tensor]) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._projection = projection

    def embed(self, vector: ArrayLike, input_ids: Tensor) -> Tensor:
        """Returns the model's `inputs_embeds`, [batch, 1 + tokens, hidden]: the soft token, and then the tokens.

        `vector` is [batch, graph embedding] and `input_ids` is [batch, tokens].
        """
        vectors = torch.as_tensor(vector, dtype=torch.float32, device="cpu").reshape(len(input_ids), 1, -1)
        soft = torch.nn.functional.linear(vectors, self._projection["weight"], self._projection["bias"])
        tokens = self.model.get_input_embeddings()(input_ids.to(self.model.device))
        return torch.cat([soft.to(tokens), tokens], dim=1)

    @torch.no_grad()
    def generate(self, vector: ArrayLike, messages: Messages, **options: Any) -> str:
        """Returns the answer to one conversation. `options` go to transformers' `generate`."""
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        inputs = self.embed(vector, prompt["input_ids"])
        mask = torch.ones(inputs.shape[:2], dtype=torch.long, device=inputs.device)
        options.setdefault("max_new_tokens", 128)
        tokens = self.model.generate(inputs_embeds=inputs, attention_mask=mask, **options)
        return str(self.tokenizer.decode(tokens[0], skip_special_tokens=True))


def load_with_prefix(folder: str | Path, base: Any = None) -> PrefixModel:
    """Loads an export of a job with `graphPrefix`. An adapter goes onto `base`, by default the model that it names."""
    folder = Path(folder)
    projection = load_file(folder / PROJECTION_FILE)
    if (folder / ADAPTER_CONFIG).exists():
        if base is None:
            config = PeftConfig.from_pretrained(folder)
            base = from_pretrained(config.base_model_name_or_path, config.revision, scaling_of(folder))
        model = load_adapter(base, folder)
    else:
        model = from_pretrained(folder)
    return PrefixModel(model.eval(), AutoTokenizer.from_pretrained(folder), projection)
