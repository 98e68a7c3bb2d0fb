"""The jobs, and their examples as token ids, which TRL is given so that all train on the same tokens."""

import csv
import json
import math
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.local import manifest

DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MIXTURE_LAYERS = 6
BATCHES = {"banking77": 16, "gsm8k": 4, "chat": 2, "experts": 4}
_MAX_LENGTH = 1024  # TRL's default.


@dataclass(frozen=True)
class Workload:
    """A job's spec, and the tokenized examples of each of its steps."""

    spec: dict[str, Any]
    ids_file: Path
    steps: list[list[dict[str, list[int]]]]

    @property
    def tokens(self) -> list[int]:
        """The number of tokens in each step."""
        return [sum(len(example["inputIds"]) for example in step) for step in self.steps]


def _rows(name: str, data: Path) -> list[dict[str, Any]]:
    if name == "banking77":
        with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as file:
            return [{"prompt": row["text"], "completion": row["category"]} for row in csv.DictReader(file)]
    if name == "chat":  # Those of several exchanges and no tools, which SmolLM2's template lacks.
        chats = [
            row["conversations"] for row in json.loads((data / "sharegpt/glaive_toolcall_en_demo.json").read_bytes())
        ]
        return [{"conversations": c} for c in chats if len(c) > 2 and {turn["from"] for turn in c} == {"human", "gpt"}]
    problems = map(json.loads, (data / "gsm8k/train.jsonl").read_bytes().splitlines())
    return [{"prompt": row["question"], "completion": row["answer"]} for row in problems]


def local_copy(model: str, folder: Path, layers: int | None = None) -> Path:
    """Saves a published model to `folder`, with at most `layers` layers."""
    config = AutoConfig.from_pretrained(model)
    config.num_hidden_layers = min(layers or config.num_hidden_layers, config.num_hidden_layers)
    AutoModelForCausalLM.from_pretrained(model, config=config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def scaled_down(workload: Workload, folder: Path) -> Workload:
    """Returns the workload with about a tenth of the model's layers, and the same share of its vocabulary.

    So the layers and the output head keep their shares of a step's time, and each matmul of a layer its shape.
    """
    source = workload.spec["model"]["uri"]
    config = AutoConfig.from_pretrained(source)
    layers = math.ceil(config.num_hidden_layers / 10)
    vocabulary = config.vocab_size * layers // config.num_hidden_layers
    config.num_hidden_layers = layers
    model = AutoModelForCausalLM.from_pretrained(source, config=config)
    model.resize_token_embeddings(vocabulary)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)

    def wrapped(example: dict[str, list[int]]) -> dict[str, list[int]]:
        return {key: [i % vocabulary if i >= 0 else i for i in example[key]] for key in ("inputIds", "labels")}

    steps = [list(map(wrapped, step)) for step in workload.steps]
    ids = folder / "ids.jsonl"
    ids.write_text("".join(json.dumps(example) + "\n" for step in steps for example in step), encoding="utf-8")
    return Workload(workload.spec | {"model": workload.spec["model"] | {"uri": str(folder)}}, ids, steps)


def prepare(name: str, data: Path, model: Path, dtype: str, batch: int, steps: int, folder: Path) -> Workload:
    """Builds a workload from the shuffled rows of a published dataset."""
    rows = _rows(name, data)
    random.Random(0).shuffle(rows)
    return of_rows(name, rows, model, dtype, batch, steps, folder)


def of_rows(
    name: str, rows: list[dict[str, Any]], model: Path, dtype: str, batch: int, steps: int, folder: Path
) -> Workload:
    """Builds a workload from rows, repeated as needed, and tokenizes them with `tunelet preview`."""
    chosen = (rows[number % len(rows)] for number in range(batch * steps))
    train = folder / "train.jsonl"
    train.write_text("".join(json.dumps(row) + "\n" for row in chosen), encoding="utf-8")
    spec = {
        "model": {"uri": str(model), "dtype": dtype},
        "lora": {"experts": name == "experts"},
        "data": {"train": [str(train)], "shuffle": False, "maxLength": _MAX_LENGTH},
        "training": {"maxSteps": 10**6, "globalBatchSize": batch, "schedule": "constant", "warmupSteps": 0},
        "checkpoint": {"everySteps": 10**6},
    }
    job = folder / "preview.yaml"
    job.write_text(json.dumps(manifest(name, spec | {"output": {"uri": "out"}})))
    command = [sys.executable, "-m", "tunelet_cli", "preview", str(job), "--json", f"--limit={batch * steps}"]
    ids = folder / "ids.jsonl"
    ids.write_bytes(subprocess.check_output(command))
    examples = list(map(json.loads, ids.read_bytes().splitlines()))
    assert len(examples) == batch * steps, "a row was dropped"
    return Workload(spec, ids, [examples[start : start + batch] for start in range(0, len(examples), batch)])
