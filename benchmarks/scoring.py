"""How long a job takes to answer 500 rows of Banking77, beside transformers' batched `generate` at its fastest.

Usage: python -m benchmarks.scoring FOLDER, which holds the dataset's train.csv and test.csv as published.
"""

import argparse
import csv
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.banking77 import MODEL, SAMPLE, SYSTEM_PROMPT
from benchmarks.local import manifest
from benchmarks.speed.workloads import local_copy

_MAX_NEW_TOKENS = 24
_BATCH_SIZES = (32, 64, 128)
_STEPS = 40


def _score_in_a_job(model: Path, train: Path, rows: list[dict[str, str]], folder: Path) -> dict[str, float]:
    """Runs a job with `tunelet run`, and returns the seconds that its base and its result took to answer."""
    (folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    columns = {"prompt": "text", "completion": "category"}
    spec = {
        "model": {"uri": str(model), "dtype": "float32"},
        "data": {"train": [str(train)], "test": ["test.jsonl"], "columns": columns, "systemPrompt": SYSTEM_PROMPT},
        "training": {"maxSteps": _STEPS, "globalBatchSize": 16, "learningRate": 1e-3},
        "evaluation": {"maxNewTokens": _MAX_NEW_TOKENS},
        "checkpoint": {"export": "final"},
        "output": {"uri": "out"},
    }
    job = folder / "job.yaml"
    job.write_text(json.dumps(manifest("scoring", spec)), encoding="utf-8")
    done = subprocess.run([sys.executable, "-m", "tunelet_cli", "run", job], check=True, capture_output=True, text=True)
    return {whose: float(seconds) for whose, seconds in re.findall(r"The (\w+) has answered in (\S+) s", done.stderr)}


@torch.inference_mode()
def _generate(model: Any, tokenizer: Any, prompts: list[list[int]], size: int, cache: str) -> tuple[float, list[str]]:
    """Returns the seconds that `generate` takes for batches of similar length, and the answers."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    settings = {"max_new_tokens": _MAX_NEW_TOKENS, "do_sample": False, "cache_implementation": cache}
    answers: dict[int, str] = {}
    started = time.perf_counter()
    for start in range(0, len(order), size):
        indices = order[start : start + size]
        batch = tokenizer.pad({"input_ids": [prompts[index] for index in indices]}, return_tensors="pt")
        new_tokens = model.generate(**batch, **settings)[:, batch["input_ids"].shape[1] :]
        answers.update(zip(indices, tokenizer.batch_decode(new_tokens, skip_special_tokens=True), strict=True))
    return time.perf_counter() - started, [answers[index] for index in range(len(prompts))]


def _fastest(
    model: Any, tokenizer: Any, prompts: list[list[int]], given_size: int | None
) -> tuple[float, str, list[str]]:
    """Tries each batch size and then the static cache, or only `given_size`. Returns the best trial."""
    sizes = [given_size] if given_size else _BATCH_SIZES
    trials = {(size, "dynamic"): _generate(model, tokenizer, prompts, size, "dynamic") for size in sizes}
    if not given_size:
        size, _ = min(trials, key=trials.__getitem__)
        trials[size, "static"] = _generate(model, tokenizer, prompts, size, "static")
    print({settings: round(seconds, 1) for settings, (seconds, _) in trials.items()}, file=sys.stderr)
    size, cache = min(trials, key=trials.__getitem__)
    seconds, answers = trials[size, cache]
    return seconds, f"batches of {size}, {cache} cache", answers


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--batch-size", type=int, help="for `generate`, instead of tuning it")
    arguments = parser.parse_args()
    data = arguments.data.resolve()
    with (data / "test.csv").open(encoding="utf-8", newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), SAMPLE)
    model_dir = local_copy(MODEL, folder / "model")
    ours = _score_in_a_job(model_dir, data / "train.csv", rows, folder)

    final = folder / "out/final"
    predictions = [json.loads(line) for line in (final / "predictions.jsonl").read_bytes().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(final, padding_side="left")
    chats = [[{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": row["text"]}] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype="float32")
    print("| model | Tunelet | `generate`, tuned | ratio | equal answers |\n|---|---|---|---|---|")
    for whose, key in (("base", "base"), ("result", "tuned")):
        if whose == "result":
            model = PeftModel.from_pretrained(model, final).merge_and_unload()
        seconds, settings, answers = _fastest(model, tokenizer, prompts, arguments.batch_size)
        equal = sum(line[key]["answer"] == answer for line, answer in zip(predictions, answers, strict=True))
        cells = [whose, f"{ours[whose]} s", f"{seconds:.1f} s ({settings})", f"{seconds / ours[whose]:.2f}", equal]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
