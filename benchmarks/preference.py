"""DPO beside TRL's DPOTrainer on published pairs: speed and memory, and the reward accuracy on held-out pairs."""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.local import run
from benchmarks.speed.beside_trl import peak_memory
from benchmarks.speed.race import Runner, managed_runners, spread
from benchmarks.speed.workloads import DENSE, local_copy

_BATCH = 16
_HELD_OUT = 200
_SPEED_STEPS = 3
_TUNING_STEPS = 1


def _pairs(file: Path) -> list[dict[str, Any]]:
    """Returns the shuffled pairs whose answers differ, in TRL's conversational format."""
    pairs = []
    for row in json.loads(file.read_bytes()):
        if row["chosen"] != row["rejected"]:
            prompt = "\n\n".join(filter(None, (row["instruction"], row["input"])))
            answers = {name: [{"role": "assistant", "content": row[name]}] for name in ("chosen", "rejected")}
            pairs.append({"prompt": [{"role": "user", "content": prompt}], **answers})
    random.Random(0).shuffle(pairs)
    return pairs


def _spec(model: dict[str, str], folder: Path, **splits: list[dict[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {"shuffle": False}
    for name, pairs in splits.items():
        file = Path(tempfile.mkdtemp(dir=folder), "pairs.jsonl")
        file.write_text("".join(json.dumps(pair) + "\n" for pair in pairs), encoding="utf-8")
        data[name] = [str(file)]
    training = {"globalBatchSize": _BATCH, "learningRate": 2e-5, "schedule": "constant", "warmupSteps": 0}
    return {"model": model, "objective": {"type": "dpo"}, "data": data, "training": training}


def _peer(spec: dict[str, Any], options: dict[str, Any]) -> list[str]:
    return [sys.executable, "-m", "benchmarks.preference_peer", json.dumps(spec), json.dumps(options)]


def _measure(runner: Runner, steps: int) -> tuple[float, str]:
    """Returns the pairs per second from the reference's first forward pass to the last step, and the peak memory."""
    with managed_runners() as runners:
        runners.append(runner)
        runner.wait_for_step(steps)
        runner.pause()
        began = runner.logged_at(r"^begin$|Objective: ")
        return steps * _BATCH / (runner.step_ends[steps - 1] - began), peak_memory(runner)


def _fastest_options(spec: dict[str, Any]) -> dict[str, Any]:
    def rate(options: dict[str, Any]) -> float:
        pairs_per_second, _ = _measure(Runner(_peer(spec, options)), _TUNING_STEPS)
        print(f"{pairs_per_second:.2f} pairs a second with {options}", file=sys.stderr)
        return pairs_per_second

    rates = {size: rate({"per_device_train_batch_size": size}) for size in (2, 4, 8, 16)}
    size = max(rates, key=rates.__getitem__)
    best = {"per_device_train_batch_size": size}
    precomputing = best | {"precompute_ref_log_probs": True}
    return precomputing if rate(precomputing) > rates[size] else best


def _speed(spec: dict[str, Any], options: dict[str, Any], rounds: int, folder: Path) -> None:
    ours = []
    theirs = []
    for number in range(rounds):
        ours.append(_measure(Runner.of_job(folder, f"speed-{number}", spec), _SPEED_STEPS))
        theirs.append(_measure(Runner(_peer(spec, options)), _SPEED_STEPS))
    ratio = spread([first / second for (first, _), (second, _) in zip(ours, theirs, strict=True)], ".2f")
    print("| | pairs a second | Tunelet's, times this | peak memory |\n|---|---|---|---|")
    print(f"| Tunelet | {spread([rate for rate, _ in ours], '.2f')} | | {ours[-1][1]} |")
    print(f"| TRL, tuned | {spread([rate for rate, _ in theirs], '.2f')} | {ratio} | {theirs[-1][1]} |", flush=True)


def _accuracy(spec: dict[str, Any], options: dict[str, Any], folder: Path) -> None:
    _, history = run(folder, "accuracy", spec | {"evaluation": {"perEpoch": 1}})
    print(f"\nReward accuracy after {len(history)} steps: Tunelet {history[-1].of_objective('evalRewardAccuracy')}")
    log = subprocess.check_output(_peer(spec, options), text=True)
    print("TRL", *re.findall(r"^accuracy (.*)", log, re.MULTILINE))


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="instruction-data-with-preference.json")
    parser.add_argument("--only", choices=["speed", "accuracy"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--trl", type=json.loads, help="options of DPOConfig, as JSON, instead of tuning them")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12, help="to train before the accuracy is measured")
    arguments = parser.parse_args()
    pairs = _pairs(arguments.pairs)
    held_out, train = pairs[:_HELD_OUT], pairs[_HELD_OUT:]
    model = {"uri": str(local_copy(DENSE, folder / "model")), "dtype": arguments.dtype}
    options = arguments.trl or _fastest_options(_spec(model, folder, train=train[: _TUNING_STEPS * _BATCH]))
    print(f"{model['dtype']}; TRL with {options}\n")
    if arguments.only != "accuracy":
        _speed(_spec(model, folder, train=train[: _SPEED_STEPS * _BATCH]), options, arguments.rounds, folder)
    if arguments.only != "speed":
        _accuracy(_spec(model, folder, train=train[: arguments.steps * _BATCH], validation=held_out), options, folder)


if __name__ == "__main__":
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
