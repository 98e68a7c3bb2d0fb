"""TRL's DPOTrainer, for the preference benchmark. It imports nothing of Tunelet.

Usage: preference_peer.py SPEC OPTIONS    It logs `begin` before its first forward pass, and then each step.
"""

import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
from peft import LoraConfig

from benchmarks.speed.peer import Steps


class _Trainer(trl.DPOTrainer):  # type: ignore[misc]
    def _precompute_ref_logps(self, *arguments: Any, **options: Any) -> Any:
        print("begin", flush=True)
        return super()._precompute_ref_logps(*arguments, **options)


def _pairs(files: list[str]) -> list[dict[str, Any]]:
    return [json.loads(line) for file in files for line in Path(file).read_bytes().splitlines()]


def _length(pair: dict[str, Any]) -> int:
    return len(str(pair["prompt"])) + max(len(str(pair["chosen"])), len(str(pair["rejected"])))


def main(spec: dict[str, Any], options: dict[str, Any], folder: str) -> None:
    """Trains LoRA with Tunelet's settings. `options` are those of `DPOConfig`."""
    path = spec["model"]["uri"]
    training = spec["training"]
    batch = training["globalBatchSize"]
    # Each step has the same pairs as Tunelet's, ordered by length so that its micro-batches need less padding.
    numbered = sorted(enumerate(_pairs(spec["data"]["train"])), key=lambda item: (item[0] // batch, _length(item[1])))
    validation = _pairs(spec["data"].get("validation", []))
    config = trl.DPOConfig(
        output_dir=folder,
        bf16=spec["model"]["dtype"] == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        gradient_accumulation_steps=batch // options["per_device_train_batch_size"],
        gradient_checkpointing=False,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=training["learningRate"],
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = _Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype=spec["model"]["dtype"]),
        args=config,
        train_dataset=datasets.Dataset.from_list([pair for _, pair in numbered]),
        eval_dataset=datasets.Dataset.from_list(sorted(validation, key=_length)) if validation else None,
        processing_class=transformers.AutoTokenizer.from_pretrained(path),
        peft_config=LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Steps()],
    )
    print("begin", flush=True)
    trainer.train()
    if validation:
        print("accuracy", trainer.evaluate()["eval_rewards/accuracies"], flush=True)
    else:
        signal.pause()  # Its peak memory is read from outside.


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(json.loads(sys.argv[1]), json.loads(sys.argv[2]), temporary)
