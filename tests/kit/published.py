"""A family's model as plain transformers and peft load it, in the class that it was published as."""

import json
import warnings

import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict

from tests.kit import families, reference, results, tiny
from tests.kit.quantized import dequantized_copy

IDS = torch.arange(6, 86)[None]


class Family:
    """One of `families.FAMILIES`, built in `folder`."""

    def __init__(self, name, folder):
        self.folder = families.build(name, folder / "published")
        self.unquantized = dequantized_copy(self.folder, folder / "unquantized")
        self.model_class = getattr(transformers, families.SERVED_AS[name])
        # Under a model type that it does not know, transformers would leave the experts random.
        config = json.loads((self.unquantized / "config.json").read_text())
        config["model_type"] = self.model_class.config_class.model_type
        (self.unquantized / "config.json").write_text(json.dumps(config))

    def load(self, folder=None):
        """Loads the base model, or a whole model that was tuned from it."""
        plain = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
        model, info = self.model_class.from_pretrained(folder or self.unquantized, output_loading_info=True, **plain)
        assert not info["missing_keys"]
        assert not info["mismatched_keys"]
        return model

    def with_adapter(self, folder):
        """Loads an adapter, and asserts that no key is missing or unexpected and that every factor has trained."""
        base = self.load()
        with warnings.catch_warnings(action="error", category=UserWarning):
            model = PeftModel.from_pretrained(base, folder)
        loaded = get_peft_model_state_dict(model, save_embedding_layers=False)
        stored = results.tensors(folder)
        assert loaded.keys() == stored.keys()
        for name, tensor in stored.items():
            assert loaded[name].equal(tensor), name
            assert tensor.any(), name
        return model

    def load_whole(self, folder):
        """Loads an exported model, and asserts that it has the base model's class, tensor names and processor files."""
        config = json.loads((folder / "config.json").read_text())
        assert config["architectures"] == [self.model_class.__name__]
        assert type(transformers.AutoConfig.from_pretrained(folder)) is self.model_class.config_class
        assert results.all_tensors(folder).keys() == results.all_tensors(self.unquantized).keys()
        for file in self.folder.glob("*processor_config.json"):
            assert (folder / file.name).read_bytes() == file.read_bytes()
        return self.load(folder)


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


@torch.no_grad()
def mean_loss(model, chats=None):
    """Returns the model's own loss for each supervised token, with every conversation run alone."""
    total = 0
    tokens = 0
    for chat in chats or tiny.conversations():
        batch = reference.inputs(model, [chat])
        supervised = (batch["labels"] != -100).sum().item()
        total += model(**batch, use_cache=False).loss.item() * supervised
        tokens += supervised
    return total / tokens
