"""The longest row that trains on simulated GPUs of a fixed size: on one, and on four with `contextParallel: 4`.

Usage: python -m benchmarks.longest_row [--checkpointing]

Each length is tried with a whole job. The model has the proportions of Llama-3.1-8B, at 1/32 of its width.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from tunelet_api.reasons import JobError, Reason

MODEL = {
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "max_position_embeddings": 2**17,
    "initializer_range": 0.02,
}
RANKS = 4
MEBIBYTES = {False: 7, True: 6}
"""A GPU's memory, without and with activation checkpointing. The simulated attention is slow on longer rows."""
PRECISION = 0.03


def _kit(name: str) -> Any:
    return import_module(f"tests.kit.{name}")


def limit_memory(mebibytes: int) -> None:
    """In each rank. transformers cannot load a model on a GPU that itself is so small."""
    cuda = import_module("torch").cuda
    cuda.set_per_process_memory_fraction(mebibytes * 2**20 / cuda.get_device_properties(0).total_memory)


def trains(model: Path, tokens: int, ranks: int, checkpointing: bool) -> bool:
    """Returns whether a job takes a step on one row of so many tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "train.jsonl")
        data.write_text(json.dumps({"prompt": "a", "completion": "b" * tokens}) + "\n")
        training = {"maxSteps": 1, "globalBatchSize": 1, "microBatchTokens": 1, "gradientCheckpointing": checkpointing}
        sections = {
            "data": {"maxLength": tokens},
            "lora": {"rank": 1},
            "training": training,
            "parallel": {"processesPerNode": ranks, "contextParallel": ranks},
        }
        gang = _kit("gang")
        pods = gang.work_dirs(Path(scratch), model, data, sections)
        try:
            gang.stage_and_launch(pods, partial(limit_memory, MEBIBYTES[checkpointing]))
        except JobError as error:
            if error.reason != Reason.GPU_OUT_OF_MEMORY:
                raise
            return False
    return True


def longest_row(model: Path, ranks: int, checkpointing: bool, guess: int) -> tuple[int, int]:
    """Returns a length that trains, and one that runs out of memory and is at most 3% longer."""
    fitting = 0
    failing = None
    tokens = guess
    while failing is None or failing - fitting > max(1, PRECISION * fitting):
        if trains(model, tokens, ranks, checkpointing):
            fitting = tokens
        else:
            failing = tokens
        tokens = (fitting + failing) // 2 if failing else fitting * 5 // 4
    return fitting, failing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpointing", action="store_true", help="with activation checkpointing; far slower")
    checkpointing = parser.parse_args().checkpointing
    gpus = _kit("gpus")
    if not gpus.IS_SIMULATED:
        sys.exit("This needs the CPU build of torch")
    gpus.set_up()
    os.environ |= {"SIMULATED_GPUS": str(RANKS), "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        model = _kit("tiny").save_model(Path(scratch), **MODEL)
        alone, too_long = longest_row(model, 1, checkpointing, guess=256)
        shared, _ = longest_row(model, RANKS, checkpointing, guess=alone * 7 // 2)
    # Against the length that fails, so that the search's precision cannot flatter the ratio.
    cells = [
        "on" if checkpointing else "off",
        f"{MEBIBYTES[checkpointing]} MiB",
        alone,
        shared,
        f"{shared / too_long:.2f}",
    ]
    print("| activation checkpointing | GPU | one rank | four ranks | ratio, at least |\n|---|---|---|---|---|")
    print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
