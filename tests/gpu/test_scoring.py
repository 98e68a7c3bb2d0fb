"""Generating answers on GPUs, against plain transformers and peft on the CPU."""

from functools import partial

import pytest
import torch

from tests.kit import gang, gpus, reference, results, scoring

pytestmark = pytest.mark.slow


def fail_wide_batches():
    """In a worker: the last rank runs out of memory in the middle of any batch of over two rows."""
    import torch.distributed as dist

    def check(module, arguments):
        is_decoding = isinstance(module, torch.nn.Embedding) and arguments[0].shape[1] == 1
        if is_decoding and len(arguments[0]) > 2 and dist.get_rank() == dist.get_world_size() - 1:
            raise torch.OutOfMemoryError("CUDA out of memory")

    torch.nn.modules.module.register_module_forward_pre_hook(check)


@pytest.mark.parametrize(("name", "family"), [("fsdp+ep2", "mixtral"), ("zero3", "llama")])
def test_the_answers_are_those_of_peft_although_a_rank_runs_out_of_memory(name, family, saved, tmp_path):
    model_dir = saved(family)
    sections = {
        "model": {"dtype": "float32"},
        "data": {"test": [scoring.save(tmp_path / "test.jsonl", scoring.TEST)]},
        "training": scoring.TRAINING | {"maxSteps": 3},
        "evaluation": {"maxNewTokens": scoring.MAX_NEW_TOKENS},
        "parallel": gpus.layout(name, 2),
    }
    train = partial(gang.train, tmp_path, model_dir, scoring.save(tmp_path / "train.jsonl", scoring.TRAIN))
    final = train(fail_wide_batches, **sections) / "final"
    lines = scoring.predictions(final)
    assert [line["base"]["answer"] for line in lines] == scoring.answers(reference.base(model_dir))
    assert [line["tuned"]["answer"] for line in lines] == scoring.answers(results.load_strictly(model_dir, final))
