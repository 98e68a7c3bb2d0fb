"""TRL's SFTTrainer or, where TRL is absent, transformers' Trainer with peft. It imports nothing of Tunelet.

Usage: peer.py SPEC IDS OPTIONS...    With several options, it prints those that take the least time.
"""

import gc
import json
import math
import os
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

HAS_TRL = bool(find_spec("trl"))
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_ROUNDS = 3
_FINALISTS = 3
# One layer is compiled for all, and for any length. Compiling them all, and again for a new length, takes far longer.
_COMPILING = {"ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION": "true", "ACCELERATE_DYNAMO_USE_DYNAMIC": "true"}

Examples = list[dict[str, list[int]]]
Options = dict[str, Any]
"""Training arguments, except `weights` and `attention`, which load the model."""


class Steps(transformers.TrainerCallback):  # type: ignore[misc]
    """Times the last epoch, and logs each step as `Runner` expects."""

    def __init__(self) -> None:
        self._began = 0.0
        self._tokens = 0
        self.seconds = 0.0

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self._began = time.perf_counter()

    def on_log(self, _arguments: object, state: Any, _control: object, logs: dict[str, float], **_: object) -> None:
        if "loss" not in logs or not state.is_world_process_zero:
            return
        self.seconds = time.perf_counter() - self._began
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
        tokens = int(logs.get("num_tokens", 0)) - self._tokens
        self._tokens += tokens
        step = f"{state.global_step}/{state.max_steps}"
        print(f"step {step} loss {logs['loss']:.4f} peak {peak} tokens {tokens}", flush=True)


def _ordered(examples: Examples, batch: int, micro_batch: int, processes: int) -> Examples:
    """Sorts each step's examples by length, as `group_by_length` would but for changing which examples a step has.

    The processes take turns at the micro-batches, and get ones of similar lengths at the same time.
    """
    ordered = []
    for start in range(0, len(examples), batch):
        step = sorted(examples[start : start + batch], key=lambda example: len(example["inputIds"]))
        for first in range(0, batch, micro_batch * processes):
            together = step[first : first + micro_batch * processes]
            for rank in range(processes):
                ordered += together[rank::processes]
    return ordered


def train(spec: dict[str, Any], examples: Examples, options: Options, folder: str) -> Steps:
    """Trains LoRA, in this process or in all that torchrun has started."""
    path = spec["model"]["uri"]
    batch = spec["training"]["globalBatchSize"]
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    is_tuned = bool(options)
    options = dict(options)
    loading = {"dtype": options.pop("weights", "float32"), "attn_implementation": options.pop("attention", None)}
    model = transformers.AutoModelForCausalLM.from_pretrained(path, **loading)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    steps = Steps()
    expert_parameters = ["experts.gate_up_proj", "experts.down_proj"] if spec["lora"]["experts"] else None
    targets = _ATTENTION if expert_parameters else "all-linear"
    lora = LoraConfig(
        r=8, lora_alpha=32, target_modules=targets, target_parameters=expert_parameters, task_type="CAUSAL_LM"
    )
    micro_batch = min(options.pop("per_device_train_batch_size", 8), batch // processes)
    micro_batches = batch / micro_batch
    if options.get("packing"):  # A step has about as many tokens as without.
        step_tokens = batch * sum(len(example["inputIds"]) for example in examples) / len(examples)
        micro_batches = step_tokens / options["max_length"]
    elif is_tuned:
        examples = _ordered(examples, batch, micro_batch, processes)
    rows = [{"input_ids": example["inputIds"], "labels": example["labels"]} for example in examples]
    settings = {
        "output_dir": folder,
        "bf16": spec["model"]["dtype"] == "bfloat16",
        "use_cpu": not torch.cuda.is_available(),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": max(1, round(micro_batches / processes)),
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "learning_rate": 2e-4,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | options
    if processes > 1:
        settings |= {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    if options.get("torch_compile"):
        os.environ |= _COMPILING
    if HAS_TRL:
        import datasets
        import trl

        settings = {"shuffle_dataset": False, "max_length": None} | settings
        if expert_parameters:
            settings["router_aux_loss_coef"] = 0.0
        data = datasets.Dataset.from_list(rows)
        config = trl.SFTConfig(**settings)
        trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, peft_config=lora)
    else:
        flat = settings.pop("padding_free", False)
        collator = transformers.DataCollatorWithFlattening() if flat else transformers.DataCollatorForSeq2Seq(tokenizer)
        model.config.use_cache = False
        trainer = transformers.Trainer(
            get_peft_model(model, lora), transformers.TrainingArguments(**settings), collator, rows
        )
    trainer.add_callback(steps)
    trainer.train()
    return steps


def seconds_with(spec: dict[str, Any], examples: Examples, options: Options) -> float:
    """Returns the time of an epoch over the examples, which is infinite if the GPU's memory runs out."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            seconds = train(spec, examples, options, folder).seconds
    except torch.OutOfMemoryError:
        seconds = math.inf
    gc.collect()
    print(f"{seconds:.2f} s with {json.dumps(options)}", file=sys.stderr)
    return seconds


def read_examples(ids_file: str) -> Examples:
    """Reads what `tunelet preview --json` has printed."""
    return list(map(json.loads, Path(ids_file).read_bytes().splitlines()))


def main(spec_text: str, ids_file: str, *options: str) -> None:
    spec = json.loads(spec_text)
    examples = read_examples(ids_file)
    if len(options) == 1:
        with tempfile.TemporaryDirectory() as folder:
            train(spec, examples, json.loads(options[0]), folder)
        return
    size = 3 * spec["training"]["globalBatchSize"]
    seconds = dict.fromkeys(options, 0.0)
    seconds_with(spec, examples[:size], json.loads(options[0]))  # It warms up.
    for number in range(_ROUNDS):  # A shared machine's speed drifts, so the best are timed again.
        sample = examples[number * size : (number + 1) * size]
        for candidate in options:
            seconds[candidate] += seconds_with(spec, sample, json.loads(candidate))
        options = tuple(sorted(options, key=seconds.__getitem__))[:_FINALISTS]
    print(options[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
