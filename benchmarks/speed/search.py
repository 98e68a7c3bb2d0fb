"""Finds TRL's fastest settings for a workload, in one process. It imports nothing of Tunelet.

Usage: search.py SPEC IDS COMPILE_SECONDS    It prints its findings as JSON, each time that they grow.
"""

import json
import signal
import sys
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.speed.peer import HAS_TRL, Examples, Options, read_examples, seconds_with

FINDINGS = "findings: "
BATCHINGS = ("padded", "padding_free", "packing")
COMPILE = "torch_compile"
REFINEMENTS: dict[str, Options] = {"eager attention": {"attention": "eager"}}
if torch.cuda.is_available() and find_spec("liger_kernel"):
    REFINEMENTS["Liger"] = {"use_liger_kernel": True}
REFINEMENTS[COMPILE] = {COMPILE: True}  # Last, since it stays on for the rest of the process.

_SAMPLE_STEPS = 2
# A smaller gain is within the noise of so few steps.
_MIN_GAIN = 1.03


def _candidates(spec: dict[str, Any], longest: int) -> dict[str, list[Options]]:
    """Returns the settings to try for each way of batching."""
    batch = spec["training"]["globalBatchSize"]
    common = {"gradient_checkpointing": False, "weights": spec["model"]["dtype"]}
    if torch.cuda.is_available():
        sizes = [batch // 4, batch // 2, batch]
        lengths = [4096, 16384]
    else:
        sizes = [1, 2, 4, 8]
        lengths = [length for length in (256, 512, 1024) if length >= longest][:2]
    padded = [common | {"per_device_train_batch_size": size} for size in sizes if size and batch % size == 0]
    flat = [options | {"padding_free": True} for options in padded if options["per_device_train_batch_size"] > 1]
    packed = [common | {"per_device_train_batch_size": 1, "packing": True, "max_length": size} for size in lengths]
    candidates = dict(zip(BATCHINGS, (padded, flat, packed if HAS_TRL else []), strict=True))
    return {batching: settings for batching, settings in candidates.items() if settings}


def _report(best: Options, speeds: dict[str, float]) -> None:
    print(FINDINGS + json.dumps({"best": best, "speeds": speeds}), flush=True)


def search(spec: dict[str, Any], examples: Examples, compile_seconds: int) -> None:
    """Reports each batching's speed relative to the fastest, and each refinement's relative to going without it."""
    batch = spec["training"]["globalBatchSize"]
    size = _SAMPLE_STEPS * batch
    sample = examples[:size]
    candidates = _candidates(spec, max(len(example["inputIds"]) for example in examples))
    seconds_with(spec, examples[:batch], candidates["padded"][0])  # It warms up.
    finalists = {}
    seconds = {}
    for batching, settings in candidates.items():
        taken = [seconds_with(spec, sample, options) for options in settings]
        finalists[batching] = settings[taken.index(min(taken))]
        seconds[batching] = min(taken)
    for batching, options in finalists.items():
        seconds[batching] += seconds_with(spec, examples[size : 2 * size], options)
    best = finalists[min(seconds, key=seconds.__getitem__)]
    speeds = {batching: min(seconds.values()) / total for batching, total in seconds.items()}
    _report(best, speeds)

    plain = seconds_with(spec, sample, best)
    for name, refinement in REFINEMENTS.items():
        epochs = 1
        if name == COMPILE:
            if not compile_seconds:
                return
            signal.alarm(compile_seconds)  # It ends the process.
            epochs = 2  # The first compiles.
        refined = seconds_with(spec, sample, best | refinement | {"num_train_epochs": epochs})
        speeds[name] = plain / refined
        if speeds[name] > _MIN_GAIN:
            best = best | refinement
            plain = refined
        _report(best, speeds)


if __name__ == "__main__":
    search(json.loads(sys.argv[1]), read_examples(sys.argv[2]), int(sys.argv[3]))
