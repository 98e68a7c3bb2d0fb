import pytest
import torch

from tests.kit import tiny
from tunelet_trainer.generation import Decoder, Prompt, StopRule
from tunelet_trainer.kernels.decoding import DECODING

NEW_TOKENS = 70  # The cache's buffers are replaced twice.


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("mistral", {"sliding_window": 6}), ("deepseek_v3", {})]
)
def test_long_answers_are_those_of_generate(family, settings):
    model = tiny.model(family, **settings)
    prompts = [[0, 7, 8, 9, 10, *range(20, 20 + length)] for length in (1, 9, 4)]
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": 999}
    answers = [model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts]
    stop = next(token for token in answers[0][3:] if token not in answers[1])
    expected = [str(answer[: answer.index(stop)] if stop in answer else answer) for answer in answers]

    model.set_attn_implementation(DECODING)
    decoder = Decoder(model, StopRule(frozenset([stop]), "", str), NEW_TOKENS, positions=None)
    assert [answer.text for answer in decoder.answer_all([Prompt(ids) for ids in prompts])] == expected
