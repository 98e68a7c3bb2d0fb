"""The notice about a stop token that the base model never learned, with a real base model and its instruct version."""

import pytest
from huggingface_hub import snapshot_download

from tests.kit import gang

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "template", "lora", "warns"),
    [
        ("SmolLM2-135M", "chatml", {}, True),
        ("SmolLM2-135M", "chatml", {"modulesToSave": ["lm_head", "embed_tokens"]}, False),
        ("SmolLM2-135M", "zephyr", {}, False),
        ("SmolLM2-135M-Instruct", "chatml", {}, False),
    ],
)
def test_a_stop_token_that_lora_cannot_teach_is_a_notice(name, template, lora, warns, tiny_data, tmp_path, caplog):
    model = snapshot_download(
        f"HuggingFaceTB/{name}", allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"
    )
    gang.staged(tmp_path, model, tiny_data, data={"chatTemplate": template}, lora=lora)
    assert ("The model never learned <|im_end|>" in caplog.text) == warns
