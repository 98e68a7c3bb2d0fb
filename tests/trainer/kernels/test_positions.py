"""An example's loss is the one that it has alone in plain transformers, whatever it is batched with."""

import numpy as np
import pytest
import torch

from tests.kit import reference, tiny
from tests.kit.train_model import load_train_model, log_of, probe, scores_of
from tunelet_data.example import Example

LIMIT = 16
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 4.0, 8.0, 16.0],
    "original_max_position_embeddings": LIMIT,
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
BY_LAYER = {
    "head_dim": 8,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}, "full_attention": DYNAMIC},
}
LLAMA_4 = {"num_local_experts": 4, "head_dim": 8, "no_rope_layers": [1, 0], "floor_scale": 8, "attn_scale": 1.0}
MODELS = {
    "LongRoPE": ("phi3", {"original_max_position_embeddings": LIMIT, "rope_parameters": LONGROPE}),
    "dynamic NTK": ("llama", {"max_position_embeddings": LIMIT, "rope_parameters": DYNAMIC}),
    "dynamic NTK in some layers": ("gemma3_text", BY_LAYER | {"max_position_embeddings": LIMIT}),
    "chunks and a temperature": ("llama4_text", LLAMA_4 | {"attention_chunk_size": 8}),
}


def example(length):
    """All begin alike, so that they have a prefix to share."""
    ids = np.concatenate([[6, 7, 8], np.random.RandomState(length).randint(6, 200, length - 3)])
    return Example(ids.astype(np.int32), np.arange(length) > 0)


def log_probs_alone(folder, ids):
    """Loads the model anew, since dynamic NTK remembers its longest input."""
    ids = torch.from_numpy(ids).long()
    logits = reference.base(folder)(ids[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


@pytest.mark.parametrize("packing", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("name", MODELS)
def test_an_example_is_scored_as_it_is_alone(name, packing, tmp_path):
    family, settings = MODELS[name]
    folder = tiny.save_model(tmp_path, family, **settings)
    train_model = load_train_model(folder, data={"packing": packing})
    plan = probe(train_model)
    for lengths in ([5, 40, LIMIT, LIMIT + 1, 25], [22], [LIMIT, 7]):
        examples = [example(length) for length in lengths]
        expected = torch.cat([log_probs_alone(folder, each.ids) for each in examples])
        torch.testing.assert_close(scores_of(train_model, plan, examples).log_probs, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("max_length", "shares"), [(LIMIT, True), (LIMIT + 1, False)])
def test_prefixes_are_shared_if_no_example_can_be_long(max_length, shares, tmp_path):
    family, settings = MODELS["LongRoPE"]
    plan = probe(load_train_model(tiny.save_model(tmp_path, family, **settings), data={"maxLength": max_length}))
    assert plan.packing
    assert plan.shared_prefixes == shares
    assert ("depends on each example's length" in log_of(plan)) != shares
